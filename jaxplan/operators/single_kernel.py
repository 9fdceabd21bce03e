"""Has XLA compile a whole sequential planner for a CPU as one function.

XLA otherwise dispatches each operation in a loop by itself, which for steps on single numbers takes
ten times as long as the work. It joins the very smallest loops of its own accord, and marks them
with the attributes used here. They change no result, but XLA can join only plain operations.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from jaxplan.models.traces import equations
from jaxplan.operators.batching import Arrays
from jaxplan.operators.lanes import on_cpu

# The attributes are not a stable interface, so later versions of JAX go without them.
_NEWEST_TESTED = (0, 12)
# XLA hands longer reductions to a library, which a joined function cannot call.
_LONGEST_REDUCTION = 256
_REDUCTIONS = """argmax argmin cummax cummin cumprod cumsum reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reduce_xor""".split()  # noqa: SIM905
_PLAIN = """abs add and atan2 bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz concatenate
    cond convert_element_type copy cos custom_jvp_call custom_vmap_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit
    le log log1p logistic lt max min mul mulhi ne neg nextafter not or pad population_count pow
    random_bits random_fold_in random_split random_unwrap random_wrap rem reshape rev round rsqrt
    scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh transpose unstack while xor""".split()  # noqa: SIM905


def single_kernel(
    function: Callable[[Arrays], Arrays], example: Arrays
) -> Callable[[Arrays], Arrays] | None:
    """`function` as one kernel, for arguments like `example` and not for `vmap`, if it can be."""
    if not on_cpu() or jax.__version_info__[:2] > _NEWEST_TESTED:
        return None
    if any(array.size == 0 or not _is_real(array) for array in example.values()):
        return None

    @jax.jit
    def compiled(arrays: Arrays) -> tuple[Arrays, Array]:
        # XLA aborts the process if a joined function has an argument that it does not read.
        read = sum((array.ravel()[0] > 0).astype(jnp.int32) for array in arrays.values())
        return function(arrays), jnp.asarray(read)

    if not all(map(_is_plain, equations(compiled.trace(example).jaxpr.jaxpr))):
        return None

    def joined(arrays: Arrays) -> Arrays:
        results, read = compiled(arrays)
        # Marking one result marks the call that makes it.
        read = set_xla_metadata(read, xla_cpu_small_call="true", inlineable="false")
        # This adds 0, and keeps the reading from being dropped as dead code.
        return results | {"status": results["status"] + jnp.minimum(read, 0)}

    return joined


def _is_real(array: Array) -> bool:
    return any(jnp.issubdtype(array.dtype, kind) for kind in (bool, jnp.integer, jnp.floating))


def _is_plain(equation: Any) -> bool:
    name, inputs = equation.primitive.name, equation.invars
    if name.startswith("scatter"):
        # A scatter to one place becomes an update of a slice.
        return math.prod(inputs[1].aval.shape[:-1]) == 1
    if name in _REDUCTIONS:
        return inputs[0].aval.size <= _LONGEST_REDUCTION
    return name in _PLAIN
