"""Policy iteration that is accurate in each state on its own.

Values are held as two floats and every step solves for the change that the residual asks for, so
the result is not limited by the rounding of the values or by the accuracy of one linear solve.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.block import Block, add_exactly
from jaxplan.operators.computed import Computed
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import every, largest, pick, smallest, some, where_lanes
from jaxplan.operators.linear import ROUNDS, solve_chain
from jaxplan.operators.reach import can_reach

# A residual this small a share of `leak * value` cannot add up along any path that a float spans.
_SHARE_OF_VALUE = 1e-3
_IDLE_LIMIT = 6


class Refined(NamedTuple):
    """Where the iteration ended.

    Attributes:
        values: the nearest floats `[S, L]`, and what they leave over.
        policy: `[S, L]`.
        advantages: `[A, S, L]`, for `values`.
        error: `[A, S, L]`, the most that rounding has moved each advantage.
        looping: `[S, L]`, the states where a loop that gains was found.
        loop_policy: `[S, L]`, the actions that keep to those loops.
        iterations: `[L]`, linear solves.
        settled: `[L]`, whether the residuals are as small as was asked.
    """

    values: tuple[Array, Array]
    policy: Array
    advantages: Array
    error: Array
    looping: Array
    loop_policy: Array
    iterations: Array
    settled: Array


class _State(NamedTuple):
    result: Refined
    least_excess: Array
    idle: Array
    active: Array


class _Judged(NamedTuple):
    """An advantage with its bias, the `slack` that it is allowed, and its range within that."""

    residual: Array
    slack: Array
    least: Array
    most: Array


def _judge(
    tolerance: Any, height: Array, bias: Any, advantages: Array, error: Array, stake: Array
) -> _Judged:
    slack = tolerance + stake * height + error
    least, most = (advantages + (bias * error + (bias + side) * slack) for side in (-1, 1))
    return _Judged(advantages + bias * (slack + error), slack, least, most)


def refine(
    block: Block,
    values: Array,
    policy: Array,
    *,
    tolerance: Array | float = 0.0,
    share: Array | float = 0.0,
    bias: Array | float = 0.0,
    limit: Array | int,
    may_loop: bool,
    find_loops: bool = False,
) -> Refined:
    """Improves `values` and `policy` until no residual exceeds its tolerance and rounding.

    Args:
        block: the models.
        values: where to start.
        policy: where to start. It must surely end.
        tolerance: `[S, L]` or `[A, S, L]`, the residual that is acceptable.
        share: `[L]`, the relative error in the values that is also acceptable.
        bias: 1 for values that are surely too high, -1 for surely too low, 0 for the nearest.
        limit: `[L]`, the most linear solves.
        may_loop: whether some pairs have no leak. A policy that might not end is never adopted.
        find_loops: whether to note the loops that gain, and to stop in them from then on. The last
            action must be that of `Block.with_stop`.
    """
    actions, states, lanes = block.shape
    unit, tiny = block.unit, jnp.finfo(values.dtype).tiny
    no_leak = block.allowed & (block.leak == 0)
    # What two floats can resolve. It is kept small where a tiny leak would multiply it.
    resolution = unit**2 * jnp.where(no_leak | (bias != 0), 64, 4).astype(values.dtype)

    # Where memory is short, the advantages are computed once more instead of being carried.
    lean = isinstance(block.table, Computed)

    def measure(values: tuple[Array, Array]) -> tuple[Array, Array]:
        advantages, error = block.advantages(values)
        # Numbers below `tiny` are flushed to zero, except in a state where all is exactly zero.
        flushed = jnp.where((abs(values[0]) > 0) | (block.size > 0), tiny * block.sum_roundings, 0)
        return advantages, error + flushed

    def body(state: _State) -> _State:
        old = state.result
        advantages, error = measure(old.values)
        height = abs(old.values[0])
        stake = _SHARE_OF_VALUE * share * block.leak + resolution
        terms: tuple = (tolerance, height, bias, advantages, error, stake)

        def under(policy: Array) -> _Judged:
            # Picking first spares several arrays as large as the pairs.
            return _judge(*(pick(term, policy) if jnp.ndim(term) == 3 else term for term in terms))

        current = under(old.policy)
        own, own_slack = current.residual, current.slack
        level = (current.least <= 0) & (current.most >= 0)
        evaluated = every(level)

        # Where nothing leaks, what is left in the values can pass for an advantage.
        doubt = jnp.where(no_leak & (bias == 0), 256 * unit**2 * height, 0)
        sure = _judge(*terms).least - doubt
        best = greedy(sure)
        gain = pick(sure, best) - jnp.where(level, 0, own)
        # Switching on rough values is faster, but it can close loops and need not come to an end.
        careful = some(some(no_leak)) | (old.iterations > states + 64)
        switch = (gain > 0) & ~old.looping & (evaluated | ~careful) & state.active
        policy = jnp.where(switch, best, old.policy)
        looping, loop_policy = old.looping, old.loop_policy
        if may_loop:
            strength = gain / (under(best).slack + pick(doubt, best) + tiny)
            policy, trapped = _open_loops(block, old.policy, policy, strength, find_loops)
            if find_loops:
                looping, loop_policy = looping | trapped, jnp.where(trapped, policy, loop_policy)
                policy = jnp.where(trapped, actions - 1, policy)
        changed = some((policy != old.policy) | (looping != old.looping))

        excess = largest(abs(own) / (own_slack + tiny))
        nearer = changed | (excess < state.least_excess / 2)
        least_excess = jnp.where(changed, jnp.inf, jnp.where(nearer, excess, state.least_excess))
        idle = jnp.where(nearer | (excess == jnp.inf), 0, state.idle + 1)
        settled = evaluated & ~changed
        within_limits = (old.iterations < limit) & (old.iterations < 1000 + 8 * states)
        active = state.active & ~settled & (idle < _IDLE_LIMIT) & within_limits
        active &= every(jnp.isfinite(own))
        policy = jnp.where(active, policy, old.policy)

        # Solving for mere rounding would keep disturbing the states that have less of it.
        taken = under(policy)
        wanted = jnp.where(abs(taken.residual) > pick(error, policy) / 4, taken.residual, 0)

        def step() -> tuple[Array, Array]:
            chain = block.follow(policy)
            thorough = (active & (~changed | (old.iterations % 8 == 7))).any()
            change = solve_chain(
                chain,
                wanted,
                jnp.where(active, taken.slack / 2 + tiny, jnp.inf),
                rounds=jnp.where(thorough, ROUNDS, 0),
                guarded=True,
            )
            # No solve arrives at exactly zero, which is the only tolerable value without rewards.
            paid = can_reach(chain, chain.size[0] > 0)
            moved = where_lanes(paid, add_exactly(old.values, change), (0.0, 0.0))
            return where_lanes(active, moved, old.values)

        values = jax.lax.cond(active.any(), step, lambda: old.values)
        iterations = old.iterations + active
        settled = jnp.where(state.active, settled, old.settled)
        kept = (pairs, pairs) if lean else (advantages, error)
        new = Refined(values, policy, *kept, looping, loop_policy, iterations, settled)
        return _State(new, least_excess, idle, active)

    pairs = jnp.zeros(() if lean else block.shape, values.dtype)
    count, no = jnp.zeros(lanes, jnp.int32), jnp.zeros(lanes, bool)
    nowhere = jnp.zeros(values.shape, bool)
    start = Refined((values, 0 * values), policy, pairs, pairs, nowhere, policy, count, no)
    state = _State(start, jnp.full(lanes, jnp.inf, values.dtype), count, ~no)
    result = jax.lax.while_loop(lambda state: state.active.any(), body, state).result
    if lean:
        advantages, error = measure(result.values)
        return result._replace(advantages=advantages, error=error)
    return result


def _open_loops(
    block: Block, old: Array, new: Array, strength: Array, keep_paying: bool
) -> tuple[Array, Array]:
    """Undoes the weakest switches until the policy ends again.

    In exact arithmetic, only a loop that gains can be closed by a strict improvement.

    Returns:
        The policy, and the states from which it never ends. With `keep_paying` those are the ones
        that lead only to loops with a positive reward; otherwise there are none.
    """

    def undo(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        policy = state[0]
        chain = block.follow(policy)
        trapped = suspect = ~can_reach(chain, chain.leak[0] > 0)
        if keep_paying:
            suspect = trapped & ~can_reach(chain, chain.rewards[0] > 0)
        suspect &= policy != old
        weakest = smallest(jnp.where(suspect, strength, jnp.inf))
        undone = suspect & (strength <= 2 * weakest)
        return jnp.where(undone, old, policy), trapped, undone.any()

    start = (new, jnp.zeros(new.shape, bool), (new != old).any())
    return jax.lax.while_loop(lambda state: state[2], undo, start)[:2]
