"""Discount 1: sorts out which states have finite values, and leaves a problem on those alone.

A state can rest if actions that pay nothing can be taken from it for ever; it is then given a
further action that stops for 0. A loop gains, is level or loses, by its average reward. A state is

- +inf if it can reach a gaining loop with no risk of losing for ever;
- else finite if it can surely end or rest;
- else NaN if it can surely avoid losing for ever, or can reach a gaining loop;
- else -inf.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact.refine import refine
from jaxplan.operators.block import Block
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import chosen, pick, some
from jaxplan.operators.reach import can_stay, head_for


class Sorted(NamedTuple):
    """The states of a block by kind.

    Attributes:
        limits: `[S, L]`, 0 where the value is finite, and the value where it is not.
        allowed: `[A + 1, S, L]`, the pairs that keep values finite. Other states must stop.
        policy: `[S, L]`, a policy over those pairs that surely ends.
        outside_policy: `[S, L]`, what to do where the value is not finite.
        resting: `[A + 1, S, L]`, the pairs that pay nothing and can be followed by such for ever.
        avoidable: `[L]`, whether some policy avoids ending.
        sure: `[L]`, false if rounding kept the search for loops from finishing.
    """

    limits: Array
    allowed: Array
    policy: Array
    outside_policy: Array
    resting: Array
    avoidable: Array
    sure: Array


def with_stops(block: Block) -> Block:
    """`block` with the action that stops, and with fair bets in loops paying exactly 0."""
    fair = (block.leak == 0) & (
        abs(block.rewards) <= block.unit * block.pair_roundings * block.size
    )
    return block.replace(rewards=jnp.where(fair, 0, block.rewards)).with_stop(jnp.asarray(False))


def sort_states(block: Block, values: Array, policy: Array, may_gain: bool) -> Sorted:
    """Sorts the states of a block from `with_stops`, given a solution at a discount near 1.

    `may_gain` is false if it is known that no pair without a leak pays a positive reward.
    """
    stop = block.shape[0] - 1
    stopping = chosen(jnp.full(policy.shape, stop), stop + 1)
    endless = block.allowed & (block.leak == 0)
    lasting = can_stay(block, endless)
    resting = can_stay(block, lasting & (block.rewards == 0))
    gaining = not_losing = jnp.zeros(policy.shape, bool)
    loop_policy, settled = policy, jnp.ones((2, policy.shape[1]), bool)
    if may_gain:
        (gaining, loop_policy), not_losing, settled = _find_loops(block, lasting, policy)

    usable = block.allowed | (stopping & some(resting))
    ends = block.leak > 0
    preferred = jnp.where(some(resting) & (values <= 0), stop, policy)

    # Searches in turn for: no risk of losing; a gain within that; a sure end; any chance to gain.
    def search(safe: Array, index: Array) -> tuple[Array, Any]:
        pairs = jnp.where(index == 1, safe, usable)
        exits = jax.lax.select_n(
            index, *jnp.broadcast_arrays(ends | not_losing, gaining, ends, gaining)
        )
        reached, pairs, way = head_for(
            block, pairs, exits, jnp.where(gaining, loop_policy, preferred), index % 2 == 0
        )
        return pairs, (reached, pairs, way)

    _, (reached, pairs, ways) = jax.lax.scan(search, usable, jnp.arange(4, dtype=jnp.int32))
    safe, infinite, ending, hopeful = reached
    finite = ending & ~infinite
    limits = jnp.where(finite, 0, jnp.where(safe | hopeful, jnp.nan, -jnp.inf))
    return Sorted(
        jnp.where(infinite, jnp.inf, limits).astype(values.dtype),
        jnp.where(finite, pairs[2], stopping),
        jnp.where(finite, ways[2], stop),
        jnp.where(infinite, ways[1], jnp.where(safe, ways[0], policy)),
        resting,
        some(some(lasting)),
        settled[0] & (settled[1] | ~some(limits == -jnp.inf)),
    )


class _Loops(NamedTuple):
    states: Array
    policy: Array


def _find_loops(block: Block, lasting: Array, policy: Array) -> tuple[_Loops, Array, Array]:
    """The loops that gain, the states in those or in level ones, and whether each search finished.

    Policy iteration starts by stopping everywhere, so any loop that it closes gains. It runs with
    the rewards a little lowered, and then a little raised, since a loop that pays 0.1, 0.2 and -0.3
    is meant to be level. But in a large model it would overflow on loops that are all but closed,
    so a first run at a discount just below 1 removes the loops that clearly gain.
    """
    actions, dtype = block.shape[0], block.rewards.dtype
    stop = jnp.full(policy.shape, actions - 1, jnp.int32)
    margin, fade = (1e-12, 1e-7) if dtype == jnp.float64 else (2e-5, 1e-5)
    lasting = lasting & some(some(lasting & (block.rewards > 0)))
    size = abs(block.rewards)

    def find(known: _Loops, setting: Any) -> tuple[_Loops, Any]:
        lean, fade = setting
        usable = lasting & ~known.states
        result = refine(
            block.replace(
                rewards=block.rewards + lean * size,
                size=size,
                leak=block.leak + fade * block.factor,
                factor=(1 - fade) * block.factor,
                allowed=usable | chosen(stop, actions),
            ),
            jnp.zeros(stop.shape, dtype),
            jnp.where((fade > 0) & pick(usable, policy), policy, stop),
            limit=jnp.iinfo(jnp.int32).max,
            may_loop=True,
            find_loops=True,
        )
        # Averaged round a loop, this is at most what it gains in a step.
        gain = fade * result.values[0] + result.advantages - 2 * result.error
        clear = some(can_stay(block, usable & chosen(result.policy, actions) & (gain > 0)))
        loop_policy = jnp.where(clear, result.policy, result.loop_policy)
        found = _Loops(
            known.states | clear | result.looping,
            jnp.where(known.states, known.policy, loop_policy),
        )
        return found, (found.states, result.settled)

    settings = (jnp.array([-margin, -margin, margin], dtype), jnp.array([fade, 0, 0], dtype))
    last, (looping, settled) = jax.lax.scan(find, _Loops(stop < 0, stop), settings)
    return _Loops(looping[1], last.policy), last.states, settled[1:]


def real_actions(
    block: Block, states: Sorted, policy: Array, worthless: Array
) -> tuple[Array, Array]:
    """`policy` with its stops made into actions that rest, and the states that rest for ever.

    Resting can lead on to other states that are `worthless`. Those rest too, or a detour that is
    worth 0 could join up with the rest into a loop that pays and charges for ever.
    """
    policy = jnp.where(states.limits == 0, policy, states.outside_policy)
    stops = policy == block.shape[0] - 1
    calm = can_stay(block, states.resting & (worthless | stops) & (states.limits == 0))
    resting = jnp.where(some(calm), calm, states.resting)
    keep = ~stops & (~some(calm) | pick(calm, policy))
    return jnp.where(keep, policy, greedy(resting.astype(jnp.float32))), some(calm)
