"""The best reward per step in the long run, which is called the gain.

The optimal gains g and relative values h solve

    g(s)        = max over a of  sum over s' of p(s' | s, a) g(s'),
    g(s) + h(s) = max over the a that attain that of  r(s, a) + sum over s' of p(s' | s, a) h(s').

`common_gain` settles most members. Those left are split into end components, and solved by
`best_loops` and `best_routes`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact.average.common_gain import HEADROOM, common_gain
from jaxplan.exact.average.loops import best_loops
from jaxplan.exact.average.routes import best_routes
from jaxplan.exact.chunks import block_of, layout_of
from jaxplan.exact.second_stage import FIRST_POLICY, finish
from jaxplan.models.mdp import MDP
from jaxplan.models.status import Checked, Status
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import add_exactly
from jaxplan.operators.lanes import every, largest, smallest, some
from jaxplan.operators.problem import Problem, blank_invalid


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AverageRewardSolution(Checked):
    """The best reward per step and a policy that earns it, with a guarantee.

    Attributes:
        gain: `[...]`, the gain of every state. NaN where it differs by state.
        gains: `[..., S]`, each state's own gain.
        values: `[..., S]`, relative values. The largest is 0, unless episodes can end, in which
            case the end is worth 0.
        policy: `[..., S]`.
        error_bound: `[...]`. Neither `gain` nor any of `gains` is further than this from the truth,
            or from what `policy` earns.
        iterations: `[...]`, how many times the values were updated.
        status: `[...]`, codes of `Status`.
    """

    gain: Array
    gains: Array
    values: Array
    policy: Array
    error_bound: Array
    iterations: Array
    status: Array


def solve_average_reward(
    mdp: MDP, *, rtol: ArrayLike | None = None, atol: ArrayLike = 0
) -> AverageRewardSolution:
    """The best long-run reward per step, and a policy that earns it from every state.

    An episode that has ended earns 0 a step from then on. If the best gain depends on where one
    starts, `gain` is NaN, `status` is `Status.GAIN_VARIES`, and `gains` holds the answer.

    Args:
        mdp: a model or a batch of them.
        rtol: `[...]`, the error allowed in each state's gain, as a share of the average absolute
            reward from there. The default is 1e-4 in float32 and 1e-6 in float64.
        atol: `[...]`, further error allowed in each state's gain.

    >>> import jaxplan
    >>> swap = jaxplan.MDP.from_dense([[[0, 1]], [[1, 0]]], [[1], [4]])
    >>> round(float(jaxplan.solve_average_reward(swap).gain), 3)
    2.5
    """
    problem = Problem(mdp, 1)
    problem.tolerances(rtol, atol)
    return AverageRewardSolution(**run_job(_job, problem.arrays(), None, differentiable=False))


def _job(arrays: Arrays, _: None) -> Arrays:
    first = map_members(_first_stage, arrays, None, layout_of(arrays))
    return finish(_second_stage, arrays, None, first, ("policy", "iterations"))


def _first_stage(arrays: Arrays, _: None) -> Arrays:
    """The members that need the second stage get `PRECISION_LIMIT`."""
    found = common_gain(block_of(arrays), arrays["rtol"], arrays["atol"])
    status = jnp.where(found.converged, int(Status.CONVERGED), int(Status.PRECISION_LIMIT))
    results = {
        "gain": found.gain,
        "gains": jnp.broadcast_to(found.gain, found.policy.shape),
        "values": add_exactly(found.values, -largest(found.values[0]))[0],
        "policy": found.policy,
        "error_bound": found.error_bound,
        "iterations": found.iterations,
        "status": status.astype(jnp.int32),
    }
    return blank_invalid(arrays, results)


def _second_stage(arrays: Arrays, _: None) -> Arrays:
    block = block_of(arrays).with_counted_roundings()
    rtol, atol = arrays["rtol"], arrays["atol"]
    guess = jnp.broadcast_to(arrays[FIRST_POLICY], block.shape[1:])
    loops = best_loops(block, guess, rtol, atol)
    gains, values, policy, error, scale, iterations = best_routes(block, loops, guess, rtol, atol)

    tolerance = atol + rtol * scale
    gain = jnp.take_along_axis(gains, jnp.argmin(tolerance, 0, keepdims=True), 0)[0]
    apart = abs(gains - gain) * HEADROOM
    accurate = every(error <= tolerance)
    shared = every(apart + jnp.where(accurate, error, 0) <= tolerance)
    # A state with huge rewards has a wide tolerance, which must not hide a proved difference.
    shared &= every(apart <= smallest(tolerance) + jnp.where(accurate, error, 0))
    verdict = jnp.where(shared, int(Status.CONVERGED), int(Status.GAIN_VARIES))
    ends = some(some(block.allowed & (block.leak > 0)))
    return {
        "gain": jnp.where(shared, gain, jnp.nan),
        "gains": gains,
        "values": values - jnp.where(ends, 0, largest(values)),
        "policy": policy,
        "error_bound": largest(error + jnp.where(shared, apart, 0)),
        "iterations": arrays["iterations"] + loops.iterations + iterations,
        "status": jnp.where(accurate, verdict, int(Status.PRECISION_LIMIT)).astype(jnp.int32),
    }
