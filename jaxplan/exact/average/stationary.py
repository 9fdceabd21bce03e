"""The share of its time that a policy spends in each state, in the long run.

Two counts of visits give it. One, from the start until a recurrent state is reached, says how much
each recurrent class receives. The other, over one round trip from a state of each class, is in
proportion to the class's own distribution, whether or not the class is periodic.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact.average.components import Components, end_components
from jaxplan.exact.chunks import block_of, layout_of, under_policy
from jaxplan.exact.refine import refine
from jaxplan.models.mdp import MDP
from jaxplan.operators.banded import may_be_banded
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import Block
from jaxplan.operators.elimination import eliminate
from jaxplan.operators.flows import net_outflow
from jaxplan.operators.lanes import LONGEST_UNROLLED, largest, total
from jaxplan.operators.linear import is_direct, push, solve_chain, solve_thin_chain
from jaxplan.operators.problem import Problem, blank_invalid
from jaxplan.operators.recurrence import state_numbers

_MOST_SOLVES = 40
_MOST_FAILURES = 2
_SETTLING_STEPS = 64
_LARGEST_SPARSE_ELIMINATION = 2048


def stationary_distribution(
    mdp: MDP, policy: ArrayLike, *, start: ArrayLike | None = None
) -> Array:
    """The long-run share of steps that `policy` spends in each state.

    A terminal state keeps what reaches it. Episodes that end in another way are in no state, so the
    shares sum to 1 less the chance of that. A member that rounding keeps from an accurate answer
    gets NaN.

    Args:
        mdp: a model or a batch of them.
        policy: integer actions `[..., S]`, or floating probabilities `[..., S, A]`.
        start: integer states `[...]`, or a floating distribution `[..., S]`. The default is the
            model's own start. It matters only with several recurrent classes, or endings.

    Returns:
        `[..., S]`.
    """
    problem = Problem(mdp, 1)
    problem.policy("policy", policy)
    problem.start(start)
    return run_job(_job, problem.arrays(), None, differentiable=False)["shares"]


def _job(arrays: Arrays, _: None) -> Arrays:
    return map_members(_shares, arrays, None, layout_of(arrays))


def _shares(arrays: Arrays, _: None) -> Arrays:
    chain = under_policy(block_of(arrays), arrays)
    states, dtype = state_numbers(chain), chain.rewards.dtype
    start = arrays["start"] if "start" in arrays else states == arrays["start_state"]
    start = jnp.broadcast_to(start, states.shape).astype(dtype)
    classes = end_components(chain)
    recurrent = classes.inside[0]
    homes = recurrent & _busiest(chain, classes, states)

    # With one class and no way to end, everything arrives there.
    certain = (total(homes.astype(jnp.int32)) == 1) & (largest(chain.leak[0]) == 0)
    start = jnp.where(certain, homes, start)
    ends = jnp.stack([homes | ~recurrent, recurrent | certain])
    sources = jnp.stack([push(chain)(homes.astype(dtype)), start])
    round_trip, arrivals = jax.lax.fori_loop(
        0,
        2 - certain.all(),
        lambda job, counts: counts.at[job].set(_visits_until(chain, ends[job], sources[job])),
        sources,
    )

    # The sum of counts that are each finite can overflow.
    round_trip /= classes.largest(round_trip)
    shares = classes.total(arrivals) * (round_trip / classes.total(round_trip))
    shares = jnp.where(recurrent, shares, jnp.where(arrays.get("terminal", False), arrivals, 0))
    return blank_invalid(arrays, {"shares": jnp.where(total(shares) < 2, shares, jnp.nan)})


def _busiest(chain: Block, classes: Components, states: Array) -> Array:
    """One state of each class where mass gathers, so that round trips from it are short."""
    move = push(chain)
    mass = classes.inside[0].astype(chain.rewards.dtype)
    steps = min(_SETTLING_STEPS, len(mass) // 4)
    mass = jax.lax.fori_loop(0, steps, lambda _, mass: (mass + move(mass)) / 2, mass)
    return states == classes.largest(jnp.where(mass == classes.largest(mass), states, 0))


def _visits_until(chain: Block, ends: Array, start: Array) -> Array:
    """The visits to each state, up to and including the first to one of `ends`."""
    chain = chain.replace(
        factor=jnp.where(ends, 0, chain.factor), leak=jnp.where(ends, 1, chain.leak)
    )

    def by_elimination() -> Array:
        if is_direct(chain) or len(start) <= _LARGEST_SPARSE_ELIMINATION:
            moves = chain.table.scaled(chain.factor[0]).square()
            return eliminate(moves, chain.leak[0], start, transposed=True)
        if not may_be_banded(start):
            return jnp.nan * start
        visits, thin = solve_thin_chain(chain, start, transposed=True)
        return jnp.where(thin, visits, jnp.nan)

    if len(start) <= LONGEST_UNROLLED:
        return by_elimination()
    visits, met = _iterate(chain, start)
    return jax.lax.cond(met.all(), lambda: visits, lambda: jnp.where(met, visits, by_elimination()))


def _iterate(chain: Block, start: Array) -> tuple[Array, Array]:
    """The visits, and whether they are proved accurate.

    Flow that is not accounted for adds at most as many visits as the longest expected wait for an
    end. A small residual alone proves nothing, as two regions may exchange less than that.
    """
    ones = jnp.ones_like(start)
    steps = chain.replace(rewards=ones[None], size=ones[None])
    policy = jnp.zeros(start.shape, jnp.int32)
    wait = refine(steps, 0 * start, policy, tolerance=0.25, limit=_MOST_SOLVES, may_loop=False)
    longest = 2 * largest(wait.values[0])
    # The residual is itself rounded, by about the square of the unit.
    hopeful = (largest(abs(wait.advantages[0]) + wait.error[0]) <= 0.5) & (
        longest < chain.unit**-1.3
    )
    enough = (1e-10 if start.dtype == jnp.float64 else 1e-6) / longest

    def improve(state: tuple) -> tuple:
        visits, residual, solves, failures, active = state
        size = total(abs(residual))
        tolerance = jnp.where(active, jnp.maximum(enough / 2, 1e-4 * size) / len(start), jnp.inf)
        change = solve_chain(chain, residual, tolerance * ones, guarded=True, transposed=True)
        change = jnp.where(active, change, 0)
        residual -= net_outflow(chain, change)
        left = total(abs(residual))
        # A solve that fails has used all its rounds, so it is the slowest kind.
        failures += ~(left < size / 2)
        active &= (left > enough) & (failures < _MOST_FAILURES)
        return visits + change, residual, solves + 1, failures, active

    visits, residual, *_ = jax.lax.while_loop(
        lambda state: state[4].any() & (state[2] < _MOST_SOLVES),
        improve,
        (0 * start, start, 0, jnp.zeros(hopeful.shape, jnp.int32), hopeful),
    )
    return jnp.maximum(visits, 0), hopeful & (total(abs(residual)) <= enough)
