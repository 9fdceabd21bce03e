"""Array helpers for code that must serve concrete and traced input alike."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LONGEST_PLAIN_SUM = 64


def is_traced(*trees: Any) -> bool:
    """Whether any array in `trees` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def to_host(array: Any) -> np.ndarray:
    """The value of an array that is concrete, or traced only by `jax.grad` or `jax.jvp`."""
    return np.asarray(jax.lax.stop_gradient(array) if is_traced(array) else array)


def namespace(*trees: Any) -> ModuleType:
    """NumPy while everything is concrete, so that it stays so under a caller's `jit`."""
    return jnp if is_traced(*trees) else np


def as_linear(forward: Callable, backward: Callable, tangents: Any) -> Any:
    """`forward` of each of `tangents`, which JAX is to take as linear with transpose `backward`."""

    def apply(tangent: Any) -> Any:
        solves = (lambda _, x: forward(x)), (lambda _, x: backward(x))
        return jax.lax.custom_linear_solve(lambda same: same, tangent, *solves)

    return jax.tree.map(apply, tangents)


def working_dtype() -> np.dtype:
    """float32, or float64 where the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def long_sum(terms: Any, axis: int = -1) -> Any:
    """A sum in which no term meets more than `sum_depth` roundings.

    XLA may add in any order, so a plain sum of n terms can only be promised n roundings. Summing
    in blocks brings that down to about 2 sqrt(n).
    """
    length = terms.shape[axis]
    if not is_traced(terms):
        return np.asarray(terms).sum(axis, dtype=np.float64).astype(terms.dtype)
    if length <= _LONGEST_PLAIN_SUM:
        return terms.sum(axis)
    axis %= terms.ndim
    block = math.isqrt(length - 1) + 1
    padding = [(0, -length % block if i == axis else 0) for i in range(terms.ndim)]
    blocks = jnp.pad(terms, padding).reshape(
        *terms.shape[:axis], -1, block, *terms.shape[axis + 1 :]
    )
    # Without the barrier the compiler merges the two sums into one.
    return jax.lax.optimization_barrier(blocks.sum(axis + 1)).sum(axis)


def sum_depth(length: int) -> int:
    """The most roundings that `long_sum` applies to one of `length` terms."""
    return length if length <= _LONGEST_PLAIN_SUM else 2 * math.isqrt(length) + 2
