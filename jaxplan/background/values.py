"""The table of action values, and the one update that every background planner makes to it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.in_place import Flag, count_to, get, put
from jaxplan.operators.lanes import LONGEST_UNROLLED, largest, on_cpu, rows, total
from jaxplan.operators.sampling import draw_among

_MOST_UPDATES = np.iinfo(np.int32).max
# A `single_kernel` can reduce this many entries at once.
_BLOCK = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Values:
    """Action values, and how often they have been updated.

    Attributes:
        q: `[S, A]`, with -inf where the action is not allowed.
        highest: `[S]`, the highest of `q` in each state.
        counts: `[S, A]`.
        total: the sum of `counts`, up to the largest int32.
    """

    q: Array
    highest: Array
    counts: Array
    total: Array

    @classmethod
    def of(cls, q: Array, past: "Values | None" = None) -> "Values":
        """`q`, with the counts of `past` or none."""
        # A loop, since a `single_kernel` cannot hold a long reduction.
        columns = count_to(
            q.shape[1], lambda action, top, _: jnp.maximum(top, get(q.T, action)), q[:, 0]
        )
        if past is None:
            return cls(q, columns, jnp.zeros(q.shape, jnp.int32), jnp.int32(0))
        return cls(q, columns, past.counts, past.total)

    def best(self, state: Array) -> Array:
        """The highest action value in `state`."""
        return get(self.highest, state)

    def is_finite(self, allowed: Array) -> Array:
        """Whether every `allowed` action `[S, A]` has a finite value."""
        flags = (jnp.isfinite(self.q) | ~allowed).ravel()
        if on_cpu() and len(flags) > _BLOCK:
            blocks = jnp.pad(flags, (0, -len(flags) % _BLOCK), constant_values=True)
            blocks = blocks.reshape(-1, _BLOCK)
            flags = count_to(len(blocks), lambda i, so_far, _: so_far & get(blocks, i), blocks[0])
        return flags.all()

    def update(self, where: tuple, target: Array, step_size: Any, active: Flag) -> "Values":
        """Q += step_size * (target - Q) at `(state, action)`, or for all actions at `(state,)`.

        With no `step_size`, Q = target, which a far larger Q then cannot round away.
        """
        old = get(self.q, *where)
        new = target if step_size is None else old + step_size * (target - old)
        q = put(self.q, where, new, active & (old > -np.inf))
        row = get(q, where[0])
        made = jnp.int32(active) * (1 if len(where) == 2 else (row > -np.inf).astype(jnp.int32))
        number = total(made) if made.ndim else made
        return Values(
            q,
            put(self.highest, where[0], _highest(row)),
            put(self.counts, where, get(self.counts, *where) + made),
            self.total_after(number),
        )

    def total_after(self, updates: Array) -> Array:
        """`total`, with more `updates`."""
        return jnp.minimum(self.total, _MOST_UPDATES - updates) + updates

    def choose(self, state: Array, explore: Flag, word: Array) -> Array:
        """Any allowed action if `explore`, else a best one, drawn with the random `word`."""
        scores = get(self.q, state)
        return draw_among((scores > -np.inf) & (explore | (scores == self.best(state))), word)


def _highest(row: Array) -> Array:
    """`largest`, in a quarter of the instructions, since there is no NaN to pass on."""
    if len(row) > LONGEST_UNROLLED:
        return largest(row)
    return functools.reduce(lambda a, b: jnp.where(a > b, a, b), rows(row))
