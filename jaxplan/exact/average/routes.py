"""Chooses the end component to settle in from each state, and the way there.

Each core is given an action that stops. Four problems of total reward then share the model's
transitions, and `refine` solves them in turn:

1. The gains g, where stopping pays the core's gain and nothing else pays.
2. The relative values, with rewards `r - g`, over the actions that lose no gain.
3. The envelope w, as in `certify`. Both g and w are made constant on each component, so the pairs
   inside one meet no rounding, however long a policy keeps to them.
4. The scale, where stopping pays the core's scale.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact.average.common_gain import HEADROOM
from jaxplan.exact.average.loops import Loops
from jaxplan.exact.refine import refine
from jaxplan.operators.block import Block, add_exactly, finite_part
from jaxplan.operators.lanes import chosen, every, some, where_lanes
from jaxplan.operators.problem import NO_LIMIT
from jaxplan.operators.reach import can_reach, can_stay, head_for
from jaxplan.operators.recurrence import highest_reachable

_GAINS, _VALUES, _ENVELOPE, _SCALE = range(4)


class Routes(NamedTuple):
    """Each state's answer `[S, L]`, with the `error` bound and `scale` of its gain."""

    gains: Array
    values: Array
    policy: Array
    error: Array
    scale: Array
    iterations: Array


class _Task(NamedTuple):
    rewards: Array
    allowed: Array
    values: Array
    policy: Array
    tolerance: Array
    bias: Array


class _Solved(NamedTuple):
    """The results of the four problems, along a first axis."""

    high: Array
    low: Array
    policy: Array


