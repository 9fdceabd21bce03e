"""What an agent has seen each pair do.

A pair has M slots, each with a successor, a count and a mean reward. If more than M successors
turn up, a new one takes over the rarest slot with probability 1 / (its count), which keeps every
estimated probability unbiased (the "unbiased space saving" of Ting, 2018).
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.in_place import Flag, get, put, repeat, settled
from jaxplan.operators.lanes import total

# In place of a successor.
ENDED, UNUSED = -1, -2


class Transition(NamedTuple):
    """One step. `successor` is `ENDED` if it ended the episode."""

    state: Array
    action: Array
    reward: Array
    successor: Array


class Change(NamedTuple):
    """The slot that a transition was recorded in, and its successor before and after."""

    slot: Array
    before: Array
    after: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LearnedModel:
    """The outcomes seen, and lists from which to draw a pair that has some.

    Attributes:
        successors: `[S, A, M]`. Unused slots come last.
        counts: `[S, A, M]`.
        rewards: `[S, A, M]`.
        visited: `[S]`, of which the first `num_visited` are the states acted in, in order.
        num_visited: see `visited`.
        tried: `[S, A]`, of which the first `num_tried` in a row are the actions taken, in order.
        num_tried: `[S]`.
    """

    successors: Array
    counts: Array
    rewards: Array
    visited: Array
    num_visited: Array
    tried: Array
    num_tried: Array

    @classmethod
    def empty(cls, states: int, actions: int, slots: int, dtype: np.dtype) -> "LearnedModel":
        """A model that has seen nothing."""
        shape = (states, actions, slots)
        return cls(
            jnp.full(shape, UNUSED, jnp.int32),
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape, dtype),
            jnp.zeros(states, jnp.int32),
            jnp.int32(0),
            jnp.zeros((states, actions), jnp.int32),
            jnp.zeros(states, jnp.int32),
        )

    @property
    def slots(self) -> int:
        """M."""
        return self.successors.shape[-1]

    def record(
        self, step: Transition, forget: Flag, word: Array, active: Flag
    ) -> tuple["LearnedModel", Change]:
        """With `step` counted, and with the pair's earlier outcomes dropped if `forget`."""
        state, pair = step.state, (step.state, step.action)
        known = get(self.successors, *pair)
        counts = jnp.where(forget, 0, get(self.counts, *pair))
        slot = jnp.argmin(jnp.where(known == step.successor, -1, counts)).astype(jnp.int32)
        count, before, mean = (
            get(counts, slot) + 1,
            get(known, slot),
            get(self.rewards, *pair, slot),
        )
        same = (before == step.successor) & (count > 1)
        replace = ~same & (word % count.astype(jnp.uint32) == 0)
        mean = jnp.where(same, mean + (step.reward - mean) / count.astype(mean.dtype), mean)
        change = Change(slot, before, jnp.where(replace, step.successor, before))
        place, change, counts, mean, new_pair = settled(
            (
                get(self.num_tried, state),
                change,
                counts + (jnp.arange(self.slots, dtype=jnp.int32) == slot),
                jnp.where(replace, step.reward, mean),
                active & (known[0] == UNUSED),
            )
        )
        new_state = new_pair & (place == 0)
        return LearnedModel(
            put(self.successors, (*pair, change.slot), change.after, active),
            put(self.counts, pair, counts, active),
            put(self.rewards, (*pair, change.slot), mean, active),
            put(self.visited, self.num_visited, state, new_state),
            self.num_visited + new_state,
            put(self.tried, (state, place), step.action, new_pair),
            put(self.num_tried, state, place + 1, new_pair),
        ), change

    def draw_pair(self, for_state: Array, for_action: Array) -> tuple[Array, Array]:
        """A random visited state and a random action taken there, from two random words."""
        state = get(self.visited, _below(self.num_visited, for_state))
        return state, get(self.tried, state, _below(get(self.num_tried, state), for_action))

    def target(
        self,
        state: Array,
        action: Array,
        worth: Callable[[Array], Array],
        word: Array | None = None,
    ) -> Array:
        """A recorded pair's reward plus the `worth` of its successor.

        It is the mean over the outcomes seen, or one of them drawn with the random `word`.
        """

        def outcome(slot: Array | int) -> Array:
            successor = get(self.successors, state, action, slot)
            ahead = jnp.where(successor == ENDED, 0, worth(successor))
            return get(self.rewards, state, action, slot) + ahead

        if self.slots == 1:
            return outcome(0)
        if word is not None:
            counts = get(self.counts, state, action)
            return outcome(total((jnp.cumsum(counts) <= _below(total(counts), word)).astype(int)))

        def used(loop: tuple) -> Array:
            return (loop[0] < self.slots) & (get(self.successors, state, action, loop[0]) != UNUSED)

        def add(loop: tuple, _: Array) -> tuple:
            slot, seen, summed = loop
            count = get(self.counts, state, action, slot).astype(summed.dtype)
            return slot + 1, seen + count, summed + count * outcome(slot)

        zero = jnp.zeros((), self.rewards.dtype)
        _, seen, summed = repeat(used, add, (jnp.int32(0), zero, zero))
        return summed / seen


def _below(count: Array, word: Array) -> Array:
    return jax.lax.rem(word, count.astype(jnp.uint32)).astype(jnp.int32)
