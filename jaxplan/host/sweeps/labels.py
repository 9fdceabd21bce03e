"""Turns a sweep's arrays into a `Dataset`, and says which members failed."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxplan.host.dimensions import name_dimensions
from jaxplan.host.sweeps.grid import Grid, check_name
from jaxplan.host.sweeps.member import TracedMember
from jaxplan.models.status import Status

if TYPE_CHECKING:
    import xarray

_MEMBERS_NAMED = 5


def trailing_dimensions(dims: Any, grid: Grid, member: TracedMember) -> dict[str, tuple[str, ...]]:
    """The dimensions of each variable after the axes: the user's `dims`, else the usual ones."""
    if not isinstance(dims, Mapping | None):
        raise ValueError(f"dims must map results to dimension names; found {type(dims).__name__}")
    chosen: dict[str, tuple[str, ...]] = {}
    lengths: dict[str, int] = {}
    for name, given in (dims or {}).items():
        if name not in member.variables:
            raise ValueError(f"dims names {name!r}; the results are {', '.join(member.variables)}")
        shape = member.variables[name][1].shape
        chosen[name] = names = tuple(given) if isinstance(given, list | tuple) else (given,)
        for dimension in names:
            check_name("a dimension", dimension)
        if not len(set(names)) == len(names) == len(shape):
            raise ValueError(
                f"dims[{name!r}] must have a different name for each axis of one member's result, "
                f"whose shape is {list(shape)}; found {given!r}"
            )
        for dimension, length in zip(names, shape, strict=True):
            if dimension in grid.values or dimension in member.variables:
                raise ValueError(f"dims uses {dimension!r}, which is the name of an axis or result")
            if lengths.setdefault(dimension, length) != length:
                raise ValueError(
                    f"dims gives {dimension!r} two lengths, {lengths[dimension]} and {length}"
                )
    return name_dimensions(member.variables, grid.values, chosen)


def labelled(
    arrays: dict[str, np.ndarray],
    grid: Grid,
    member: TracedMember,
    dimensions: dict[str, tuple[str, ...]],
) -> "xarray.Dataset":
    """The results, with the attributes `num_failed` and, if any member did, `failures`."""
    import xarray

    failed, reports = np.zeros(grid.shape, bool), []
    for cause, advice, where in _failures(arrays, grid, member):
        failed |= where
        members = np.flatnonzero(where)
        first = np.transpose(np.unravel_index(members[:_MEMBERS_NAMED], grid.shape))
        named = ", ".join(map(grid.describe, first))
        more = f" and {len(members) - len(first):,} more" if len(members) > len(first) else ""
        reports.append(f"{cause} at {named}{more}{advice}")
    attributes: dict[str, Any] = {"num_failed": int(np.count_nonzero(failed))}
    if reports:
        attributes["failures"] = ". ".join(reports)
    variables = {name: ((*grid.values, *dimensions[name]), a) for name, a in arrays.items()}
    return xarray.Dataset(variables, grid.coordinates, attributes)


def _failures(
    arrays: dict[str, np.ndarray], grid: Grid, member: TracedMember
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each cause of failure, what to do about it, and a mask of the members that it struck."""

    def own_axes(array: np.ndarray) -> tuple[int, ...]:
        return tuple(range(len(grid.shape), array.ndim))

    statuses = [
        name
        for name, (place, like) in member.variables.items()
        if place[-1] == "status" and like.dtype.kind in "iu"
    ]
    flagged = np.zeros(grid.shape, bool)
    for name in statuses:
        codes, prefix = arrays[name], "" if name == "status" else f"{name} "
        for code in np.unique(codes[codes != 0]).tolist() if codes.any() else ():
            where = (codes == code).any(own_axes(codes))
            flagged |= where
            if code in list(Status):
                yield prefix + Status(code).name, f": {Status(code).message}", where
            else:
                yield f"{name} {code}", "", where
    # Without a status, NaN is the only sign of bad input. `min` finds it without a second array.
    scopes = [member.variables[name][0][:-1] for name in statuses]
    for name, array in arrays.items():
        covered = any(member.variables[name][0][: len(scope)] == scope for scope in scopes)
        if not covered and array.dtype.kind == "f" and np.isnan(array.min(initial=0)):
            where = np.isnan(array.min(own_axes(array))) & ~flagged
            if where.any():
                yield f"NaN in {name}", "", where
