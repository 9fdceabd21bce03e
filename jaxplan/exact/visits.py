"""How often a policy visits each state."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact.chunks import block_of, layout_of, under_policy
from jaxplan.models.mdp import MDP
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import Block
from jaxplan.operators.flows import net_outflow
from jaxplan.operators.lanes import every, total
from jaxplan.operators.linear import solve_chain
from jaxplan.operators.problem import Problem, blank_invalid
from jaxplan.operators.recurrence import reached_from, recurrent_states

_MOST_SOLVES = 40


def expected_visits(
    mdp: MDP, policy: ArrayLike, discount: ArrayLike, *, start: ArrayLike | None = None
) -> Array:
    """The expected discounted number of visits to each state: `start @ inv(I - discount * P)`.

    The start counts as a visit, and a terminal state is visited once. At discount 1 a state that is
    visited for ever gets inf. A member that rounding keeps from an accurate answer gets NaN.

    Args:
        mdp: a model or a batch of them.
        policy: integer actions `[..., S]`, or floating probabilities `[..., S, A]`.
        discount: `[...]`.
        start: integer states `[...]`, or a floating distribution `[..., S]`. The default is the
            model's own start.

    Returns:
        `[..., S]`.
    """
    problem = Problem(mdp, discount)
    problem.policy("policy", policy)
    problem.start(start)
    return run_job(_job, problem.arrays(), problem.may_be_one, differentiable=False)["visits"]


def _job(arrays: Arrays, may_be_one: bool) -> Arrays:
    return map_members(_visits, arrays, may_be_one, layout_of(arrays))


def _visits(arrays: Arrays, may_be_one: bool) -> Arrays:
    chain = under_policy(block_of(arrays), arrays)
    if "start" in arrays:
        start = jnp.broadcast_to(arrays["start"], chain.shape[1:])
    else:
        states = jnp.arange(chain.shape[1], dtype=jnp.int32)[:, None]
        start = (states == arrays["start_state"]).astype(chain.rewards.dtype)
    if not may_be_one:
        return blank_invalid(arrays, {"visits": _count(chain, start)})

    recurrent = recurrent_states(chain)
    ending = chain.replace(
        factor=jnp.where(recurrent, 0, chain.factor), leak=jnp.where(recurrent, 1, chain.leak)
    )
    for_ever = recurrent & reached_from(chain, start > 0, recurrent.any())
    return blank_invalid(arrays, {"visits": jnp.where(for_ever, jnp.inf, _count(ending, start))})


def _count(chain: Block, start: Array) -> Array:
    """Solves for the visits, and again for whatever flow they leave unaccounted for."""
    eps = jnp.finfo(start.dtype).eps
    share = 1e-9 if start.dtype == jnp.float64 else 1e-6

    def tolerance(visits: Array) -> Array:
        even = 1 / len(start)
        weight = abs(visits) / total(abs(visits))
        return share * jnp.where(jnp.isnan(weight), even, weight + eps * even)

    def improve(state: tuple) -> tuple:
        visits, residual, solves, _ = state
        change = solve_chain(chain, residual, tolerance(visits) / 2, guarded=True, transposed=True)
        visits, residual = visits + change, residual - net_outflow(chain, change)
        return visits, residual, solves + 1, every(abs(residual) <= tolerance(visits))

    first = (jnp.zeros_like(start), start, 0, jnp.zeros(start.shape[1], bool))
    visits, _, _, met = jax.lax.while_loop(
        lambda state: ~state[3].all() & (state[2] < _MOST_SOLVES), improve, first
    )
    return jnp.where(met, jnp.maximum(visits, 0), jnp.nan)
