"""A binary heap of pairs, in which a pair's priority can be raised."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.in_place import Flag, get, put, repeat, settled


class _Entry(NamedTuple):
    pair: Array
    priority: Array

    def precedes(self, other: "_Entry") -> Array:
        tied = (self.priority == other.priority) & (self.pair < other.pair)
        return (self.priority > other.priority) | tied


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Queue:
    """Pairs, numbered `state * A + action`. The highest priority leads, then the lowest pair.

    Attributes:
        pairs: `[S * A]`, the heap.
        priorities: `[S * A]`, in the same order.
        places: `[S * A]`, where each pair is in the heap, or -1.
        size: how many pairs wait.
    """

    pairs: Array
    priorities: Array
    places: Array
    size: Array

    @classmethod
    def empty(cls, pairs: int, dtype: np.dtype) -> "Queue":
        """A queue with room for all `pairs`."""
        absent = jnp.full(pairs, -1, jnp.int32)
        return cls(absent, jnp.zeros(pairs, dtype), absent, jnp.int32(0))

    def push(self, pair: Array, priority: Array, active: Flag) -> "Queue":
        """With `pair` queued. One that waits already keeps the higher of its two priorities."""
        place = get(self.places, pair)
        wanted = active & ((place < 0) | (priority > get(self.priorities, place)))
        entry, hole, added, wanted = settled(
            (_Entry(pair, priority), jnp.where(place < 0, self.size, place), place < 0, wanted)
        )

        def rising(loop: tuple) -> Array:
            _, hole, parent = loop
            return wanted & (hole > 0) & entry.precedes(parent)

        def rise(loop: tuple, active: Array) -> tuple:
            queue, hole, parent = loop
            queue, hole = queue._with(hole, parent, active), _parent(hole)
            return queue, hole, queue._at(_parent(hole))

        queue, hole, _ = repeat(rising, rise, (self, hole, self._at(_parent(hole))))
        return dataclasses.replace(
            queue._with(hole, entry, wanted), size=self.size + (wanted & added)
        )

    def pop(self, active: Flag) -> tuple["Queue", Array]:
        """Without its first pair, and that pair. The queue must not be empty."""
        size = self.size - active

        def first_child(queue: Queue, hole: Array) -> tuple[Array, _Entry]:
            left = 2 * hole + 1
            child = left + ((left + 1 < size) & queue._at(left + 1).precedes(queue._at(left)))
            return child, queue._at(child)

        def sinking(loop: tuple) -> Array:
            _, _, child, entry = loop
            return active & (child < size) & entry.precedes(last)

        def sink(loop: tuple, active: Array) -> tuple:
            queue, hole, child, entry = loop
            queue = queue._with(hole, entry, active)
            return queue, child, *first_child(queue, child)

        top = jnp.int32(0)
        pair, last, below = settled((self.pairs[0], self._at(size), first_child(self, top)))
        queue, hole, _, _ = repeat(sinking, sink, (self, top, *below))
        queue = queue._with(hole, last, active)
        return Queue(queue.pairs, queue.priorities, put(queue.places, pair, -1, active), size), pair

    def _at(self, place: Array) -> _Entry:
        return _Entry(get(self.pairs, place), get(self.priorities, place))

    def _with(self, place: Array, entry: _Entry, active: Flag) -> "Queue":
        return Queue(
            put(self.pairs, place, entry.pair, active),
            put(self.priorities, place, entry.priority, active),
            put(self.places, entry.pair, place, active),
            self.size,
        )


def _parent(place: Array) -> Array:
    return (place - 1) >> 1
