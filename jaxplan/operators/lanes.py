"""Reductions over the first axis of arrays whose last axis holds members side by side.

On a CPU, XLA reduces a short leading axis ten times slower than it runs the same operations
written out, so short axes are written out here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LONGEST_UNROLLED = 12
# A joint pass is not vectorised, so separate ones win on long arrays and on several lanes.
_LONGEST_JOINT_PASS = 2**14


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


def in_one_pass(
    largest_of: Sequence[Array] = (), total_of: Sequence[Array] = ()
) -> Sequence[Array]:
    """Several reductions at once, since on small arrays it is the passes that take time."""
    arrays = tuple(jnp.broadcast_arrays(*largest_of, *total_of))
    split = len(largest_of)
    length, lanes = arrays[0].shape
    if lanes > 1 or not LONGEST_UNROLLED < length <= _LONGEST_JOINT_PASS:
        return (*map(largest, arrays[:split]), *map(total, arrays[split:]))

    def combine(a: tuple, b: tuple) -> tuple:
        return (*map(jax.lax.max, a[:split], b[:split]), *map(jax.lax.add, a[split:], b[split:]))

    starts = (np.array(-np.inf if i < split else 0, a.dtype) for i, a in enumerate(arrays))
    return jax.lax.reduce(arrays, tuple(starts), combine, (0,))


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
