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
from jaxplan.operators.greedy import action_gap, greedy
from jaxplan.operators.lanes import chosen, every, largest, pick, smallest, some, where_lanes
from jaxplan.operators.reach import fixed_point

_VALUES, _ENVELOPE, _SCALE = range(3)
# Covers the rounding in computing a bound itself.
_HEADROOM = 1e-3


class Certified(NamedTuple):
    """A solution, with no array as large as the model's pairs.

    Attributes:
        values, policy, iterations, settled: as in `Refined`.
        action_gap: `[S, L]`, among the model's own actions.
        error: `[S, L]`, each state's bound.
        scale: `[S, L]`, a lower bound on each state's scale.
    """

    values: tuple[Array, Array]
    policy: Array
    iterations: Array
    settled: Array
    action_gap: Array
    error: Array
    scale: Array


class _Carry(NamedTuple):
    """The next problem, which overwrites the last since its arrays can be very large."""

    job: Array
    rewards: Array
    allowed: Array
    known: Certified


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

    def run_next(carry: _Carry) -> _Carry:
        job, rewards, allowed, known = carry
        # A floor spares an iterative solver from chasing residuals that no longer matter.
        floor = tolerance / 64

        def by_job(*choices: Array | float) -> Array:
            return jax.lax.select_n(job, *jnp.broadcast_arrays(*map(jnp.asarray, choices)))

        size = by_job(block.size, abs(rewards), block.size)
        zero = jnp.zeros((), values.dtype)
        result = refine(
            block.replace(rewards=rewards, size=size, allowed=allowed),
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
        tighter = known._replace(
            error=jnp.where(
                above & (job == _ENVELOPE), jnp.minimum(known.error, envelope), known.error
            ),
            scale=jnp.where(below & (job == _SCALE), jnp.maximum(known.scale, found), known.scale),
        )
        excess = jnp.where(job == _VALUES, _excess(result), block.size)
        state = where_lanes(job == _VALUES, _first_bounds(block, result, excess), tighter)
        scale = jnp.fmax(state.scale, abs(state.values[0]) - state.error)
        # The envelope is over the policy and its rivals, and the scale over those that tie.
        rivals = jnp.where(job == _VALUES, ~endless, rewards >= 0)
        allowed &= chosen(state.policy, block.shape[0]) | rivals
        return _Carry(job + 1, excess, allowed, state._replace(scale=scale))

    def unfinished(carry: _Carry) -> Array:
        job, state = carry.job, carry.known
        hopeful = (job == _ENVELOPE) | ((job == _SCALE) & every(state.error < jnp.inf))
        return (job == _VALUES) | (hopeful & ~meets_tolerance(state)).any()

    lanes = jnp.zeros(block.shape[-1], jnp.int32)
    blank = Certified((values, values), policy, lanes, lanes > 0, values, values, values)
    pairs = (jnp.broadcast_to(array, block.shape) for array in (block.rewards, block.allowed))
    start = _Carry._make([jnp.int32(_VALUES), *pairs, blank])
    state = jax.lax.while_loop(unfinished, run_next, start).known
    return state, meets_tolerance(state) & (state.settled | ~endless)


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


def _excess(solution: Refined) -> Array:
    """The envelope's rewards. They are finite, and meaningless where an action is not allowed."""
    advantages = jnp.where(solution.advantages == -jnp.inf, 0, solution.advantages)
    on_policy = chosen(solution.policy, len(advantages))
    return jnp.where(on_policy, abs(advantages), advantages) + solution.error


def _first_bounds(block: Block, solution: Refined, excess: Array) -> Certified:
    """The bounds that need no further solve: one envelope for all states, and one step's scale."""
    matters = block.allowed & ~(excess <= 0)
    envelope = largest(largest(jnp.where(matters, excess / block.leak, 0)))
    error = (envelope + abs(solution.values[1])) * (1 + _HEADROOM)
    error = jnp.where(some(jnp.isnan(error)), jnp.inf, error)
    scale = jnp.broadcast_to(pick(block.size, solution.policy), error.shape)
    gap = action_gap(solution.advantages[: block.table.shape[0]])
    found = solution.values, solution.policy, solution.iterations, solution.settled
    return Certified(*found, gap, error, scale)
