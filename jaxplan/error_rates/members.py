"""Hands a function of one set of candidates to the batch scheduler."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxplan.operators.batching import Arrays, map_members, ranked, run_job
from jaxplan.operators.lanes import on_cpu
from jaxplan.operators.layout import Layout
from jaxplan.operators.members import over_lanes

_Options = tuple[Callable[..., Array], Layout]

# Array entries at work at once: enough to fill a CPU's cache, or a GPU's cores.
_CPU_ENTRIES, _GPU_ENTRIES = 2**13, 2**23


def each_member(
    function: Callable[..., Array], vectors: Arrays, scalars: Arrays, *, entries: int | None
) -> Array:
    """`function(**vectors, **scalars)` for every member, with the batch axes first.

    Args:
        function: sees one member. A new function object compiles again.
        vectors: each `[..., length]`.
        scalars: each `[...]`. The result is NaN where the one called `valid`, if any, is false.
        entries: the size of one member's working arrays, which sets how many members run
            together. None runs them one by one.
    """
    room = _CPU_ENTRIES if on_cpu() else _GPU_ENTRIES
    layout = Layout(1, room) if entries is None else Layout(max(room // entries, 1), entries)
    arrays = {ranked(name, 1): array for name, array in vectors.items()}
    arrays |= {ranked(name, 0): array for name, array in scalars.items()}
    return run_job(_job, arrays, (function, layout), differentiable=False)["result"]


def _job(arrays: Arrays, options: _Options) -> Arrays:
    return map_members(_each_lane, arrays, *options)


def _each_lane(arrays: Arrays, function: Callable[..., Array]) -> Arrays:
    def member(own: Arrays) -> Arrays:
        named = {name.partition("#")[0]: array for name, array in own.items()}
        valid = named.pop("valid", None)
        result = function(**named)
        return {"result": result if valid is None else jnp.where(valid, result, jnp.nan)}

    return over_lanes(member, arrays)
