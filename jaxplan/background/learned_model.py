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

from jaxplan.operators.bits import uniform_below
from jaxplan.operators.in_place import Flag, count_to, get, put, repeat, settled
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
        ranks: `[S]`, how many states were acted in before each one was, or -1.
        num_visited: how many have been acted in.
        tried: `[S, 1 + A]`, by rank: how many actions have been taken, and then their pairs,
            numbered `state * A + action`.
    """

    successors: Array
    counts: Array
    rewards: Array
    ranks: Array
    num_visited: Array
    tried: Array

    @classmethod
    def empty(cls, states: int, actions: int, slots: int, dtype: np.dtype) -> "LearnedModel":
        """A model that has seen nothing."""
        shape = (states, actions, slots)
        return cls(
            jnp.full(shape, UNUSED, jnp.int32),
            jnp.zeros(shape, jnp.int32),
            jnp.zeros(shape, dtype),
            jnp.full(states, -1, jnp.int32),
            jnp.int32(0),
            jnp.zeros((states, 1 + actions), jnp.int32),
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
        replace = ~same & (uniform_below(count, word)[0] == 0)
        mean = jnp.where(same, mean + (step.reward - mean) / count.astype(mean.dtype), mean)
        change = Change(slot, before, jnp.where(replace, step.successor, before))
        rank, change, counts, mean, new_pair = settled(
            (
                get(self.ranks, state),
                change,
                counts + (jnp.arange(self.slots, dtype=jnp.int32) == slot),
                jnp.where(replace, step.reward, mean),
                active & (known[0] == UNUSED),
            )
        )

        def add_to_lists(_: Array, lists: tuple, active: Array) -> tuple:
            ranks, num_visited, tried = lists
            own, actions = jnp.where(rank < 0, num_visited, rank), self.counts.shape[1]
            row, columns = get(tried, own), np.arange(1 + actions, dtype=np.int32)
            row = jnp.where(
                columns == row[0] + 1, state * actions + step.action, row + (columns == 0)
            )
            own, row = settled((own, row))
            return (
                put(ranks, state, own, active),
                num_visited + (rank < 0),
                put(tried, own, row, active),
            )

        return LearnedModel(
            put(self.successors, (*pair, change.slot), change.after, active),
            put(self.counts, pair, counts, active),
            put(self.rewards, (*pair, change.slot), mean, active),
            *count_to(
                jnp.int32(new_pair), add_to_lists, (self.ranks, self.num_visited, self.tried)
            ),
        ), change

    def draw_pair(self, word: Array) -> Array:
        """The number of a pair: a random visited state, and a random action taken there."""
        rank, word = uniform_below(self.num_visited, word)
        return get(self.tried, rank, 1 + uniform_below(get(self.tried, rank, 0), word)[0])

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
            return outcome(
                total((jnp.cumsum(counts) <= uniform_below(total(counts), word)[0]).astype(int))
            )

        def used(loop: tuple) -> Array:
            return (loop[0] < self.slots) & (get(self.successors, state, action, loop[0]) != UNUSED)

        def add(loop: tuple, _: Array) -> tuple:
            slot, seen, summed = loop
            count = get(self.counts, state, action, slot).astype(summed.dtype)
            return slot + 1, seen + count, summed + count * outcome(slot)

        zero = jnp.zeros((), self.rewards.dtype)
        _, seen, summed = repeat(used, add, (jnp.int32(0), zero, zero))
        return summed / seen