def best_routes(model: Block, loops: Loops, policy: Array, rtol: Array, atol: Array) -> Routes:
    """Solves `model` given its `loops`. `policy` is a guess for the states outside them."""
    block = model.with_stop(loops.core)
    stop, unit = model.shape[0], model.unit
    stopping = chosen(jnp.full(policy.shape, stop), stop + 1)
    inside = jnp.concatenate([loops.components.inside, stopping[:1]])
    within = some(inside)
    guess = jnp.where(loops.core, stop, jnp.where(within, loops.policy, policy))
    way = head_for(block, block.allowed, block.leak > 0, guess, False)[2]
    zeros = 0 * loops.gain
    best_in_reach = _best_in_reach(model, jnp.where(within, loops.gain, -jnp.inf))

    # Where rewards hardly cancel, a gain's own size is near enough to its scale.
    one_sign = every(loops.scale <= 2 * loops.gain) | every(loops.scale <= -2 * loops.gain)

    def paying(rewards: Array) -> Block:
        return block.replace(rewards=rewards, size=abs(rewards))

    def task(
        rewards: Array, allowed: Array, values: Array, policy: Array, **options: Array
    ) -> _Task:
        tolerance, bias = (options.get(name, zeros) for name in ("tolerance", "bias"))
        rewards, tolerance, bias, allowed = jnp.broadcast_arrays(rewards, tolerance, bias, allowed)
        return _Task(rewards, allowed, values, policy, tolerance, bias)

    def levelled(solved: _Solved, job: int) -> tuple[Array, Array]:
        return loops.components.at_head((solved.high[job], solved.low[job]))

    def gain_changes(solved: _Solved) -> tuple[Array, Array]:
        return paying(stopping * loops.gain).advantages(levelled(solved, _GAINS))

    def stays(solved: _Solved) -> Array:
        """The states of the components in which stopping is as good as leaving."""
        gains = levelled(solved, _GAINS)[0]
        return within & (loops.gain >= gains - 2 * unit * abs(gains))

    def known_values(solved: _Solved) -> tuple[Array, Array]:
        """The second problem finds what must be added to these."""
        return where_lanes(stays(solved), loops.values, (0.0, 0.0))

    def settle(solved: _Solved) -> tuple[Array, Array]:
        """The policy in real actions, and with stops only where it does keep to a core."""
        found = solved.policy[_VALUES]
        real = jnp.where(found == stop, loops.policy, found)
        kept = chosen(real, stop) & loops.core & (real == loops.policy)
        return real, jnp.where(some(can_stay(model, kept)), stop, real)

    def for_gains(_: _Solved) -> _Task:
        # A gain far below its guess takes many solves to get right, so the guess is modest.
        worst_in_reach = -_best_in_reach(model, jnp.where(within, -loops.gain, -jnp.inf))
        start = jnp.where(best_in_reach == worst_in_reach, best_in_reach, loops.gain)
        return task(stopping * loops.gain, block.allowed, start, way)

    def for_values(solved: _Solved) -> _Task:
        gains = levelled(solved, _GAINS)[0]
        change, error = gain_changes(solved)
        tied = inside | (change + error + 256 * unit**2 * abs(gains) >= 0)
        start = jnp.where(tied[stop], stop, solved.policy[_GAINS])
        advantages = finite_part(block.advantages(known_values(solved))[0]) - gains
        # No loop beats its component's best, so none may seem to by rounding.
        rewards = jnp.where(inside & stays(solved), jnp.minimum(advantages, 0), advantages)
        allowed = tied | chosen(start, stop + 1)
        tolerance = (atol + rtol * abs(gains)) / 64
        return task(jnp.where(stopping, 0, rewards), allowed, zeros, start, tolerance=tolerance)

    def for_envelope(solved: _Solved) -> _Task:
        change, error = gain_changes(solved)
        policy = settle(solved)[1]
        change = jnp.where(chosen(policy, stop + 1), abs(change), change)
        excess = jnp.where(inside, 0, finite_part(change) + error + stopping * loops.radius)
        floor = 1e-3 * unit * abs(solved.high[_GAINS])
        tolerance = jnp.where(inside, 0, abs(excess) / 16 + floor)
        bias = (~inside).astype(excess.dtype)
        return task(excess, block.allowed, zeros, policy, tolerance=tolerance, bias=bias)

    def for_scale(solved: _Solved) -> _Task:
        policy = settle(solved)[1]
        start = jnp.where(policy == stop, loops.scale, abs(solved.high[_GAINS]))
        return task(stopping * loops.scale, chosen(policy, stop + 1), start, policy)

    def run(solved: _Solved, job: Array) -> tuple[_Solved, tuple[Array, Array]]:
        now = jax.lax.switch(job, [for_gains, for_values, for_envelope, for_scale], solved)
        # Where all states share one gain, the plain bound below is as good as an envelope.
        plain = every(solved.high[_GAINS] == best_in_reach[:1]) & every(
            best_in_reach == best_in_reach[:1]
        )
        result = refine(
            paying(now.rewards).replace(allowed=now.allowed),
            now.values,
            now.policy,
            tolerance=now.tolerance,
            bias=now.bias,
            limit=jnp.where(plain & (job == _ENVELOPE) | one_sign & (job == _SCALE), 0, NO_LIMIT),
            may_loop=True,
        )
        parts = zip(solved, (*result.values, result.policy), strict=True)
        return _Solved(*(a.at[job].set(b) for a, b in parts)), (now.rewards, result.iterations)

    blank = _Solved(*(jnp.stack([array] * 4) for array in (zeros, zeros, way)))
    solved, notes = jax.lax.scan(run, blank, jnp.arange(4))
    rewards, iterations = notes

    gains, left_over = levelled(solved, _GAINS)
    real, settled = settle(solved)
    envelope = levelled(solved, _ENVELOPE)
    rise, error = paying(rewards[_ENVELOPE]).advantages(envelope)
    unproved = can_reach(block, some(block.allowed & ~inside & ~(rise + error <= 0)))
    enveloped = jnp.where(unproved, jnp.inf, envelope[0] + abs(envelope[1]) + abs(left_over))

    # Failing that, a gain lies between the worst that the policy can reach and the best in reach.
    follower = model.replace(allowed=chosen(real, stop))
    above = _best_in_reach(model, jnp.where(within, loops.gain + loops.radius, -jnp.inf))
    below = -_best_in_reach(
        follower, jnp.where(settled == stop, loops.radius - loops.gain, -jnp.inf)
    )
    error = jnp.fmin(enveloped, jnp.maximum(above - gains, gains - below)) * HEADROOM
    chain = block.follow(settled)
    astray = can_reach(chain, ~can_reach(chain, chain.leak[0] > 0))
    error = jnp.where(astray | jnp.isnan(error), jnp.inf, error)

    values = functools.reduce(
        add_exactly, (solved.high[_VALUES], solved.low[_VALUES]), known_values(solved)
    )
    scale = jnp.fmax(solved.high[_SCALE], abs(gains) - error)
    # Earning nothing can be proved best only as closely as the rewards of a level loop round.
    level = highest_reachable(model, jnp.where(loops.gain == 0, loops.scale, 0))
    scale = jnp.where(scale > 0, scale, level)
    return Routes(gains, values[0], real, error, scale, iterations[_GAINS] + iterations[_VALUES])


def _best_in_reach(block: Block, gains: Array) -> Array:
    """The highest of `gains` that each state can reach, where ending counts as 0."""
    ends = some(block.allowed & (block.leak > 0))
    return highest_reachable(block, jnp.where(ends, jnp.maximum(gains, 0), gains))
