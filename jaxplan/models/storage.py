"""How a model holds its arrays: on the device, and once however many members share them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxplan.models.numerics import is_traced

# The CPU back end adopts a NumPy buffer with this alignment, and copies any other.
_ALIGNMENT = 64


def to_device(array: Any, given: Any = None) -> Array:
    """`array` as a JAX array that no later change to a NumPy array can reach.

    Args:
        array: concrete or traced.
        given: what the user passed. It is reused if it is a JAX array that `array` merely views.
    """
    if is_traced(array):
        return array
    array = np.asarray(array)
    if isinstance(given, Array) and _is_view_of(array, given):
        return given
    buffer = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT
    private = np.ndarray(array.shape, array.dtype, buffer, offset)
    private[...] = array
    with jax.ensure_compile_time_eval():
        return jax.device_put(private)


def without_shared_axes(shape: tuple[int, ...], batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch shape of one array, less the leading axes of length 1 that `batch` stretches.

    `vmap` can leave an array whole, but it cannot stretch an axis.
    """
    while shape and shape[0] != batch[-len(shape)]:
        shape = shape[1:]
    return shape


def distinct_rows(rows: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`rows`, with length 1 on each axis along which different `members` share their row."""
    for axis in range(rows.ndim):
        if np.diff(members, axis=axis).any() and not np.diff(rows, axis=axis).any():
            rows = rows.take([0], axis)
    return rows.reshape(without_shared_axes(rows.shape, members.shape))


def _is_view_of(array: np.ndarray, given: Array) -> bool:
    # A weak type would make the solvers compile again for this model.
    if given.weak_type:
        return False
    return array.__array_interface__ == np.asarray(given).__array_interface__
