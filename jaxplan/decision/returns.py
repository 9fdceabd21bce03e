"""Plays many episodes of one member, and keeps only the moments of their returns.

Each lane starts its next episode as soon as one ends, and has a fixed number to play. Stopping at a
fixed time instead would favour short episodes. An episode's noise depends on its number alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.operators.lanes import every, on_cpu, where_lanes
from jaxplan.operators.sampling import Noise, stream
from jaxplan.tasks.member import Member
from jaxplan.tasks.task import Task

# A guess at an episode's length, which only decides whether threads would pay.
TYPICAL_STEPS = 16
_CPU_LANES = 128


class Moments(NamedTuple):
    """A sample's size, mean, and sum of squared deviations from the mean."""

    size: Array
    mean: Array
    squares: Array

    def pooled(self, axis: int) -> "Moments":
        """The samples along `axis`, as one."""
        count = jnp.broadcast_to(self.size, self.mean.shape)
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
        count = self.size.astype(self.mean.dtype)
        return jnp.sqrt(self.squares / (count - 1) / count)


class Episode(NamedTuple):
    """An episode under way. In float32 its return is a compensated sum, which `lost` completes."""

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
            gain - (total - self.total) if member.dtype == np.float32 else jnp.zeros_like(total),
            self.weight * member.discount,
            done | member.sampler.is_spent(state),
            self.sound & (sound | (jnp.asarray(forced) >= 0)),
        )
        return where_lanes(self.over, self, moved)


class Returns(NamedTuple):
    """What `play` found for each of its G first actions.

    Attributes:
        moments: `[G]`, of the returns.
        differences: `[G, G]`, of one action's return less another's in the same episode, if G > 1.
        truncated: `[G]`, how many episodes were cut off.
        sound: whether every action was allowed and every return finite.
    """

    moments: Moments
    differences: Moments | None
    truncated: Array
    sound: Array


class _Lane(NamedTuple):
    episodes: Episode
    played: Array
    step: Array
    noise: Noise
    returns: tuple[Array, Array]
    differences: tuple[Array, Array]
    truncated: Array


def play(
    member: Member, words: Array, actions: Array, first: Array, count: Array, lanes: int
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
    together = len(actions) > 1
    places = jnp.arange(lanes, dtype=jnp.int32)
    quotas = (count - places - 1) // lanes + 1

    def noise_at(place: Array, played: Array, step: Array) -> Noise:
        return Noise.at(words, first + place + played * lanes, step)

    # Every array that is carried costs a pass over the lanes in each step. So what can be is
    # derived or held constant, which lets the compiler drop it.
    def advance(lane: _Lane, place: Array, quota: Array) -> _Lane:
        forced = jnp.where(lane.step == 0, actions, -1)
        episodes = lane.episodes if together else lane.episodes._replace(over=jnp.zeros(1, bool))
        episodes = jax.vmap(lambda e, a: e.advance(member, lane.noise, a))(
            episodes._replace(sound=jnp.ones(len(actions), bool)), forced
        )
        totals = jnp.where(episodes.sound, episodes.total, jnp.nan)
        ended = every(episodes.over) | (lane.step + 1 >= limit)
        counted = ended & (lane.played < quota)
        played, step = lane.played + counted, jnp.where(ended, 0, lane.step + 1)
        return _Lane(
            where_lanes(ended, fresh, episodes._replace(total=totals)),
            played,
            step,
            noise_at(place, played, step),
            _add(lane.returns, totals, counted, played),
            _add(lane.differences, totals[:, None] - totals, counted & together, played),
            lane.truncated + (counted & ~episodes.over),
        )

    def begin(place: Array) -> _Lane:
        none, zeros = jnp.zeros((), jnp.int32), jnp.zeros(2 * actions.shape, member.dtype)
        noise, tally = noise_at(place, none, none), 0 * actions
        return _Lane(fresh, none, none, noise, (zeros[0], zeros[0]), (zeros, zeros), tally)

    end = jax.lax.while_loop(
        lambda lane: (lane.played < quotas).any(),
        lambda lane: jax.vmap(advance, -1, -1)(lane, places, quotas),
        jax.vmap(begin, out_axes=-1)(places),
    )
    moments = Moments(end.played, *end.returns).pooled(-1)
    differences = Moments(end.played, *end.differences).pooled(-1) if together else None
    truncated = cuts_off * end.truncated.sum(-1, jnp.int32)
    return Returns(moments, differences, truncated, jnp.isfinite(moments.mean).all())


def _add(sample: tuple[Array, Array], value: Array, present: Array, count: Array) -> tuple:
    """Welford's update of a mean and its squared deviations, where `value` is `present`."""
    deviation = jnp.where(present, value - sample[0], 0)
    step = deviation / jnp.maximum(count, 1).astype(deviation.dtype)
    return sample[0] + step, sample[1] + deviation * (deviation - step)


def play_each(member: Member, paired: bool, first: Array, counts: Array, lanes: int) -> Returns:
    """`play` for one action at a time, with `counts` `[A]`, on its own noise unless `paired`."""

    def one(action: Array) -> Returns:
        words = member.words if paired else stream(member.words, action)
        return play(member, words, action[None], first, counts[action], lanes)

    found = jax.lax.map(one, jnp.arange(len(counts), dtype=jnp.int32))
    return jax.tree.map(jnp.ravel, found)._replace(sound=found.sound.all())


def lanes_for(count: int) -> int:
    """How many of `count` episodes to have under way. With a few each, lanes finish together."""
    return min(-(-count // 4), _CPU_LANES) if on_cpu() else min(count, 2**16)


def rollout_task(
    key: Array, model: Any, policy: Any, state: Any, discount: Any, horizon: Any
) -> Task:
    """The task of playing episodes."""
    task = Task(key, model, state, discount)
    task.policy("policy", policy)
    task.horizon(horizon)
    return task
