"""The job behind every infinite-horizon solver: `bracket` for all, `certify` for those left."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxplan.exact import methods, undiscounted
from jaxplan.exact.bracket import bracket
from jaxplan.exact.certify import certify
from jaxplan.exact.chunks import block_of, layout_of, start_values, under_policy
from jaxplan.exact.methods import Method
from jaxplan.exact.second_stage import FIRST_POLICY, finish, unsolved
from jaxplan.exact.solution import Solution
from jaxplan.models.numerics import is_traced
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import Block, finite_part
from jaxplan.operators.greedy import action_gap
from jaxplan.operators.lanes import largest, smallest, some
from jaxplan.operators.problem import NO_LIMIT, Problem, blank_invalid

# A model that leaks less than this is first solved at the stand-in discount, for a good start.
_LEAST_LEAK = 4e-6
_STAND_IN_DISCOUNT = 0.9999


class Options(NamedTuple):
    """What a job is compiled for. `may_be_one` is false if no discount can be 1."""

    method: Method
    may_be_one: bool


class _Hazards(NamedTuple):
    """Whether some pair may have no leak, and whether such a pair may pay a positive reward."""

    endless: bool
    paying: bool


def run_stages(problem: Problem, method: Method) -> Solution:
    """Solves `problem`, or evaluates its policy if it has one."""
    options = Options(method, problem.may_be_one)
    return Solution(**run_job(solve_job, problem.arrays(), options, differentiable=False))


def solve_job(arrays: Arrays, options: Options) -> Arrays:
    """The fields of a `Solution`."""
    products = options.method in (methods.fastest, methods.value_iteration)
    first = map_members(_first_stage, arrays, options.method, layout_of(arrays, products))
    flags = [first.pop(name) & unsolved(first) for name in _Hazards._fields]
    hazards = _Hazards(*(options.may_be_one if is_traced(f) else bool(f.any()) for f in flags))
    carried = ("values", "policy", "error_bound", "iterations")
    return finish(_second_stage, arrays, hazards, first, carried)


def _first_stage(arrays: Arrays, method: Method) -> Arrays:
    """Brackets the values. The members that need the second stage get `PRECISION_LIMIT`."""
    block = under_policy(block_of(arrays), arrays)
    endless = block.allowed & (block.leak == 0)
    stand_in = smallest(smallest(jnp.where(block.allowed, block.leak, 1))) < _LEAST_LEAK
    whole = block_of(arrays, jnp.where(stand_in, _STAND_IN_DISCOUNT, arrays["discount"]))
    block = under_policy(whole, arrays)
    hazards = {"endless": some(some(endless)), "paying": some(some(endless & (block.rewards > 0)))}
    max_iterations = arrays.get("max_iterations", NO_LIMIT)
    result = bracket(
        block,
        method,
        start_values(block, arrays),
        arrays.get("incumbent"),
        rtol=arrays["rtol"],
        atol=arrays["atol"],
        max_iterations=max_iterations,
        sweeps=arrays.get("sweeps", jnp.int32(1)),
    )
    capped = result.iterations >= max_iterations
    converged = result.converged & ~stand_in
    # The second stage needs the stand-in's own bound, to tell its values from their error.
    bound = jnp.where(
        stand_in & capped | jnp.isnan(result.error_bound), jnp.inf, result.error_bound
    )
    results = {
        "values": result.values,
        "policy": result.policy,
        "action_gap": result.action_gap if block is whole else _gap(whole, result.values),
        "error_bound": bound,
        "iterations": result.iterations,
        "status": _status(converged, capped),
    }
    return blank_invalid(arrays, results) | hazards


def _second_stage(arrays: Arrays, hazards: _Hazards) -> Arrays:
    whole = block_of(arrays)
    block = under_policy(whole, arrays).with_counted_roundings()
    shape = block.shape[1:]
    values = jnp.broadcast_to(finite_part(arrays["values"]), shape)
    values = jnp.where(abs(values) > 2 * arrays["error_bound"], values, 0)
    policy = jnp.broadcast_to(arrays[FIRST_POLICY], shape)
    limit = arrays.get("max_iterations", NO_LIMIT) - arrays["iterations"]

    finite_block, states = block, None
    if hazards.endless:
        block = undiscounted.with_stops(block)
        states = undiscounted.sort_states(block, values, policy, hazards.paying)
        finite_block, policy = block.replace(allowed=states.allowed), states.policy
        values = jnp.where(states.limits == 0, values, 0)
    solution, converged = certify(
        finite_block,
        values,
        policy,
        rtol=arrays["rtol"],
        atol=arrays["atol"],
        limit=limit,
        avoidable=None if states is None else states.avoidable,
        preferred=arrays.get("incumbent"),
    )
    values, policy, error = solution.values[0], solution.policy, solution.error
    gap = solution.action_gap
    capped = solution.iterations >= limit
    status, bound = _status(converged, capped), largest(error)
    if states is not None:
        worthless = abs(values) <= finite_part(error)
        policy, rests = undiscounted.real_actions(block, states, policy, worthless)
        bound += largest(jnp.where(rests & (policy != solution.policy), abs(values) + error, 0))
        values = jnp.where(rests, 0, values) + states.limits
        doubtful = ~states.sure | (states.avoidable & ~solution.settled)
        bound = jnp.where(doubtful, jnp.inf, bound)
        unbounded = some(states.limits != 0) & ~doubtful
        status = jnp.where(unbounded, int(Status.UNBOUNDED), _status(converged & ~doubtful, capped))
        gap = jnp.where(states.limits == 0, gap, jnp.nan)
    following = "policy" in arrays or "weights" in arrays
    return {
        "values": values,
        "policy": policy,
        "action_gap": _gap(whole, values) if following else gap,
        "error_bound": bound,
        "iterations": arrays["iterations"] + solution.iterations,
        "status": status,
    }


def _status(converged: Array, capped: Array) -> Array:
    failure = jnp.where(capped, int(Status.MAX_ITERATIONS), int(Status.PRECISION_LIMIT))
    return jnp.where(converged, int(Status.CONVERGED), failure).astype(jnp.int32)


def _gap(block: Block, values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), action_gap(block.q_values(values)), jnp.nan)
