"""The exact variance of a policy's return.

The return less its mean is a discounted sum of temporal-difference errors, which are uncorrelated.
So its variance is the value of the same policy when each step pays its squared error, at the
squared discount. Taking the squared mean from the mean square would cancel.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact import methods
from jaxplan.exact.chunks import block_of, layout_of, start_values
from jaxplan.exact.stages import Options, solve_job
from jaxplan.models.mdp import MDP
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays, map_members, ranked, run_job
from jaxplan.operators.block import finite_part
from jaxplan.operators.lanes import chosen, total
from jaxplan.operators.problem import Problem, blank_invalid
from jaxplan.operators.rows import Outcome, sum_outcomes, with_rewards

_SPREAD = ranked("spread", 2)


def return_variance(mdp: MDP, policy: ArrayLike, discount: ArrayLike) -> Array:
    """The variance of the discounted return after each first action, with `policy` from then on.

    Args:
        mdp: a model or a batch of them.
        policy: integer actions `[..., S]`, or floating probabilities `[..., S, A]`.
        discount: `[...]`.

    Returns:
        `[..., S, A]`: 0 for a forbidden action, and NaN where the mean return is not finite.
    """
    problem = Problem(mdp, discount)
    problem.policy("policy", policy)
    # Differences between values are squared, so the values must be better than by default.
    problem.tolerances(1e-10 if problem.dtype == jnp.float64 else 1e-6, 0)
    return run_job(_job, problem.arrays(), problem.may_be_one, differentiable=False)["variance"]


def _job(arrays: Arrays, may_be_one: bool) -> Arrays:
    def values_of(arrays: Arrays) -> Array:
        solution = solve_job(arrays, Options(methods.fastest, may_be_one))
        unknown = (solution["status"] == int(Status.PRECISION_LIMIT)) & ~(
            solution["error_bound"] < 1e-2 * abs(solution["values"]).max(-1)
        )
        return jnp.where(unknown[..., None], jnp.nan, solution["values"])

    errors = map_members(
        _squared_errors, arrays | {"values": values_of(arrays)}, None, layout_of(arrays)
    )
    squared = with_rewards(arrays, errors["paid"]) | {"discount": arrays["discount"] ** 2}
    squared |= {"values": values_of(squared), _SPREAD: errors["spread"]}
    return map_members(_first_step, squared, None, layout_of(arrays))


def _squared_errors(arrays: Arrays, _: None) -> Arrays:
    """Each pair's `spread` over its outcomes, and that plus its squared advantage, `[S, A, L]`."""
    block = block_of(arrays)
    given = start_values(block, arrays)
    values, discount = finite_part(given), arrays["discount"]
    here = values[:, None]

    def gain(outcome: Outcome, here: Array) -> Array:
        """What an outcome is worth, measured from staying put so that large values cancel first."""
        return outcome.reward + discount * (jnp.where(outcome.done, 0, outcome.value) - here)

    def deviation(outcome: Outcome, here: Array, mean: Array) -> Array:
        return outcome.probability * (gain(outcome, here) - mean) ** 2

    stopping, ending = -discount * here, arrays.get("termination", 0)
    mean = sum_outcomes(arrays, lambda o, here: o.probability * gain(o, here), here, values=values)
    mean += ending * stopping
    spread = sum_outcomes(arrays, deviation, here, mean, values=values)
    spread += ending * (stopping - mean) ** 2

    worth = (arrays.get("rewards", 0) + mean).swapaxes(0, 1)
    if "weights" in arrays:
        weights = arrays["weights"].swapaxes(0, 1)
    else:
        weights = chosen(arrays["policy"], len(worth)).astype(worth.dtype)
    advantages = (worth - total(weights * worth)).swapaxes(0, 1)
    known = (block.infinities(given) == 0).swapaxes(0, 1)
    return {"paid": spread + advantages**2, "spread": jnp.where(known, spread, jnp.nan)}


def _first_step(arrays: Arrays, _: None) -> Arrays:
    block = block_of(arrays)
    spread = (
        jnp.where(arrays["terminal"][:, None], 0, arrays[_SPREAD])
        if "terminal" in arrays
        else arrays[_SPREAD]
    )
    variance = block.replace(rewards=spread.swapaxes(0, 1)).q_values(start_values(block, arrays))
    return blank_invalid(arrays, {"variance": jnp.maximum(variance, 0).swapaxes(0, 1)})
