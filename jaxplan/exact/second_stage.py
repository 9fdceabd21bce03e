"""Runs a costlier kernel on the members that a first one left unsolved."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxplan.exact.chunks import layout_of
from jaxplan.models.numerics import is_traced
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays, Kernel, map_members, ranked

FIRST_POLICY = ranked("first_policy", 1)


def unsolved(first: Arrays) -> Any:
    """`[...]`, the members for which the results `first` call for a second stage."""
    return first["status"] == int(Status.PRECISION_LIMIT)


def finish(
    kernel: Kernel, arrays: Arrays, options: Any, first: Arrays, carried: tuple[str, ...]
) -> Arrays:
    """`first`, with the results of `kernel` for its unsolved members.

    The kernel is also given the `carried` results, "policy" as `FIRST_POLICY`. A direct call
    does not compile it unless some member needs it.
    """
    arrays = arrays | {FIRST_POLICY if name == "policy" else name: first[name] for name in carried}
    return redo(kernel, arrays, options, first, unsolved(first))


def redo(kernel: Kernel, arrays: Arrays, options: Any, first: Arrays, wanted: Any) -> Arrays:
    """`first`, with the results of `kernel` for the members `wanted` `[...]`."""
    if not is_traced(wanted) and not wanted.any():
        return first
    second = map_members(kernel, arrays, options, layout_of(arrays), wanted)
    xp: Any = np if isinstance(wanted, np.ndarray | np.bool_) else jnp
    return {
        name: xp.where(wanted[(...,) + (None,) * (array.ndim - wanted.ndim)], second[name], array)
        for name, array in first.items()
    }
