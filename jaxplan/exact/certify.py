"""Solves to a tolerance in each state, with a bound on each state's error.

Three problems share the model's transitions, and `refine` solves them in turn:

1. The values v.
2. The envelope w, whose rewards are the advantages under v, each raised by its rounding error and
   taken absolute on the policy. Any w that its own backup does not raise bounds both the distance
   from v to the optimal values and the distance from v to what the policy earns.
3. The scale, whose rewards are the absolute rewards. Any values that their own backup does not
   lower are a lower bound on it.

The last two are skipped once cheaper bounds show that the tolerance is met.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact.refine import Refined, refine
from jaxplan.operators.block import Block
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import chosen, every, largest, pick, smallest, some, where_lanes
from jaxplan.operators.reach import fixed_point

_VALUES, _ENVELOPE, _SCALE = range(3)
# Covers the rounding in computing a bound itself.
_HEADROOM = 1e-3


class Certified(NamedTuple):
    """A solution, each state's `error` bound and a lower bound on its `scale`."""

    solution: Refined
    error: Array
    scale: Array


def certify(
    block: Block,
    values: Array,
    policy: Array,
    *,
    rtol: Array,
    atol: Array,
    limit: Array,
    avoidable: Array | None,
    preferred: Array | None = None,
) -> tuple[Certified, Array]:
    """The certified solution, and whether it meets the tolerance in each lane.

    Args:
        block: models whose values are all finite.
        values: where to start.
        policy: where to start. It must surely end.
        rtol: `[L]`.
        atol: `[L]`.
        limit: `[L]`, the most linear solves for the values.
        avoidable: `[L]`, whether some policy avoids ending. The error is then the distance from
            what the policy earns. None if every pair leaks.
        preferred: `[S, L]`, actions to keep on a tie where some pairs do not leak.
    """
    endless = jnp.asarray(False) if avoidable is None else avoidable
    least_size = smallest(jnp.where(block.allowed, block.size, jnp.inf))
    least_leak = smallest(jnp.where(block.allowed, block.leak, 1))
    # Without an envelope over all policies, only values exact to rounding prove a policy best.
    share = jnp.where(endless, 0, jnp.minimum(rtol, 0.1) / 8)
    tolerance = share * least_size + jnp.where(endless, 0, atol / 8) * least_leak

    def meets_tolerance(state: Certified) -> Array:
        return every(state.error <= atol + rtol * state.scale)

    def run_next(carry: tuple[Array, Certified]) -> tuple[Array, Certified]:
        job, state = carry
        known = state.solution
        on_policy = chosen(known.policy, block.shape[0])
        excess = _excess(known, on_policy)
        rivals = block.allowed & (on_policy | ~endless)
        tied = rivals & (on_policy | (excess >= 0))
        # A floor spares an iterative solver from chasing residuals that no longer matter.
        floor = tolerance / 64

        def by_job(*choices: Array | float) -> Array:
            return jax.lax.select_n(job, *jnp.broadcast_arrays(*map(jnp.asarray, choices)))

        size = by_job(block.size, abs(excess), block.size)
        rewards = by_job(block.rewards, excess, block.size)
        zero = jnp.zeros((), values.dtype)
        result = refine(
            block.replace(rewards=rewards, size=size, allowed=by_job(block.allowed, rivals, tied)),
            by_job(values, zero, zero),
            known.policy,
            tolerance=by_job(tolerance, *(pick(size, known.policy) / 16 + f for f in (floor, 0))),
            share=by_job(share, zero + 0.25, zero + 0.25),
            bias=by_job(zero, zero + 1, zero - 1),
            limit=jnp.where(job == _VALUES, limit, jnp.iinfo(jnp.int32).max),
            may_loop=avoidable is not None,
        )
        if avoidable is not None:
            tidy = jnp.where(job == _VALUES, _break_ties(block, result, preferred), result.policy)
            result = result._replace(policy=tidy)
        found, left_over = result.values[0], abs(result.values[1])

        above = every(every(result.advantages + result.error <= 0))
        envelope = (found + left_over + abs(known.values[1])) * (1 + _HEADROOM)
        below = every(pick(result.advantages - result.error, result.policy) >= 0)
        tighter = Certified(
            known,
            jnp.where(above & (job == _ENVELOPE), jnp.minimum(state.error, envelope), state.error),
            jnp.where(below & (job == _SCALE), jnp.maximum(state.scale, found), state.scale),
        )
        state = where_lanes(job == _VALUES, _first_bounds(block, result), tighter)
        scale = jnp.fmax(state.scale, abs(state.solution.values[0]) - state.error)
        return job + 1, state._replace(scale=scale)

    def unfinished(carry: tuple[Array, Certified]) -> Array:
        job, state = carry
        hopeful = (job == _ENVELOPE) | ((job == _SCALE) & every(state.error < jnp.inf))
        return (job == _VALUES) | (hopeful & ~meets_tolerance(state)).any()

    pairs = jnp.zeros(block.shape, values.dtype)
    lanes = jnp.zeros(block.shape[-1], jnp.int32)
    blank = Refined((values, values), policy, pairs, pairs, policy < 0, policy, lanes, lanes > 0)
    start = (jnp.int32(_VALUES), Certified(blank, values, values))
    state = jax.lax.while_loop(unfinished, run_next, start)[1]
    return state, meets_tolerance(state) & (state.solution.settled | ~endless)


def _break_ties(block: Block, solution: Refined, preferred: Array | None) -> Array:
    """The preferred or else the first of the tied actions, wherever no cycle comes of it.

    Elsewhere the policy stays as found, since tied actions can loop for ever, or nearly.
    """
    tied = (abs(solution.advantages) <= solution.error) | chosen(solution.policy, block.shape[0])
    first = greedy(tied.astype(jnp.float32), 0, preferred)
    chain = block.follow(first)
    nowhere = jnp.zeros(first.shape, bool)
    acyclic = fixed_point(
        lambda known: ~chain.touches(~known)[0], nowhere, (first != solution.policy).any()
    )
    return jnp.where(acyclic, first, solution.policy)


def _excess(solution: Refined, on_policy: Array) -> Array:
    """The envelope's rewards. They are finite, and meaningless where an action is not allowed."""
    advantages = jnp.where(solution.advantages == -jnp.inf, 0, solution.advantages)
    return jnp.where(on_policy, abs(advantages), advantages) + solution.error


def _first_bounds(block: Block, solution: Refined) -> Certified:
    """The bounds that need no further solve: one envelope for all states, and one step's scale."""
    excess = _excess(solution, chosen(solution.policy, block.shape[0]))
    matters = block.allowed & ~(excess <= 0)
    envelope = largest(largest(jnp.where(matters, excess / block.leak, 0)))
    error = (envelope + abs(solution.values[1])) * (1 + _HEADROOM)
    error = jnp.where(some(jnp.isnan(error)), jnp.inf, error)
    scale = jnp.broadcast_to(pick(block.size, solution.policy), error.shape)
    return Certified(solution, error, scale)
