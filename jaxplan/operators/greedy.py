"""Choosing the best action, and breaking ties. Actions are the first axis."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.operators.lanes import LONGEST_UNROLLED, largest, pick, rows


def greedy(scores: Array, slack: ArrayLike = 0.0, incumbent: Array | None = None) -> Array:
    """The incumbent if it is within `slack` of the best score, else the first action that is."""
    enough = largest(scores) - slack
    if len(scores) > LONGEST_UNROLLED:
        policy = jnp.argmax(scores >= enough, axis=0).astype(jnp.int32)
    else:
        policy = jnp.zeros(enough.shape, jnp.int32)
        for action, row in reversed(list(enumerate(rows(scores)))):
            policy = jnp.where(row >= enough, action, policy)
    if incumbent is None:
        return policy
    return jnp.where(pick(scores, incumbent) >= enough, incumbent, policy)


def action_gap(scores: Array) -> Array:
    """The best score less the second best: infinite where there is only one choice."""
    if len(scores) > LONGEST_UNROLLED:
        best = largest(scores)
        below = largest(jnp.where(scores < best, scores, -jnp.inf))
        return best - jnp.where((scores == best).sum(0) > 1, best, below)
    best, *others = rows(scores)
    second = jnp.full_like(best, -jnp.inf)
    for row in others:
        best, second = jnp.maximum(best, row), jnp.maximum(second, jnp.minimum(best, row))
    return best - second
