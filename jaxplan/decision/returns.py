"""Plays many episodes of one member, and keeps only the moments of their returns.

Each lane starts its next episode as soon as one ends, and has a fixed number to play. Stopping at a
fixed time instead would favour short episodes. An episode's noise depends on its number alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.decision.member import Member
from jaxplan.decision.task import Task
from jaxplan.operators.lanes import every, on_cpu, where_lanes
from jaxplan.operators.sampling import Noise, stream

# A guess at an episode's length, which only decides whether threads would pay.
TYPICAL_STEPS = 16


class Moments(NamedTuple):
    """A sample's size, mean, and sum of squared deviations from the mean."""

    count: Array
    mean: Array
    squares: Array

    def add(self, value: Array, present: Array) -> "Moments":
        """With `value` added where it is `present`, by Welford's update."""
        count = self.count + present
        deviation = jnp.where(present, value - self.mean, 0)
        step = deviation / jnp.maximum(count, 1).astype(deviation.dtype)
        return Moments(count, self.mean + step, self.squares + deviation * (deviation - step))

    def pooled(self, axis: int) -> "Moments":
        """The samples along `axis`, as one."""
        count = jnp.broadcast_to(self.count, self.mean.shape)
        weights = count.astype(self.mean.dtype)
        # Measuring from one of the means keeps a constant return exact.
        first = jax.lax.index_in_dim(self.mean, 0, axis)
        share = weights / jnp.maximum(weights.sum(axis, keepdims=True), 1)
        mean = first + (share * (self.mean - first)).sum(axis, keepdims=True)
        squares = (self.squares + weights * (self.mean - mean) ** 2).sum(axis)
        return Moments(count.sum(axis, count.dtype), mean.squeeze(axis), squares)

    @property
    def standard_error(self) -> Array:
        """Of the mean."""
        count = self.count.astype(self.mean.dtype)
        return jnp.sqrt(self.squares / (count - 1) / count)


class Episode(NamedTuple):
    """An episode under way. Its return is a compensated sum, which `lost` completes."""

    state: Any
    total: Array
    lost: Array
    weight: Array
    over: Array
    sound: Array

    @classmethod
    def start(cls, member: Member, state: Any) -> "Episode":
        """An episode from `state` with nothing earned yet."""
        zero = jnp.zeros((), member.dtype)
        return cls(state, zero, zero, zero + 1, jnp.asarray(False), jnp.asarray(True))

    def advance(self, member: Member, noise: Noise, forced: ArrayLike = -1) -> "Episode":
        """One step on, by the policy unless the action is `forced`. It stands still once over."""
        action, sound = member.act(noise, self.state)
        action = jnp.where(jnp.asarray(forced) >= 0, forced, action)
        state, reward, done = member.sampler.step(noise, self.state, action)
        gain = self.weight * reward + self.lost
        total = self.total + gain
        moved = Episode(
            state,
            total,
            gain - (total - self.total),
            self.weight * member.discount,
            done | member.sampler.is_spent(state),
            self.sound & (sound | (jnp.asarray(forced) >= 0)),
        )
        return where_lanes(self.over, self, moved)


class Returns(NamedTuple):
    """What `play` found for each of its G first actions.

    Attributes:
        moments: `[G]`, of the returns.
        differences: `[G, G]`, of one action's return less another's in the same episode.
        truncated: `[G]`, how many episodes were cut off.
        sound: whether every action was allowed and every return finite.
    """

    moments: Moments
    differences: Moments
    truncated: Array
    sound: Array


class _Lane(NamedTuple):
    episodes: Episode
    number: Array
    step: Array
    noise: Noise
    found: Returns


def play(
    member: Member, words: Array, actions: Array, first: ArrayLike, count: ArrayLike, lanes: int
) -> Returns:
    """Plays `count` episodes from the member's state after each of `actions`, on the same noise.

    Args:
        member: the model, policy, state and discount.
        words: the stream of noise.
        actions: `[G]`, first actions. -1 leaves it to the policy, and -2 plays nothing.
        first: the number of the first episode.
        count: may be traced.
        lanes: how many episodes to have under way.
    """
    limit, cuts_off = member.step_limit()
    fresh = jax.vmap(lambda a: Episode.start(member, member.state)._replace(over=a < -1))(actions)

    def playing(lane: _Lane) -> Array:
        return lane.number < jnp.asarray(count).astype(jnp.uint32)

    def noise_at(number: Array, step: Array) -> Noise:
        return Noise.at(words, jnp.asarray(first).astype(jnp.uint32) + number, step)

    def advance(lane: _Lane) -> _Lane:
        forced = jnp.where(lane.step == 0, actions, -1)
        episodes = jax.vmap(lambda e, a: e.advance(member, lane.noise, a))(lane.episodes, forced)
        ended = every(episodes.over) | (lane.step + 1 >= limit)
        counted, totals = ended & playing(lane), episodes.total
        found = Returns(
            lane.found.moments.add(totals, counted),
            lane.found.differences.add(totals[:, None] - totals, counted),
            lane.found.truncated + (counted & cuts_off & ~episodes.over),
            lane.found.sound & (every(episodes.sound) | ~counted),
        )
        number, step = lane.number + counted * jnp.uint32(lanes), jnp.where(ended, 0, lane.step + 1)
        episodes = where_lanes(ended, fresh, episodes)
        return _Lane(episodes, number, step, noise_at(number, step), found)

    def begin(number: Array) -> _Lane:
        none, zeros = jnp.zeros((), jnp.int32), jnp.zeros(2 * actions.shape, member.dtype)
        empty = Moments(none, zeros[0], zeros[0]), Moments(none, zeros, zeros)
        found = Returns(*empty, jnp.zeros(actions.shape, jnp.int32), jnp.asarray(True))
        return _Lane(fresh, number, none, noise_at(number, none), found)

    start = jax.vmap(begin, out_axes=-1)(jnp.arange(lanes, dtype=jnp.uint32))
    found = jax.lax.while_loop(
        lambda lane: playing(lane).any(), jax.vmap(advance, -1, -1), start
    ).found
    moments = found.moments.pooled(-1)
    differences = found.differences.pooled(-1) if len(actions) > 1 else _no_differences(moments)
    sound = found.sound.all() & jnp.isfinite(moments.mean).all()
    return Returns(moments, differences, found.truncated.sum(-1, jnp.int32), sound)


def play_each(member: Member, paired: bool, first: Array, counts: Array, lanes: int) -> Returns:
    """`play` for one action at a time, with `counts` `[A]`, on its own noise unless `paired`."""

    def one(action: Array) -> Returns:
        words = member.words if paired else stream(member.words, action)
        return play(member, words, action[None], first, counts[action], lanes)

    found = jax.lax.map(one, jnp.arange(len(counts), dtype=jnp.int32))
    return jax.tree.map(jnp.ravel, found)._replace(sound=found.sound.all())


def lanes_for(count: int) -> int:
    """How many of `count` episodes to have under way. With a few each, lanes finish together."""
    return min(-(-count // 4), 512) if on_cpu() else min(count, 2**16)


def rollout_task(
    key: Array, model: Any, policy: Any, state: Any, discount: Any, horizon: Any
) -> Task:
    """The task of playing episodes."""
    task = Task(key, model, state, discount)
    task.policy("policy", policy)
    task.horizon(horizon)
    return task


def _no_differences(moments: Moments) -> Moments:
    """Zeros, which let the compiler drop the lanes' own."""
    return Moments(moments.count[None], *[jnp.zeros((1, 1), moments.mean.dtype)] * 2)
