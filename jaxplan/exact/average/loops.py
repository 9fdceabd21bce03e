"""The best gain that each end component offers to those who stay in it.

One iteration, that of `common_gain` run in each component on its own, finds a ceiling on the gain.
It runs three times: for the best policy; for that policy's rewards negated, which gives a floor;
and for its absolute rewards negated, which gives the scale. Each pair's rounding is added to its
reward, so a huge penalty widens the bounds only as often as it is paid.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact.average.common_gain import FADE_STEP, FIRST_FADE, faded, middle
from jaxplan.exact.average.components import Components, end_components
from jaxplan.exact.refine import refine
from jaxplan.operators.block import Block, add_exactly
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import chosen, largest, pick, some, where_lanes
from jaxplan.operators.linear import is_direct
from jaxplan.operators.problem import NO_LIMIT

_MOST_ROUNDS = 60
_IDLE_LIMIT = 3


class Loops(NamedTuple):
    """What each component offers. Arrays are `[S, L]`, and zero outside the components.

    Attributes:
        components: those of the whole model.
        core: the states of each component's best recurrent classes.
        policy: keeps to those classes.
        values: relative values within each component, as two floats.
        gain: no further than `radius` from the component's best gain, and from that of its core.
        radius: includes rounding.
        scale: the average absolute reward in the core.
        iterations: `[L]`, linear solves.
    """

    components: Components
    core: Array
    policy: Array
    values: tuple[Array, Array]
    gain: Array
    radius: Array
    scale: Array
    iterations: Array


class _Ceiling(NamedTuple):
    gain: Array
    values: tuple[Array, Array]
    policy: Array
    iterations: Array


def best_loops(block: Block, policy: Array, rtol: Array, atol: Array) -> Loops:
    """Solves every end component of `block`, starting from `policy`."""

    def run(last: tuple, job: Array) -> tuple[tuple, tuple[Components, _Ceiling]]:
        values, policy = last
        rewards = jnp.where(
            job == 0, block.rewards, -jnp.where(job == 1, block.rewards, block.size)
        )
        allowed = block.allowed & ((job == 0) | chosen(policy, block.shape[0]))
        model = block.replace(rewards=rewards, allowed=allowed)
        components = end_components(model)
        start = jax.tree.map(lambda part: jnp.where(job == 1, -part, 0), values)
        share = jnp.where(job == 2, 0.1, jnp.minimum(rtol, 0.1) / 64)
        found = _ceiling(model, components, start, policy, share, jnp.where(job == 2, 0, atol / 64))
        return (found.values, jnp.where(job == 0, found.policy, policy)), (components, found)

    zeros = jnp.broadcast_to(0 * rtol, policy.shape)
    stacked = jax.lax.scan(run, ((zeros, zeros), policy), jnp.arange(3))[1]
    (components, best), (classes, floor), (_, size) = (
        jax.tree.map(lambda array, job=job: array[job], stacked) for job in range(3)
    )

    within, recurrent = some(components.inside), some(classes.inside)
    floors = jnp.where(recurrent, -floor.gain, -jnp.inf)
    lower = components.largest(floors)
    core = recurrent & (floors == lower)
    gain, radius = middle(jnp.where(within, lower, 0), best.gain, block.unit)
    scale = components.largest(jnp.where(core, jnp.maximum(-size.gain, 0), 0))
    # A core that pays nothing can be proved best only as closely as its rivals' rewards round.
    rivals = components.largest(largest(jnp.where(components.inside, block.rewards, 0)))
    scale = jnp.where(scale > 0, scale, jnp.maximum(rivals, 0))
    level = components.largest(jnp.where(core, best.values[0], -jnp.inf))
    values = add_exactly(best.values, -jnp.where(within, level, 0))
    gain, radius = _merge_ties(gain, radius, (atol + rtol * scale) / 4)
    iterations = best.iterations + floor.iterations
    return Loops(components, core, best.policy, values, gain, radius, scale, iterations)


def _ceiling(
    block: Block,
    components: Components,
    values: tuple[Array, Array],
    policy: Array,
    share: Array,
    atol: Array,
) -> _Ceiling:
    """A gain that no policy beats within each component, to about `share` of it plus `atol`."""
    inside, within, unit = components.inside, some(components.inside), block.unit
    block = block.replace(allowed=inside)
    least_fade = unit**1.25 if is_direct(block, guarded=True) else unit**0.75

    def highest(scores: Array) -> Array:
        return jnp.where(within, components.largest(largest(block.mask(scores))), 0)

    resolution = unit**2 * highest(block.size) + jnp.finfo(block.rewards.dtype).tiny

    def body(state: tuple) -> tuple:
        old, least_gap, fade, idle, rounds, active = state
        advantages, error = block.advantages(old.values)
        reached = highest(advantages + error)
        ceiling = jnp.fmin(old.gain, reached)
        tolerance = atol + share * abs(ceiling) + resolution
        best = greedy(advantages - error, tolerance, old.policy)
        old = old._replace(policy=jnp.where(within & pick(inside, best), best, old.policy))
        # How far the state that earns least lags behind.
        lag = jnp.where(within, reached - largest(advantages + 3 * error), 0)
        gap = components.largest(lag - tolerance)
        nearer = some((gap > 0) & ((gap < least_gap / 2) | (ceiling < old.gain - tolerance)))
        idle = jnp.where(nearer | (fade > least_fade), 0, idle + 1)
        active &= some(gap > 0) & (idle < _IDLE_LIMIT) & (rounds < _MOST_ROUNDS)
        slow = some((gap > 0) & (gap > least_gap / 8))
        fade = jnp.where(slow, jnp.maximum(fade * FADE_STEP, least_fade), fade)

        def step() -> _Ceiling:
            working = gap > 0
            model = faded(block, jnp.where(working, advantages + 2 * error - reached, 0), fade)
            # States with nothing to do are given one step that ends for nothing.
            model = model.replace(
                leak=jnp.where(working, model.leak, 1),
                factor=jnp.where(working, model.factor, 0),
                allowed=jnp.where(working, inside, chosen(old.policy, len(inside))),
            )
            result = refine(
                model,
                0 * ceiling,
                old.policy,
                tolerance=(tolerance + pick(error, old.policy)) / 4,
                limit=jnp.where(active, NO_LIMIT, 0),
                may_loop=False,
            )
            high, low = add_exactly(result.values, -components.largest(result.values[0]))
            moved = add_exactly(add_exactly(old.values, high), low)
            sound = components.largest(~jnp.isfinite(moved[0]) | ~pick(inside, result.policy)) == 0
            values, policy = where_lanes(
                active & sound, (moved, result.policy), (old.values, old.policy)
            )
            return _Ceiling(ceiling, values, policy, old.iterations + result.iterations)

        new = jax.lax.cond(active.any(), step, lambda: old._replace(gain=ceiling))
        return new, jnp.minimum(least_gap, gap), fade, idle, rounds + 1, active

    count = jnp.zeros(policy.shape[1], jnp.int32)
    policy = greedy((inside | ~within & block.allowed).astype(jnp.float32), 0, policy)
    richest = highest(block.rewards + unit * block.pair_roundings * block.size)
    first = _Ceiling(richest, values, policy, count)
    first_fade = unit**0.5 if is_direct(block, guarded=True) else FIRST_FADE
    start = (first, jnp.full_like(richest, jnp.inf), 0 * share + first_fade, count, 0, count == 0)
    return jax.lax.while_loop(lambda state: state[5].any(), body, start)[0]


def _merge_ties(gain: Array, radius: Array, room: Array) -> tuple[Array, Array]:
    """Makes gains that cannot be told apart equal, moving none further than its `room`.

    Otherwise rounding would choose between components, and the rewards on the way would not count.
    """
    merged = jnp.where(abs(gain) <= jnp.minimum(radius, room), 0, gain)
    order = jnp.argsort(merged, 0)
    ranked, width = (jnp.take_along_axis(array, order, 0) for array in (merged, radius))
    apart = ranked - jnp.roll(ranked, 1, 0) > width + jnp.roll(width, 1, 0)
    places = jax.lax.broadcasted_iota(jnp.int32, gain.shape, 0)
    first = jnp.take_along_axis(ranked, jax.lax.cummax(jnp.where(apart, places, 0), 0), 0)
    first = first.at[order, jnp.arange(gain.shape[1])].set(first)
    merged = jnp.where((abs(first - gain) <= room) & (merged != 0), first, merged)
    return merged, radius + abs(merged - gain)
