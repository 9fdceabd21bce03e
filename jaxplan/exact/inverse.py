"""`inv(I - discount * P) @ rhs` as a JAX primitive, which is linear in `rhs`.

`jax.lax.custom_linear_solve` would do the same, but it traces its solvers. A primitive sees
concrete arrays in the backward pass of an eager `jax.grad`, so that pass keeps its threads and
compiles only the stages that it needs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxplan.exact.equation import over_members, own_batch, step
from jaxplan.exact.system import RHS
from jaxplan.exact.system_jobs import system_job
from jaxplan.operators.batching import Arrays, run_job, split_static

_inverse = Primitive("jaxplan_inverse")


def apply_inverse(chain: Arrays, rhs: Array, transposed: bool = False) -> Array:
    """The solution for `rhs` `[..., S]`, which must have all of the batch axes of `chain`."""
    leaves, tree = jax.tree.flatten(chain)
    return _inverse.bind(rhs, *leaves, tree=tree, transposed=transposed)


def _evaluate(rhs: Array, *leaves: Array, tree: Any, transposed: bool) -> Array:
    arrays = tree.unflatten(leaves) | {RHS: rhs}
    return run_job(system_job, arrays, transposed, differentiable=False)["solution"]


def _transpose(cotangent: Any, _: Any, *leaves: Array, tree: Any, transposed: bool) -> list:
    solution = None
    if not isinstance(cotangent, ad.Zero):
        solution = _inverse.bind(cotangent, *leaves, tree=tree, transposed=not transposed)
    return [solution] + [None] * len(leaves)


def _differentiate(primals: Any, tangents: Any, *, tree: Any, transposed: bool) -> tuple:
    solution = _inverse.bind(*primals, tree=tree, transposed=transposed)
    chain = tree.unflatten(primals[1:])
    moving = {
        name: tangent
        for name, tangent in zip(_names(chain), tangents[1:], strict=True)
        if not isinstance(tangent, ad.Zero)
    }
    changes = [] if isinstance(tangents[0], ad.Zero) else [tangents[0]]
    if moving:
        changes.append(_change_of_step(chain, solution, moving, transposed))
    return solution, apply_inverse(chain, functools.reduce(jnp.add, changes), transposed)


@functools.partial(jax.jit, static_argnums=3)
def _change_of_step(chain: Arrays, solution: Array, tangents: Arrays, transposed: bool) -> Array:
    def stepped(moving: Arrays) -> Array:
        def linear(values: Array) -> Array:
            return over_members(step, chain | moving | {"values": values})

        return jax.vjp(linear, solution)[1](solution)[0] if transposed else linear(solution)

    return jax.jvp(stepped, ({name: chain[name] for name in tangents},), (tangents,))[1]


def _add_batch_axis(operands: Any, axes: Any, *, tree: Any, transposed: bool) -> tuple[Array, int]:
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    rhs, *leaves = (
        a if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(operands, axes, strict=True)
    )
    if axes[0] is None:
        rhs = jnp.broadcast_to(rhs, (size, *rhs.shape))
    chain = tree.unflatten(leaves)
    for name, axis in zip(_names(chain), axes[1:], strict=True):
        if axis is not None:
            missing = rhs.ndim - 1 - len(own_batch(name, chain[name]))
            chain[name] = jnp.expand_dims(chain[name], range(1, 1 + missing))
    return apply_inverse(chain, rhs, transposed), 0


def _names(chain: Arrays) -> list[str]:
    """The name of each leaf, in the order of flattening."""
    return sorted(split_static(chain)[0])


_inverse.def_impl(_evaluate)
_inverse.def_abstract_eval(lambda rhs, *_, **__: rhs.update(weak_type=False))
mlir.register_lowering(_inverse, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_inverse] = _differentiate
ad.primitive_transposes[_inverse] = _transpose
batching.primitive_batchers[_inverse] = _add_batch_axis
