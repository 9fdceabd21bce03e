"""Planning with a bonus for entropy. The soft values v solve

    v(s) = temperature * log(sum over a of exp(q(s, a) / temperature)),

where q is the usual backup of v. That backup never falls when v rises. So values that it lowers
are above the truth, values that it raises are below, and every bound here is such a pair.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact import soft_limits
from jaxplan.exact.chunks import block_of, layout_of, start_values
from jaxplan.exact.derivatives import frozen, with_derivatives
from jaxplan.exact.second_stage import finish
from jaxplan.exact.soft_bounds import Bounds, Goal, first_bounds
from jaxplan.exact.soft_iteration import Iterate, iterate
from jaxplan.models.checks import as_floats
from jaxplan.models.mdp import MDP
from jaxplan.models.status import Checked, Status
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import Block, finite_part
from jaxplan.operators.lanes import every, largest, some, where_lanes
from jaxplan.operators.problem import Problem, blank_invalid, may_be_one

# A model in which some action cannot end is first solved at this discount, for a good start.
_STAND_IN_DISCOUNT = 0.9999
_VALUES, _ABOVE, _BELOW, _SCALE = range(4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SoftSolution(Checked):
    """Soft values and the stochastic policy that earns them, with a guarantee.

    Attributes:
        values: `[..., S]`, the expected discounted sum of rewards and temperature times entropy.
        policy: `[..., S, A]`, 0 where an action is not allowed.
        log_policy: `[..., S, A]`, its logarithm, which stays finite where `policy` underflows.
        error_bound: `[...]`. No finite value is further than this from the truth.
        iterations: `[...]`, how many times the values were updated.
        status: `[...]`, codes of `Status`.
    """

    values: Array
    policy: Array
    log_policy: Array
    error_bound: Array
    iterations: Array
    status: Array


def soft_solve(
    mdp: MDP,
    discount: ArrayLike,
    temperature: ArrayLike,
    *,
    rtol: ArrayLike | None = None,
    atol: ArrayLike = 0,
) -> SoftSolution:
    """The best policy when each step also pays `temperature` times the entropy of its choice.

    The values, the policy and its logarithm are smooth in the problem, and can be differentiated.

    Args:
        mdp, discount, atol: as in `solve`.
        temperature: `[...]`, above 0. As it falls, the values fall to those of `solve`.
        rtol: as in `solve`. A state's scale also counts, for each step, the largest bonus that it
            could pay: `temperature * log(number of allowed actions)`.

    >>> import jaxplan
    >>> soft = jaxplan.soft_solve(jaxplan.examples.taxi(), 0.95, temperature=1.0)
    >>> [round(chance, 2) for chance in soft.policy[:, 1].tolist()]
    [0.82, 0.57, 0.73]
    """
    problem = Problem(mdp, discount)
    problem.tolerances(rtol, atol)
    stored = as_floats("temperature", temperature, problem.dtype)
    positive = (stored >= np.finfo(problem.dtype).tiny) & (stored < np.inf)
    wanted = f"above 0 and finite in {problem.dtype} (the limit at 0 is jaxplan.solve)"
    problem.checks.require(positive, f"temperature must be {wanted}", (), stored)
    problem.number("temperature", stored, wanted)

    arrays = problem.arrays()
    fixed = frozen(arrays)
    undiscounted = may_be_one(fixed["discount"])
    results = run_job(_job, fixed, undiscounted, differentiable=False)
    return SoftSolution(**with_derivatives(arrays, results, undiscounted))


def _job(arrays: Arrays, undiscounted: bool) -> Arrays:
    first = map_members(_first_stage, arrays, None, layout_of(arrays))
    return finish(_second_stage, arrays, undiscounted, first, ("values", "iterations"))


def _first_stage(arrays: Arrays, _: None) -> Arrays:
    """The members that need the second stage get `PRECISION_LIMIT`."""
    real = block_of(arrays)
    endless = some(some(real.allowed & (real.leak == 0)))
    block = block_of(arrays, jnp.where(endless, _STAND_IN_DISCOUNT, arrays["discount"]))
    goal = Goal.build(block.with_counted_roundings(), arrays)
    zeros = start_values(block, arrays)
    # The policy turns on differences of the size of the temperature.
    tolerance = goal.tolerance(goal.temperature)
    found = iterate(
        goal.block, goal.temperature, (zeros, zeros), tolerance=tolerance, share=goal.share
    )
    exact = arrays.get("terminal", False)
    bounds = first_bounds(goal, found, exact)
    converged = bounds.suffice(goal, found.values[0]) & ~endless
    return blank_invalid(arrays, _results(real, arrays, found, bounds, converged, exact))


def _second_stage(arrays: Arrays, undiscounted: bool) -> Arrays:
    """Solves again, then for values above and below the truth and for the scale, as needed."""
    real = block_of(arrays).with_counted_roundings()
    goal = Goal.build(real, arrays)
    block, values = goal.block, finite_part(start_values(real, arrays))
    limits = 0 * values
    if undiscounted:
        limits, allowed = soft_limits.sort_states(block, goal.temperature, values)
        block = soft_limits.stopped(block.replace(allowed=allowed), limits != 0)
        real = real.replace(allowed=jnp.where(arrays.get("terminal", False), real.allowed, allowed))
    exact = soft_limits.inert_states(block)
    goal = goal._replace(block=soft_limits.stopped(block, exact))
    block, values = goal.block, jnp.where(exact, 0, values)

    def run_next(state: tuple[Array, Iterate, Bounds]) -> tuple[Array, Iterate, Bounds]:
        job, known, bounds = state
        scaling = job == _SCALE
        bias = jnp.array([0, 1, -1, -1], values.dtype)[job]
        rewards, size = (jnp.where(scaling, goal.stakes, a) for a in (block.rewards, block.size))
        tolerance = goal.tolerance(jnp.where(job == _VALUES, goal.temperature, jnp.inf))
        found = iterate(
            block.replace(rewards=rewards, size=size),
            goal.temperature,
            where_lanes(scaling, (0.0, 0.0), known.values),
            tolerance=jnp.where(scaling, known.soft.mean(goal.stakes) / 16, tolerance),
            share=jnp.where(scaling, 0.25, goal.share),
            bias=bias,
            held=(scaling, known.soft),
        )
        proved = every(bias * found.soft.maximum + found.soft.rounding <= 0)
        apart = abs(found.values[0] - known.values[0]) + abs(found.values[1])
        tighter = Bounds(
            jnp.where(proved & (job == _ABOVE), jnp.minimum(bounds.above, apart), bounds.above),
            jnp.where(proved & (job == _BELOW), jnp.minimum(bounds.below, apart), bounds.below),
            jnp.where(proved & scaling, jnp.maximum(bounds.scale, found.values[0]), bounds.scale),
        )
        first = (found, first_bounds(goal, found, exact))
        known, bounds = where_lanes(job == _VALUES, first, (known, tighter))
        return job + 1, known, bounds

    def unfinished(state: tuple[Array, Iterate, Bounds]) -> Array:
        job, known, bounds = state
        hopeful = (job == _ABOVE) | ((job <= _SCALE) & every(bounds.above < jnp.inf))
        return (job == _VALUES) | (hopeful & ~bounds.suffice(goal, known.values[0])).any()

    blank = Iterate.blank(block, (values, 0 * values))
    start = (jnp.int32(_VALUES), blank, Bounds(values, values, values))
    _, found, bounds = jax.lax.while_loop(unfinished, run_next, start)
    converged = bounds.suffice(goal, found.values[0])
    results = _results(real, arrays, found, bounds, converged, exact)
    unbounded = converged & some(limits != 0)
    return results | {
        "values": results["values"] + limits,
        "status": jnp.where(unbounded, int(Status.UNBOUNDED), results["status"]),
        **{
            name: jnp.where(limits[:, None] == 0, results[name], jnp.nan)
            for name in ("policy", "log_policy")
        },
    }


def _results(
    block: Block, arrays: Arrays, found: Iterate, bounds: Bounds, converged: Array, exact: Any
) -> Arrays:
    """The fields of a `SoftSolution`. States that are `exact` choose evenly in `block`."""
    even = block.mask(-jnp.log(soft_limits.choices(block)))
    log_policy = jnp.where(exact, even, found.soft.log_policy).swapaxes(0, 1)
    status = jnp.where(converged, int(Status.CONVERGED), int(Status.PRECISION_LIMIT))
    return {
        "values": found.values[0],
        "policy": jnp.exp(log_policy),
        "log_policy": log_policy,
        "error_bound": largest(bounds.error),
        "iterations": arrays.get("iterations", 0) + found.iterations,
        "status": status.astype(jnp.int32),
    }
