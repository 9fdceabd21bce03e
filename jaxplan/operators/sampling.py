"""Drawing outcomes and actions, for one member and one state.

A draw inverts a cumulative distribution that is held in whole numbers. So an outcome of probability
0 is never drawn, a small probability is not lost beside a large one, and equal random numbers give
like outcomes under different actions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.models.outcomes import is_idle
from jaxplan.models.wide import EXTRA, extra_totals
from jaxplan.operators.bits import random_words

WHOLE = 2**31


class Noise(NamedTuple):
    """The randomness of one step: the same key, episode and step always give the same.

    Attributes:
        for_action: uint32.
        for_outcome: uint32.
    """

    for_action: Array
    for_outcome: Array

    @classmethod
    def at(cls, words: Array, episode: ArrayLike, step: ArrayLike) -> "Noise":
        """The noise that a key's `words` give to a step of an episode."""
        return cls(*random_words(words, episode, step))

    def keys(self) -> tuple[Array, Array]:
        """Two JAX keys, for a user's policy and a user's simulator."""
        words = jnp.stack(self)
        first, second = (jnp.stack(random_words(words, use, 0)) for use in range(2))
        return _as_key(first), _as_key(second)


def _as_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def stream(words: Array, index: ArrayLike) -> Array:
    """Words for an independent stream of noise, one for each `index`."""
    return jnp.stack(random_words(words, index, np.uint32(2**32 - 1)))


def thresholds(probabilities: Array) -> Array:
    """The cumulative sums of rows `[..., K]`, in uint32, each ending at exactly 2^31."""
    counts = jnp.round(probabilities * float(WHOLE)).astype(jnp.uint32)
    missing = np.uint32(WHOLE) - counts.sum(-1, keepdims=True, dtype=jnp.uint32)
    likeliest = jnp.arange(counts.shape[-1]) == counts.argmax(-1, keepdims=True)
    return jnp.cumsum(counts + jnp.where(likeliest, missing, 0), -1, jnp.uint32)


def draw(table: Array, row: Array, word: Array) -> Array:
    """An index into row number `row` of the `thresholds` `table` `[..., K]`."""
    width, uniform = table.shape[-1], word >> 1
    start = row * width
    return bisect(width, lambda index: entry(table, start + index) <= uniform)


def bisect(width: int, passed: Callable[[Array], Array]) -> Array:
    """The first index below `width` that is not `passed`, or else the last."""
    index = jnp.zeros((), jnp.int32)
    while width > 1:
        half = width // 2
        index += jnp.where(passed(index + (half - 1)), np.int32(half), 0)
        width -= half
    return index


def entry(table: Array, index: Array) -> Array:
    """The entry of the flattened `table` at an `index` that is known to be in range."""
    return table.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def draw_among(mask: Array, word: Array) -> Array:
    """One of the places where `mask` `[A]` holds, each as likely. 0 if there is none."""
    ranks = jnp.cumsum(mask, dtype=jnp.uint32)
    return jnp.argmax(ranks > word % jnp.maximum(ranks[-1], 1)).astype(jnp.int32)


def draw_best(scores: Array, allowed: Array, word: Array) -> Array:
    """The allowed action with the highest of `scores` `[A]`, ties at random."""
    scores = jnp.where(allowed & ~jnp.isnan(scores), scores, -jnp.inf)
    return draw_among(allowed & (scores == scores.max()), word)


class Sampler(Protocol):
    """One member's model, as far as sampling needs it."""

    @property
    def num_actions(self) -> int:
        """A."""

    def allowed(self, state: Any) -> Array:
        """`[A]` bool."""

    def permits(self, state: Any, action: Array) -> Array:
        """Whether an action from 0 to A - 1 is allowed."""

    def step(self, noise: Noise, state: Any, action: Array) -> tuple[Any, Array, Array]:
        """The next state, the reward, and whether the episode has ended."""

    def is_spent(self, state: Any) -> Array:
        """Whether it is known that nothing more can be earned, though the episode may go on."""


