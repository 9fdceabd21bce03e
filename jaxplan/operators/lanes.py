"""Reductions over the first axis of arrays whose last axis holds members side by side.

On a CPU, XLA reduces a short leading axis ten times slower than it runs the same operations
written out, so short axes are written out here.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LONGEST_UNROLLED = 12


def on_cpu() -> bool:
    """Whether work goes to a CPU by default. This picks layouts, never results."""
    return jax.default_backend() == "cpu"


def _reduction(combine: Callable, reduce: Callable) -> Callable[[Array], Array]:
    def over_first_axis(array: Array) -> Array:
        if len(array) > LONGEST_UNROLLED:
            return reduce(array, axis=0)
        return functools.reduce(combine, rows(array))

    return over_first_axis


largest = _reduction(jax.lax.max, jnp.max)
smallest = _reduction(jax.lax.min, jnp.min)
total = _reduction(jax.lax.add, jnp.sum)
some = _reduction(jax.lax.bitwise_or, jnp.any)
every = _reduction(jax.lax.bitwise_and, jnp.all)


def largest_of_each(*arrays: Array) -> tuple[Array, ...]:
    """`largest` of each array, in one pass. On small arrays, it is the passes that take time."""
    arrays = tuple(jnp.broadcast_arrays(*arrays))
    if len(arrays[0]) <= LONGEST_UNROLLED:
        return tuple(map(largest, arrays))
    lowest = tuple(np.array(-np.inf, array.dtype) for array in arrays)
    return jax.lax.reduce(arrays, lowest, lambda a, b: tuple(map(jax.lax.max, a, b)), (0,))


def rows(array: Array) -> list[Array]:
    """The slices of `array` along its first axis."""
    return [jax.lax.index_in_dim(array, row, keepdims=False) for row in range(len(array))]


def pick(array: Array, policy: Array) -> Array:
    """`array[policy[s, l], ..., s, l]`. Axes of length 1 in `array` stand for any index."""
    if len(array) == 1:
        return array[0]
    if len(array) > LONGEST_UNROLLED:
        index = jnp.expand_dims(policy, range(array.ndim - 2))
        return jnp.take_along_axis(array, index, 0, mode="promise_in_bounds")[0]
    picked, *others = rows(array)
    for action, row in enumerate(others, 1):
        picked = jnp.where(policy == action, row, picked)
    return picked


def chosen(policy: Array, num_actions: int) -> Array:
    """`[A, S, L]`, true at each state's action."""
    return jnp.arange(num_actions, dtype=policy.dtype)[:, None, None] == policy[None]


def where_lanes(condition: Array, new: Any, old: Any) -> Any:
    """`new` in the lanes where `condition` holds and `old` in the rest, for whole pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
