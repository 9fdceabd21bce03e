"""Audit a value model on a token tree by its Bellman residual, and then train one to have none.

A writer picks each of 6 tokens by a fair coin, and a finished text scores 1 if it has more ones
than zeros. Nothing is discounted, so a text's value is the mean of its two continuations' values.

A model that scores a text 0.80 and its continuations 0.55 and 0.85 has a residual of size 0.10.
That shows that the three disagree, but not which is wrong. Only the ends are certain, and working
back from them pins the rest. So a model with no residual is right, and one with a small residual is
off by at most 6 times as much. optax trains a small network on the residual alone.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import Figure, run

import jaxplan

DEPTH, HIDDEN, STEPS = 6, 16, 1000
STATES, UNFINISHED = 2 ** (DEPTH + 1) - 1, 2**DEPTH - 1
COIN = np.full((STATES, 2), 0.5)


def residual(tree: jaxplan.MDP, values: jax.Array) -> jax.Array:
    return jaxplan.bellman_residual(tree, values, 1.0, policy=COIN)[..., :UNFINISHED]


def audit(tree: jaxplan.MDP, exact: jax.Array) -> Iterator[Figure]:
    def at_the_root(*scores: float) -> jax.Array:
        return abs(residual(tree, exact.at[:3].set(scores))[0])

    yield Figure("residual of 0.80 over 0.55 and 0.85", at_the_root(0.80, 0.55, 0.85), 0.10, 2)
    mended = at_the_root(0.70, 0.55, 0.85), at_the_root(0.80, 0.75, 0.85)
    yield Figure("with the parent mended, or a child", mended, (0, 0), 2)
    values = jnp.full(STATES, 0.8)
    for _ in range(DEPTH):
        values = values.at[:UNFINISHED].add(residual(tree, values))
    yield Figure("error after working back from the ends", largest_error(values, exact), 0, 6)


def largest_error(values: jax.Array, exact: jax.Array) -> jax.Array:
    return abs(values - exact)[:UNFINISHED].max()


def texts() -> np.ndarray:
    """Each state's tokens as -1 and 1, and 0 for those still to come."""
    tokens = np.zeros((STATES, DEPTH))
    for state in range(1, STATES):
        parent, token = divmod(state - 1, 2)
        tokens[state] = tokens[parent]
        tokens[state, np.count_nonzero(tokens[parent])] = 2 * token - 1
    return tokens


def predict(weights: dict, tokens: np.ndarray) -> jax.Array:
    hidden = jnp.tanh(np.hstack([tokens, abs(tokens)]) @ weights["inner"] + weights["bias"])
    return hidden @ weights["outer"]


def train(tree: jaxplan.MDP, tokens: np.ndarray) -> dict:
    optimiser = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))
    rng = np.random.default_rng(0)
    shapes = {"inner": (2 * DEPTH, HIDDEN), "bias": (HIDDEN,), "outer": (HIDDEN,)}
    weights = {name: rng.normal(0, 0.2, shape) for name, shape in shapes.items()}

    def loss(weights: dict) -> jax.Array:
        return jnp.mean(residual(tree, predict(weights, tokens)) ** 2)

    def step(carry: tuple, _: None) -> tuple:
        weights, state = carry
        updates, state = optimiser.update(jax.grad(loss)(weights), state)
        return (optax.apply_updates(weights, updates), state), None

    return jax.lax.scan(step, (weights, optimiser.init(weights)), length=STEPS)[0][0]


def figures() -> Iterator[Figure]:
    tree, tokens = jaxplan.examples.token_tree(DEPTH), texts()
    exact = jaxplan.evaluate_policy(tree, COIN, 1.0).values
    yield Figure("exact value of the empty text", exact[0], 22 / 64, 4)
    yield from audit(tree, exact)

    learned = predict(train(tree, tokens), tokens)
    error, left = largest_error(learned, exact), abs(residual(tree, learned)).max()
    print(f"After training: largest residual {left:.4f}, largest error {error:.4f}")
    yield Figure("trained value of the empty text", learned[0], 22 / 64, 2)
    yield Figure("every trained value is within 0.02", bool(error < 0.02), True)
    yield Figure("and within 6 times the largest residual", bool(error <= DEPTH * left), True)


if __name__ == "__main__":
    run(figures)
