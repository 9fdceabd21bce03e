"""Draws binomial counts by searching a table of their running sums.

The sums are integers, so they end at exactly 1 and a count of probability 0 is never drawn. A table
has room for the largest number of rollouts, so that the number may be traced, but only the part
that is needed is computed and searched.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.error_rates.binomial import likely_counts, log_pmf

_ONE = np.uint32(2**31)
_NEGLIGIBLE = -32 * math.log(2)
# Holds the likely counts of `MAX_ROLLOUTS` rollouts.
_CAPACITY = 2**15
_BLOCK = 128
_BITS_PER_PASS = 4


class CountTables(NamedTuple):
    """A table for each candidate.

    Attributes:
        first: `[A]`, the count that each table starts at.
        sums: `[A, capacity]`, the chance of each count or fewer, in units of 2^-31.
        length: how many entries of the longest table are in use.
    """

    first: Array
    sums: Array
    length: Array


def build_tables(chances: Array, num_rollouts: Array) -> CountTables:
    """The tables for success probabilities `[A]`."""
    first, last = likely_counts(num_rollouts, chances, _NEGLIGIBLE)
    length = (last - first).max() + 1

    def add_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, total = carry
        counts = first[:, None] + block * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32)[None]
        mass = jnp.exp(log_pmf(counts, num_rollouts, chances[:, None]))
        part = total + jnp.round(mass * float(_ONE)).astype(jnp.uint32).cumsum(1, jnp.uint32)
        return jax.lax.dynamic_update_slice_in_dim(sums, part, block * _BLOCK, 1), part[:, -1:]

    empty = jnp.zeros((len(chances), _CAPACITY), jnp.uint32)
    blocks = (length - 1) // _BLOCK + 1
    sums, total = jax.lax.fori_loop(jnp.int32(0), blocks, add_block, (empty, empty[:, :1]))
    # What rounding has added or lost goes to the count nearest the mean, where it matters least.
    middle = jnp.round(num_rollouts.astype(chances.dtype) * chances).astype(jnp.int32) - first
    place = jnp.arange(_CAPACITY, dtype=jnp.int32)[None]
    sums = jnp.where(place < middle[:, None], sums, sums + (_ONE - total))
    return CountTables(first, jnp.where(place < length - 1, sums, _ONE), length)


def draw_counts(tables: CountTables, candidate: Array, words: Array) -> Array:
    """One count of `candidate` for each uniform uint32 in `words`."""
    sums, start = tables.sums.ravel(), candidate * _CAPACITY
    uniform = words >> 1

    def descend(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        place, step = carry
        for _ in range(_BITS_PER_PASS):
            probe = start + jnp.minimum(place + step, _CAPACITY) - 1
            entry = sums.at[probe].get(mode="promise_in_bounds", wrap_negative_indices=False)
            place, step = jnp.where(entry <= uniform, place + step, place), step >> 1
        return place, step

    passes = (31 - jax.lax.clz(tables.length - 1)) // _BITS_PER_PASS + 1
    top = (jnp.zeros(words.shape, jnp.int32), (1 << passes * _BITS_PER_PASS) >> 1)
    place, _ = jax.lax.while_loop(lambda carry: carry[1] > 0, descend, top)
    return tables.first[candidate] + place
