"""The iterates of the textbook methods, for teaching and for plots.

The solvers take short cuts that the textbook does not, so these are computed on their own.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact import methods
from jaxplan.exact.chunks import block_of, layout_of, start_values
from jaxplan.exact.stages import Options, solve_job
from jaxplan.models.memory import require_memory
from jaxplan.models.numerics import is_traced
from jaxplan.operators.batching import Arrays, batch_shape, map_members, run_job
from jaxplan.operators.greedy import greedy
from jaxplan.operators.krylov import sweep
from jaxplan.operators.lanes import largest, pick
from jaxplan.operators.layout import model_sizes
from jaxplan.operators.problem import Problem, blank_invalid


def record_backups(problem: Problem, count: int) -> Arrays:
    """The history fields for `count` steps of value iteration, or modified policy iteration."""
    return run_job(_backups_job, problem.arrays(), count, differentiable=False) if count else {}


def _backups_job(arrays: Arrays, count: int) -> Arrays:
    return map_members(_backups, arrays, count, layout_of(arrays))


def _backups(arrays: Arrays, count: int) -> Arrays:
    block = block_of(arrays)

    def step(values: Array, _: None) -> tuple[Array, Arrays]:
        scores = block.q_values(values)
        policy = greedy(scores)
        backed_up = pick(scores, policy)
        if "sweeps" in arrays:
            chain = block.follow(policy)
            change = sweep(lambda x: chain.expect(x)[0], backed_up - values, arrays["sweeps"])
            backed_up = values + change
        return backed_up, {"history": backed_up, "policy_history": policy}

    return blank_invalid(arrays, jax.lax.scan(step, start_values(block, arrays), length=count)[1])


def record_evaluations(problem: Problem, count: int) -> Arrays:
    """The history fields for `count` steps of policy iteration."""
    options = (count, problem.may_be_one)
    return (
        run_job(_evaluations_job, problem.arrays(), options, differentiable=False) if count else {}
    )


def _evaluations_job(arrays: Arrays, options: tuple[int, bool]) -> Arrays:
    count, may_be_one = options
    batch = batch_shape(arrays)
    entries = count * math.prod(batch) * model_sizes(arrays)[0]
    require_memory(
        entries * (4 + arrays["discount"].dtype.itemsize), f"a record of {count:,} steps"
    )

    def improved(arrays: Arrays) -> Array:
        return map_members(_improve, arrays, None, layout_of(arrays, products=True))["policy"]

    policy = arrays["incumbent"] if "incumbent" in arrays else improved(arrays)
    if "valid" in arrays:
        policy = jnp.where(arrays["valid"][..., None], policy, 0)
    policy = jnp.broadcast_to(policy, (*batch, policy.shape[-1]))
    model = {k: v for k, v in arrays.items() if k not in ("incumbent", "max_iterations", "values")}
    # Tighter than any tolerance, so that a small advantage is a real one.
    model["rtol"] = jnp.minimum(model["rtol"], 256 * jnp.finfo(model["rtol"].dtype).eps)

    def step(policy: Array, _: None = None) -> tuple[Array, tuple[Array, Array]]:
        values = solve_job(model | {"policy": policy}, Options(methods.fastest, may_be_one))[
            "values"
        ]
        return improved(model | {"values": values, "incumbent": policy}), (values, policy)

    if is_traced(arrays):
        values, policies = jax.lax.scan(step, policy, length=count)[1]
    else:
        steps: list[tuple[Array, Array]] = []
        while len(steps) < count and not (steps and (policy == steps[-1][1]).all()):
            policy, taken = step(policy)
            steps.append(taken)
        values, policies = map(
            jnp.stack, zip(*steps + steps[-1:] * (count - len(steps)), strict=True)
        )
    if "valid" in arrays:
        policies = jnp.where(arrays["valid"][..., None], policies, -1)
    return {"history": jnp.moveaxis(values, 0, -2), "policy_history": jnp.moveaxis(policies, 0, -2)}


def _improve(arrays: Arrays, _: None) -> Arrays:
    block = block_of(arrays)
    scores = block.comparable(block.q_values(start_values(block, arrays)))
    best = abs(largest(scores))
    rounding = jnp.where(best < jnp.finfo(best.dtype).max, 8 * block.unit * best, 0)
    return {"policy": greedy(scores, rounding, arrays.get("incumbent"))}
