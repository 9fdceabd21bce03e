"""Drawing outcomes from a sparse model whose widest rows go on in extra rows."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.bits import random_words
from jaxplan.operators.sampling import WHOLE, Noise, TableSampler, bisect, entry


@jax.jit
@functools.partial(jnp.vectorize, signature="(r),(r,w)->(r,w)")
def extra_thresholds(pairs: Array, probabilities: Array) -> Array:
    """The cumulative sums of each pair's extra outcomes, in units of 2^-31.

    The fractions of a unit are summed too, since a million equal ones would add up to a bias.
    """
    starts = jnp.searchsorted(pairs, pairs)

    def running(counts: Array) -> Array:
        # Unsigned sums wrap round, which the difference undoes.
        counts = counts.astype(jnp.uint32)
        sums = jnp.cumsum(counts.ravel(), dtype=jnp.uint32).reshape(counts.shape)
        return sums - (sums - counts)[starts, :1]

    fractions, units = jnp.modf(probabilities * float(WHOLE))
    bits = max(31 - probabilities.size.bit_length(), 0)
    return running(units) + (running(jnp.round(fractions * 2**bits)) >> bits)


@dataclasses.dataclass(frozen=True)
class WideSampler(TableSampler):
    """A `TableSampler` that first draws among a pair's extra outcomes, and else among the rest."""

    def step(self, noise: Noise, state: Array, action: Array) -> tuple[Array, Array, Array]:
        arrays, pair = self.arrays, state * self.num_actions + action
        table = arrays["extra_thresholds"]
        uniform = random_words(jnp.stack(noise), 2, 0)[0] >> 1

        def owner(place: Array) -> Array:
            return entry(arrays["extra_pairs"], jax.lax.div(place, np.int32(table.shape[1])))

        def passed(place: Array) -> Array:
            return jnp.where(
                owner(place) == pair, entry(table, place) <= uniform, owner(place) < pair
            )

        place = bisect(table.size, passed)
        drawn = (owner(place) == pair) & ~passed(place) & ~self._is_terminal(state)
        successor, paid, done = self._extra(place)
        extra = successor, entry(arrays["rewards"], pair) + paid, done
        narrow = super().step(noise, state, action)
        return jax.tree.map(functools.partial(jnp.where, drawn), extra, narrow)

    def expected(self, state: Array, action: Array, worth: Callable[[Array], Array]) -> Array:
        pairs, chances = self.arrays["extra_pairs"], self.arrays["extra_probabilities"]
        pair, width = state * self.num_actions + action, chances.shape[1]

        def is_own(row: Array) -> Array:
            return (row < len(pairs)) & (entry(pairs, jnp.minimum(row, len(pairs) - 1)) == pair)

        def add_row(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            row, total, lost = carry
            places = row * width + jnp.arange(width, dtype=jnp.int32)
            (successors, paid, done), chance = self._extra(places), entry(chances, places)
            values = paid + jnp.where(done, 0, jax.vmap(worth)(successors))
            # A compensated sum, as there may be a great many rows.
            gain = jnp.where(chance > 0, chance * values, 0).sum() + lost
            moved = total + gain
            return row + 1, moved, jnp.where(jnp.isfinite(moved), gain - (moved - total), 0)

        first = bisect(len(pairs), lambda row: entry(pairs, row) < pair)
        total = super().expected(state, action, worth)
        live = ~self._is_terminal(state)
        start = first, total, jnp.zeros_like(total)
        return jax.lax.while_loop(lambda carry: is_own(carry[0]) & live, add_row, start)[1]

    def _extra(self, place: Array) -> tuple[Array, Array, Array]:
        """The successor and reward of an extra outcome, and whether it ends the episode."""
        successor = entry(self.arrays["extra_next_states"], place)
        paid = self._optional("extra_transition_rewards", place)
        return successor, paid, self._optional("extra_done", place) | self._is_terminal(successor)

    def _is_terminal(self, state: Array) -> Array:
        return self._optional("terminal", state)

    def _optional(self, name: str, index: Array) -> Array:
        return entry(self.arrays[name], index) if name in self.arrays else jnp.asarray(False)
