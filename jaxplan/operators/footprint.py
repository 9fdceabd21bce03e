"""Refuses a job whose results and working arrays cannot fit, while it is being traced."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxplan.models.memory import bytes_of, memory_limit, require_memory

# Working arrays take at most about this many times what the loops carry.
_MARGIN = 8


def require_room(run: Callable, chunk: jax.ShapeDtypeStruct, members: int, inputs: Any) -> None:
    """Raises unless `run` fits, with its results for all `members` and the job's `inputs`."""
    program = jax.make_jaxpr(run)(chunk)
    results = bytes_of(program.out_avals) // chunk.size * members
    what = f"the results for {members:,} member{'s' * (members != 1)}"
    require_memory(results, what, "ask for less at a time")

    held, carried = results + bytes_of(inputs), _most_carried(program.jaxpr)
    working = carried
    if held + carried <= memory_limit() < held + _MARGIN * carried:
        # It is close enough to be worth a compilation, which tells exactly.
        shapes = [jax.ShapeDtypeStruct(const.shape, const.dtype) for const in program.consts]
        replay = jax.jit(lambda consts, chunk: jax.core.eval_jaxpr(program.jaxpr, consts, chunk))
        if analysis := replay.lower(shapes, chunk).compile().memory_analysis():
            working = analysis.temp_size_in_bytes
    require_memory(held + working, f"{what}, with the model and the working arrays,")


def _most_carried(jaxpr: Any) -> int:
    """The bytes that the largest loop holds from one step to the next."""
    sizes = [0]
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("while", "scan"):
            sizes.append(bytes_of([variable.aval for variable in equation.outvars]))
        sizes.extend(map(_most_carried, jaxprs_in_params(equation.params)))
    return max(sizes)
