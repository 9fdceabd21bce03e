"""The one derivative rule of the infinite-horizon solvers.

The values solve `v = backup(v)` under the returned policy. A small change in the problem leaves a
best policy best, so whichever method found them,

    dv = inv(I - discount * P) @ (the change in the backup, with v and the policy held fixed).

The solver's loops are never differentiated. The rule is itself written in differentiable
operations, which gives higher orders.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxplan.exact.equation import (
    action_values,
    on_policy,
    over_members,
    own_batch,
    undiscounted,
)
from jaxplan.exact.inverse import apply_inverse
from jaxplan.exact.system import STOPPED
from jaxplan.exact.system_jobs import recurrence_job
from jaxplan.models.numerics import as_linear, is_traced
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays, ranked, run_job, split_static
from jaxplan.operators.block import finite_part

TEMPERATURE = ranked("temperature", 0)

_KNOWN, _RESTING, _ENTROPY = (ranked(name, 1) for name in ("known", "resting", "entropy"))
# These decide how an answer is found, and not what it is.
_OF_THE_METHOD = ("values", "incumbent", "atol", "max_iterations", "sweeps")
_OF_THE_CHAIN = ("probabilities", "extra_probabilities", "termination", "weights", "discount")


def frozen(arrays: Arrays) -> Arrays:
    """`arrays` without derivatives. Under an eager `jax.grad` they are concrete again."""
    return {name: jax.lax.stop_gradient(a) if is_traced(a) else a for name, a in arrays.items()}


def with_derivatives(arrays: Arrays, results: Arrays, may_be_one: bool) -> Arrays:
    """The `results` that a solver found for `frozen(arrays)`, as functions of `arrays`."""
    return results | _attach(may_be_one, arrays, results) if is_traced(arrays) else results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(may_be_one: bool, arrays: Arrays, results: Arrays) -> Arrays:
    return {name: a for name, a in results.items() if jnp.issubdtype(a.dtype, jnp.floating)}


@functools.partial(_attach.defjvp, symbolic_zeros=True)
def _differentiate(may_be_one: bool, primals: tuple, all_tangents: tuple) -> tuple[Arrays, Arrays]:
    arrays, results = primals
    tangents = {
        name: tangent
        for name, tangent in split_static(all_tangents[0])[0].items()
        if not isinstance(tangent, SymbolicZero)
        and jnp.issubdtype(arrays[name].dtype, jnp.floating)
    }
    floats = _attach(may_be_one, arrays, results)
    point = {name: entry for name, entry in arrays.items() if name not in _OF_THE_METHOD}
    given = "policy" in arrays or "weights" in arrays
    point |= _at_solution(results | floats, arrays.get("terminal", False), given)
    if may_be_one:
        job = frozen(_chain_of(point)) | {STOPPED: ~point[_KNOWN]}
        point[_RESTING] = run_job(recurrence_job, job, None, differentiable=False)["recurrent"]
        point[STOPPED] = point[_RESTING] | job[STOPPED]

    rhs, tether = _change_of_backup(point, tangents)
    change = apply_inverse(_chain_of(point), rhs)
    return floats, _changes_of_results(point, floats, tangents, change, tether)


def _chain_of(point: Arrays) -> Arrays:
    spare = ("values", "transition_rewards", TEMPERATURE, _KNOWN, _RESTING, _ENTROPY)
    return {name: entry for name, entry in point.items() if name not in spare}


@functools.partial(jax.jit, static_argnums=2)
def _at_solution(results: Arrays, terminal: Any, has_policy: bool) -> Arrays:
    """The values and policy to hold fixed, with harmless numbers where they are not known."""
    status = results["status"]
    valid = (status == int(Status.CONVERGED)) | (status == int(Status.UNBOUNDED))
    known = valid[..., None] & jnp.isfinite(results["values"])
    point = {"valid": valid, _KNOWN: known, "values": jnp.where(known, results["values"], 0)}
    if "log_policy" in results:
        point["weights"] = weights = jnp.where(known[..., None], results["policy"], 0)
        entropy = -(weights * finite_part(results["log_policy"])).sum(-1)
        point[_ENTROPY] = jnp.where(terminal, 0, entropy)
    elif not has_policy:
        point["policy"] = jnp.maximum(results["policy"], 0)
    return point


def _recomputed(function: Callable) -> Callable:
    """`function`, with nothing stored for the backward pass, which is then one fused program."""
    return jax.jit(jax.checkpoint(function, prevent_cse=False))


def _tangent_of(function: Callable[[Arrays], Array], point: Arrays, tangents: Arrays) -> Array:
    """The change in a function of each member."""
    moving = {name: point[name] for name in tangents}
    return jax.jvp(lambda moved: over_members(function, point | moved), (moving,), (tangents,))[1]


@_recomputed
def _change_of_backup(point: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    """The right-hand side `[..., S]`, and a number `[...]` that depends on all of `tangents`."""
    tether = jnp.zeros(point["valid"].shape, point["values"].dtype)
    for name, tangent in tangents.items():
        axes = range(len(own_batch(name, tangent)), tangent.ndim)
        tether += tangent.sum(tuple(axes)).astype(tether.dtype)

    def backup(member: Arrays) -> Array:
        bonus = member[TEMPERATURE] * member[_ENTROPY] if TEMPERATURE in member else 0
        return on_policy(member, action_values(member)) + bonus

    tangents = {name: a for name, a in tangents.items() if name not in _OF_THE_METHOD}
    rhs = _tangent_of(backup, point, tangents)
    if STOPPED in point:
        rhs = jnp.where(point[STOPPED], 0, rhs) + _infinite_changes(point, tangents)
    return jnp.where(point[_KNOWN], rhs, 0), tether


def _infinite_changes(point: Arrays, tangents: Arrays) -> Array:
    """NaN for the changes that would make a finite value infinite at discount 1, and else 0.

    They are a reward where the policy rests for ever, and a way into a state that is not finite.
    """

    def paid_for_ever(member: Arrays) -> Array:
        return jnp.where(member[_RESTING], on_policy(member, undiscounted(member).rewards), 0)

    def astray(member: Arrays) -> Array:
        unknown = (~member[_KNOWN]).astype(member["values"].dtype)
        return on_policy(member, undiscounted(member).expect(unknown))

    # Going backward, the NaN is made last, so that it reaches only the entries that are at fault.
    marked = as_linear(lambda x: x, _nan_unless_zero, tangents)
    paying = {name: a for name, a in marked.items() if name not in _OF_THE_CHAIN}
    changes = _tangent_of(paid_for_ever, point, paying), _tangent_of(astray, point, marked)
    return jnp.add(*as_linear(_nan_unless_zero, abs, changes))


@_recomputed
def _changes_of_results(
    point: Arrays, floats: Arrays, tangents: Arrays, change: Array, tether: Array
) -> Arrays:
    known = point[_KNOWN]
    changes = {"values": jnp.where(known, change, 0)}
    if "log_policy" in floats:
        tangents = {name: a for name, a in tangents.items() if name not in _OF_THE_METHOD}
        changes |= _changes_of_soft_policy(point, floats["log_policy"], tangents | changes)

    def finished(name: str) -> Array:
        shape = floats[name].shape
        if name not in changes:
            return _no_derivative(tether, jnp.ones(shape, bool))
        usable = jnp.broadcast_to(jnp.expand_dims(known, range(known.ndim, len(shape))), shape)
        return jnp.where(usable, changes[name], 0) + _no_derivative(tether, ~usable)

    return {name: finished(name) for name in floats}


def _changes_of_soft_policy(point: Arrays, log_policy: Array, tangents: Arrays) -> Arrays:
    """The derivative of `softmax(action values / temperature)`, and of its logarithm."""
    weights, temperature = point["weights"], point[TEMPERATURE][..., None, None]
    change = _tangent_of(lambda member: action_values(member).swapaxes(0, 1), point, tangents)
    if TEMPERATURE in tangents:
        change -= finite_part(log_policy) * tangents[TEMPERATURE][..., None, None]
    possible = jnp.isfinite(log_policy)
    change = jnp.where(possible, change, 0)
    change = jnp.where(possible, change - (weights * change).sum(-1, keepdims=True), 0)
    change /= jnp.where(temperature > 0, temperature, 1)
    return {"log_policy": change, "policy": weights * change}


def _no_derivative(tether: Array, where: Array) -> Array:
    """A tangent that is NaN `where`, and 0 elsewhere.

    Going backward, a member's inputs all get NaN if the loss depends on such an entry. A plain
    product with NaN would also spoil a loss that leaves those entries out.
    """
    spread = jnp.expand_dims(tether, range(tether.ndim, where.ndim))
    return as_linear(
        lambda x: jnp.where(where, jnp.nan, jnp.zeros_like(x)),
        lambda x: jnp.where(where, _nan_unless_zero(x), 0),
        jnp.broadcast_to(spread, where.shape),
    )


def _nan_unless_zero(array: Array) -> Array:
    return jnp.where(array == 0, array, jnp.nan)
