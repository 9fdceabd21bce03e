"""Writing a text one token at a time."""

import numpy as np
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.models.checks import with_axes
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import namespace

_MOST_PAIRS = 2**24


def token_tree(depth: int = 3, num_tokens: int = 2, *, scores: ArrayLike | None = None) -> MDP:
    """Each state is a text so far, and each action adds a token. Only a finished text is paid.

    State 0 is the empty text, and token t leads from state s to `s * num_tokens + 1 + t`. The last
    token of a text earns its score. Finished texts are the last states, and are terminal.

    Args:
        depth: the tokens in a finished text.
        num_tokens: the size of the vocabulary.
        scores: `[..., num_tokens ** depth]`, for the finished texts in alphabetical order. The
            default is 1 where the tokens add up to over half of the most that they can, and else 0.
    """
    depth, num_tokens = parameters.size("depth", depth), parameters.size("num_tokens", num_tokens)
    unfinished, texts = (depth, 1) if num_tokens == 1 else (0, 1)
    for _ in range(min(depth, _MOST_PAIRS.bit_length()) if num_tokens > 1 else 0):
        unfinished, texts = unfinished + texts, texts * num_tokens
    if (unfinished + texts) * num_tokens > _MOST_PAIRS:
        raise ValueError(
            f"depth {depth:,} with {num_tokens:,} tokens is past the limit of {_MOST_PAIRS:,} "
            "pairs of a state and an action; to sample such a tree, write a Simulator"
        )
    if scores is None:
        sums = np.zeros(1, int)
        for _ in range(depth if num_tokens > 1 else 0):
            sums = np.add.outer(sums, np.arange(num_tokens)).ravel()
        scores = 2 * sums > depth * (num_tokens - 1)
    paid = with_axes("scores", parameters.finite("scores", scores), (texts,))

    # Pair number i leads to state i + 1, so the pairs that finish a text lie side by side.
    padding = [(0, 0)] * (paid.ndim - 1) + [(unfinished - 1, texts * num_tokens)]
    rewards = namespace(paid).pad(paid, padding).reshape(*paid.shape[:-1], -1, num_tokens)
    states = np.arange(unfinished + texts)
    children = states[:, None] * num_tokens + 1 + np.arange(num_tokens)
    next_states = np.where(states[:, None] < unfinished, children, states[:, None])[..., None]
    return MDP.from_sparse(
        next_states, np.ones(next_states.shape), rewards, terminal=states >= unfinished
    )
