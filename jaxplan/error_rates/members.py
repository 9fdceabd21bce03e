"""Runs a function of one set of candidates over a broadcast batch, a chunk at a time."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.lanes import on_cpu

# Array entries at work at once: enough to fill a CPU's cache, or a GPU's cores.
_CPU_ENTRIES, _GPU_ENTRIES = 2**13, 2**23


def each_member(
    function: Callable[..., Array],
    batch: tuple[int, ...],
    vectors: Sequence[Array],
    scalars: Sequence[Array],
    *,
    entries: int | None,
) -> Array:
    """`function(*vectors, *scalars)` for every member, with the `batch` axes first.

    Args:
        function: sees one member.
        batch: the shape that the arguments' batch axes broadcast to.
        vectors: each `[..., length]`.
        scalars: each `[...]`.
        entries: the size of one member's working arrays, which sets how many members run
            together. None runs them one by one.
    """

    def member(index: Array) -> Array:
        place = jnp.unravel_index(index, batch)
        return function(
            *(_select(array, array.shape[:-1], place) for array in vectors),
            *(_select(array, array.shape, place) for array in scalars),
        )

    size = math.prod(batch)
    if size == 0:
        shapes = [jax.ShapeDtypeStruct(array.shape[-1:], array.dtype) for array in vectors]
        shapes += [jax.ShapeDtypeStruct((), array.dtype) for array in scalars]
        result = jax.eval_shape(function, *shapes)
        return jnp.zeros(batch + result.shape, result.dtype)
    room = _CPU_ENTRIES if on_cpu() else _GPU_ENTRIES
    lanes = 1 if entries is None else min(max(room // entries, 1), size)
    if lanes == 1:
        results = jax.lax.map(member, jnp.arange(size))
    else:
        # Repeating the last member gives every chunk one shape, and so one compilation.
        indices = jnp.minimum(jnp.arange(size + -size % lanes), size - 1)
        results = jax.lax.map(member, indices, batch_size=lanes)[:size]
    return results.reshape(batch + results.shape[1:])


def _select(array: Array, own: tuple[int, ...], place: tuple[Array, ...]) -> Array:
    """One member's part of `array`, whose batch axes are `own`."""
    indices = place[len(place) - len(own) :]
    return array[tuple(0 if size == 1 else i for size, i in zip(own, indices, strict=True))]
