"""The axes of a sweep, and the rectangular chunks that it is cut into."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxplan.models.numerics import is_traced

# A slice of each axis.
Box = tuple[slice, ...]

MOST_AXES = 16


@dataclasses.dataclass(frozen=True)
class Grid:
    """Every combination of the values on some axes.

    Attributes:
        coordinates: each axis as it was given, to label the results.
        values: each axis in the working precision, for the function.
    """

    coordinates: dict[str, np.ndarray]
    values: dict[str, np.ndarray]

    @classmethod
    def of(cls, axes: Any) -> "Grid":
        """The grid of a user's `axes`."""
        if not isinstance(axes, Mapping):
            raise ValueError(f"axes must map names to values; found {type(axes).__name__}")
        if not 1 <= len(axes) <= MOST_AXES:
            raise ValueError(f"axes must have from 1 to {MOST_AXES} entries; found {len(axes)}")
        coordinates = {name: _coordinates(name, values) for name, values in axes.items()}
        return cls(coordinates, {name: _values(name, c) for name, c in coordinates.items()})

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(map(len, self.values.values()))

    @property
    def size(self) -> int:
        """The number of members."""
        return math.prod(self.shape)

    def num_chunks(self, chunk_shape: tuple[int, ...]) -> int:
        """How many chunks cover the grid."""
        return math.prod(self._pieces(chunk_shape))

    def chunk(self, chunk_shape: tuple[int, ...], number: int) -> Box:
        """Where a chunk lies. Those at the far edges are cut short."""
        place = np.unravel_index(number, self._pieces(chunk_shape))
        return tuple(
            slice(int(index) * length, min((int(index) + 1) * length, whole))
            for index, length, whole in zip(place, chunk_shape, self.shape, strict=True)
        )

    def describe(self, member: Any) -> str:
        """The coordinates of the member at an index, as they appear in messages."""
        pairs = zip(self.coordinates.items(), member, strict=True)
        return "(" + ", ".join(f"{name}={axis[index]!s}" for (name, axis), index in pairs) + ")"

    def _pieces(self, chunk_shape: tuple[int, ...]) -> list[int]:
        return [-(-whole // length) for whole, length in zip(self.shape, chunk_shape, strict=True)]


def box_shape(box: Box) -> tuple[int, ...]:
    """The length of each side of `box`."""
    return tuple(side.stop - side.start for side in box)


def check_name(what: str, name: Any) -> None:
    """Refuses, before any work is done, a name that no file could hold."""
    if not isinstance(name, str) or name in ("", ".") or "/" in name or not name.isprintable():
        raise ValueError(f"the name of {what} must be a string without '/'; found {name!r}")


def _coordinates(name: str, values: Any) -> np.ndarray:
    check_name("an axis", name)
    if is_traced(values if isinstance(values, jax.Array) else None):
        raise ValueError(f"axis {name!r} is traced; call sweep outside jit, vmap and grad")
    try:
        array = np.array(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"axis {name!r} is not a list of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"axis {name!r} must be a list of real numbers; found {array.dtype} values. "
            "To sweep over other things, sweep an index into an array of them"
        )
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"axis {name!r} must have one dimension and at least one value; "
            f"found shape {list(array.shape)}"
        )
    # pandas cannot index by float16.
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _values(name: str, coordinates: np.ndarray) -> np.ndarray:
    floating = coordinates.dtype.kind == "f"
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if floating else coordinates.dtype)
    with np.errstate(over="ignore"):
        values = coordinates.astype(dtype, copy=False)
    lost = np.isinf(values) != np.isinf(coordinates) if floating else values != coordinates
    if lost.any():
        raise ValueError(
            f"axis {name!r} holds {coordinates[lost.argmax()]}, which does not fit in {dtype}; "
            "enable JAX's 64-bit types"
        )
    return values