@dataclasses.dataclass(frozen=True)
class TableSampler:
    """A `Sampler` of an `MDP`, from the arrays of `sampling_tables` for one member."""

    arrays: dict[str, Array]

    @property
    def num_actions(self) -> int:
        return self.arrays["rewards"].shape[1]

    def allowed(self, state: Array) -> Array:
        return self.permits(state, jnp.arange(self.num_actions, dtype=jnp.int32))

    def permits(self, state: Array, action: Array) -> Array:
        if "allowed" not in self.arrays:
            return jnp.ones(jnp.shape(action), bool)
        return entry(self.arrays["allowed"], state * self.num_actions + action)

    def step(self, noise: Noise, state: Array, action: Array) -> tuple[Array, Array, Array]:
        arrays, pair = self.arrays, state * self.num_actions + action
        outcome = draw(arrays["thresholds"], pair, noise.for_outcome)
        # Termination is one more outcome after the listed ones.
        width = arrays["thresholds"].shape[-1] - ("termination" in arrays)
        stopped = done = outcome == width
        successor = jnp.minimum(outcome, width - 1)
        place, reward = pair * width + successor, entry(arrays["rewards"], pair)
        if "next_states" in arrays:
            successor = entry(arrays["next_states"], place)
        if "transition_rewards" in arrays:
            reward += jnp.where(stopped, 0, entry(arrays["transition_rewards"], place))
        if "done" in arrays:
            done |= entry(arrays["done"], place)
        if "terminal" in arrays:
            over = entry(arrays["terminal"], state)
            reward, stopped = jnp.where(over, 0, reward), stopped | over
            done |= over | entry(arrays["terminal"], successor)
        return jnp.where(stopped, state, successor), reward, done

    def expected(self, state: Array, action: Array, worth: Callable[[Array], Array]) -> Array:
        """The mean over a pair's outcomes of the reward, plus `worth(next state)` if it goes on.

        It needs the "probabilities" among the arrays.
        """
        arrays, pair = self.arrays, state * self.num_actions + action
        width = arrays["probabilities"].shape[-1]

        def outcome(k: Array, total: Array) -> Array:
            place = pair * width + k
            successor = entry(arrays["next_states"], place) if "next_states" in arrays else k
            ends = entry(arrays["done"], place) if "done" in arrays else False
            if "terminal" in arrays:
                ends |= entry(arrays["terminal"], successor)
            value = jnp.where(ends, 0, worth(successor))
            if "transition_rewards" in arrays:
                value += entry(arrays["transition_rewards"], place)
            probability = entry(arrays["probabilities"], place)
            return total + jnp.where(probability > 0, probability * value, 0)

        total = jax.lax.fori_loop(
            np.int32(0), np.int32(width), outcome, entry(arrays["rewards"], pair), unroll=width <= 4
        )
        if "terminal" in arrays:
            return jnp.where(entry(arrays["terminal"], state), 0, total)
        return total

    def is_spent(self, state: Array) -> Array:
        return entry(self.arrays["spent"], state) if "spent" in self.arrays else jnp.asarray(False)


@jax.jit
def sampling_tables(arrays: dict[str, Array]) -> tuple[Array, Array]:
    """A batched model's `thresholds` `[..., S, A, K]`, and its spent states `[..., S]`.

    A state is spent if it is terminal, or if every allowed action stays there and pays nothing.
    """
    probabilities = arrays["probabilities"]
    states = jnp.arange(probabilities.shape[-3])
    eventful = ~is_idle(arrays, states[:, None, None]).all(-1) | (arrays["rewards"] != 0)
    if wide := {k.removeprefix(EXTRA): a for k, a in arrays.items() if k.startswith(EXTRA)}:
        owners = wide["pairs"][..., None] // probabilities.shape[-2]
        eventful |= extra_totals(arrays, ~is_idle(wide, owners)) > 0
    spent = ~(eventful & arrays.get("allowed", True)).any(-1) | arrays.get("terminal", False)
    if "termination" in arrays:
        ending = arrays["termination"][..., None]
        rows = jnp.broadcast_shapes(probabilities.shape[:-1], ending.shape[:-1])
        parts = [jnp.broadcast_to(part, rows + part.shape[-1:]) for part in (probabilities, ending)]
        probabilities = jnp.concatenate(parts, -1)
    if wide:
        # These are drawn from once it is known that no extra outcome was.
        share = probabilities.sum(-1, keepdims=True)
        probabilities /= jnp.where(share > 0, share, 1)
    return thresholds(probabilities), spent


@dataclasses.dataclass(frozen=True)
class FunctionSampler:
    """A `Sampler` of a `Simulator` whose parameters are already bound."""

    num_actions: int
    simulate: Callable[[Array, Any, Array], tuple[Any, Any, Any]]
    mask: Callable[[Any], Any] | None
    dtype: np.dtype

    def allowed(self, state: Any) -> Array:
        if self.mask is None:
            return jnp.ones(self.num_actions, bool)
        return jnp.asarray(self.mask(state), bool)

    def permits(self, state: Any, action: Array) -> Array:
        return jnp.asarray(True) if self.mask is None else self.allowed(state)[action]

    def step(self, noise: Noise, state: Any, action: Array) -> tuple[Any, Array, Array]:
        moved, reward, done = self.simulate(noise.keys()[1], state, action)
        moved = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), moved, state)
        return moved, jnp.asarray(reward, self.dtype), jnp.asarray(done, bool)

    def is_spent(self, state: Any) -> Array:
        return jnp.asarray(False)
