"""Picks the shape of a chunk from the trace of one member, before anything is compiled.

An array that only some axes touch is made once for each combination of those axes in a chunk. So
the shape that needs the least memory in total is also the one that repeats the least work.
"""

import collections
import functools
import math
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

# For each set of axes, the bytes that a chunk needs for each combination of their values. Those of
# the empty set are what all members share.
Footprint = dict[frozenset[int], int]

# Fusion and reuse leave few intermediate arrays alive at once.
_LIVE_ARRAYS = 4
# Starting a chunk takes about as long as working through this many bytes.
_START_COST = 2**18
_MOST_SHAPES = 2**15


def footprint(jaxpr: Any, num_axes: int) -> Footprint:
    """An estimate for a member's trace, whose last argument may be a key that all axes touch."""
    everything = frozenset(range(num_axes))
    sizes: dict[frozenset[int], list[int]] = collections.defaultdict(list)

    def visit(jaxpr: Any, arguments: list[frozenset[int]]) -> list[frozenset[int]]:
        touched = dict(zip(jaxpr.invars, arguments, strict=True))

        def axes_of(atom: Any) -> frozenset[int]:
            return frozenset() if isinstance(atom, Literal) else touched.get(atom, frozenset())

        for equation in jaxpr.eqns:
            inputs = list(map(axes_of, equation.invars))
            union = frozenset().union(*inputs)
            outputs = [union] * len(equation.outvars)
            # The planners schedule a batch themselves, in memory that does not grow with it.
            if union and equation.primitive.name != "custom_vmap_call":
                for inner in jaxprs_in_params(equation.params):
                    if equation.primitive.name in ("jit", "custom_jvp_call"):
                        outputs = visit(inner, inputs)
                    else:
                        visit(inner, [union] * len(inner.invars))
            for variable, axes in zip(equation.outvars, outputs, strict=True):
                touched[variable] = axes
                sizes[axes].append(_bytes(variable))
        return list(map(axes_of, jaxpr.outvars))

    own = [frozenset([axis]) for axis in range(num_axes)]
    visit(jaxpr, [*own, everything][: len(jaxpr.invars)])
    sizes[frozenset()] += map(_bytes, jaxpr.constvars)
    needed = {axes: sum(sorted(found)[-_LIVE_ARRAYS:]) for axes, found in sizes.items()}
    needed[everything] = needed.get(everything, 0) + max(1, sum(map(_bytes, jaxpr.outvars)))
    return needed


def choose_chunk_shape(
    shape: tuple[int, ...],
    needed: Footprint,
    *,
    budget: float,
    most_members: int,
    least_chunks: int,
    workers: int,
) -> tuple[int, ...]:
    """The shape that should finish soonest within the limits, which one member always meets.

    Args:
        shape: of the grid.
        needed: the footprint.
        budget: bytes. Twice what one member needs is allowed anyway, so that members can share it.
        most_members: in a chunk.
        least_chunks: in the grid.
        workers: how many chunks run at once.
    """
    long_axes = max(1, sum(length > 1 for length in shape))
    options = [_lengths(whole, max(2, int(_MOST_SHAPES ** (1 / long_axes)))) for whole in shape]
    sides = np.ix_(*options)
    members = math.prod(sides)
    chunks = math.prod(np.ceil(whole / side) for whole, side in zip(shape, sides, strict=True))
    own = {axes: size for axes, size in needed.items() if axes}
    memory = sum(size * math.prod(sides[axis] for axis in axes) for axes, size in own.items())
    rounds = np.ceil(chunks / workers)
    # Edge chunks are padded and a last round leaves workers idle. A solver's work on those members
    # does not show in the footprint.
    time = rounds * (_START_COST + needed[frozenset()] + memory) * (rounds * members)
    fits = (memory <= max(budget, 2 * sum(own.values()))) & (members <= most_members)
    fits &= chunks >= min(least_chunks, math.prod(shape))
    best = np.unravel_index(np.argmin(np.where(fits, time, np.inf)), np.shape(time))
    return tuple(int(lengths[index]) for lengths, index in zip(options, best, strict=True))


@functools.lru_cache(64)
def _lengths(whole: int, most: int) -> np.ndarray:
    """Up to `most` lengths from 1 to `whole`, each the shortest for its number of pieces."""
    small = np.arange(1.0, math.isqrt(whole) + 2)
    lengths = np.unique(np.ceil(whole / np.concatenate([small, np.ceil(whole / small)])))
    if len(lengths) > most:
        lengths = lengths[np.searchsorted(lengths, np.geomspace(1, whole, most))]
    return np.unique(lengths)


def _bytes(atom: Any) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize if hasattr(atom.aval, "dtype") else 0
