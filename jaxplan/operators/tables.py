"""The expectation over successors, for each way of holding transition probabilities.

Members lie side by side along a last axis of L lanes, which has length 1 in an array that they
share. Values are `[S, L]` and results `[A, S, L]`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.models.numerics import sum_depth
from jaxplan.operators.lanes import LONGEST_UNROLLED, pick, total

# (probability, the successor's values, the state's own values) -> what to combine over outcomes
Term = Callable[[Array, Any, Any], Any]
# (probability, whether the successor is the state itself, the state's own values) -> probability
Rule = Callable[[Array, Array, Any], Array]

_LIST_BLOCK = 8
_LONGEST_FLOAT32_PRODUCT = 512


class Table(Protocol):
    """The outcomes that do not end the episode. `Lists` says what each method does."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def product_depth(self) -> int: ...
    @property
    def fold_depth(self) -> int: ...
    def expect(self, values: Array) -> Array: ...
    def fold(self, term: Term, values: Any, own: Any = ..., combine: Callable = ...) -> Any: ...
    def follow(self, policy: Array) -> "Table": ...
    def mix(self, weights: Array) -> "Table": ...
    def scaled(self, factors: Array) -> "Table": ...
    def rewritten(self, rule: Rule, own: Any) -> "Table": ...
    def square(self) -> Array: ...


class Folded:
    """What a `Table` with no product of its own gets from its `fold`."""

    @property
    def product_depth(self: Any) -> int:
        """The most roundings that a term meets in `expect`."""
        return self.fold_depth

    def expect(self: Any, values: Array) -> Array:
        """The sum over outcomes of probability times value."""
        return self.fold(lambda probability, there, _: probability * there, values)


def look_up(arrays: Any, index: Array) -> Any:
    """The rows at `index` of each array in a pytree. A single row stands for all."""

    def rows(array: Array) -> Array:
        if len(array) == 1:
            return jnp.broadcast_to(array[0], jnp.shape(index) + array.shape[1:])
        return (
            jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )

    return jax.tree.map(rows, arrays)


def _combine_blocks(block: Callable[[Any], Any], count: int, combine: Callable) -> Any:
    """`block(0)` to `block(count - 1)`, combined. A block's terms must be at least 0 for max."""
    if count == 1:
        return block(0)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, 0))
    return jax.lax.fori_loop(0, count, lambda i, sums: jax.tree.map(combine, sums, block(i)), zeros)


def column(array: Array, k: Any) -> Array:
    """Outcome `k` of each row in `array` `[A, K, S, L]`."""
    return jax.lax.dynamic_index_in_dim(array, k, 1, keepdims=False)


def fold_columns(term: Callable, probabilities: Array, combine: Callable = jnp.add) -> Any:
    """`term(probability, k)` combined over the outcomes k of `probabilities` `[A, K, S, L]`."""
    width = probabilities.shape[1]
    length = width if width <= LONGEST_UNROLLED else _LIST_BLOCK

    def outcome(k: Any) -> Any:
        probability = column(probabilities, k)
        return term(jnp.where(k < width, probability, 0) if width % length else probability, k)

    def block(index: Any) -> Any:
        terms = [outcome(index * length + k) for k in range(length)]
        return jax.tree.map(lambda *parts: functools.reduce(combine, parts), *terms)

    return _combine_blocks(block, math.ceil(width / length), combine)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lists(Folded):
    """K outcomes for each pair.

    Attributes:
        probabilities: `[A, K, S, L]`.
        successors: `[A, K, S, L]`, or None if outcome k is state k.
    """

    probabilities: Array
    successors: Array | None

    @property
    def shape(self) -> tuple[int, int]:
        """A and S."""
        return self.probabilities.shape[0], self.probabilities.shape[2]

    @staticmethod
    def depth(width: int) -> int:
        """The most roundings in a sum of `width` outcomes, by `fold` or by `long_sum`."""
        return max(sum_depth(width), min(width, _LIST_BLOCK + math.ceil(width / _LIST_BLOCK)))

    @property
    def fold_depth(self) -> int:
        """The most roundings that a term meets in `fold`, or in the sum of a row."""
        return self.depth(self.probabilities.shape[1])

    def fold(self, term: Term, values: Any, own: Any = None, combine: Callable = jnp.add) -> Any:
        """`term` combined over each pair's outcomes. `values` and `own` are pytrees of `[S, L]`."""

        def outcome(probability: Array, k: Any) -> Any:
            return term(probability, jax.tree.map(lambda v: self._look_up(v, k), values), own)

        return fold_columns(outcome, self.probabilities, combine)

    def _look_up(self, values: Array, k: Any) -> Array:
        if self.successors is None:
            return jax.lax.dynamic_index_in_dim(values, k, 0)[None]
        index = column(self.successors, k)
        lanes = values.shape[1]
        if lanes == 1:
            values = values[:, 0]
        elif index.shape[-1] == 1:
            index = index[..., 0]
        else:
            values, index = values.ravel(), index * lanes + jnp.arange(lanes, dtype=index.dtype)
        return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def follow(self, policy: Array) -> "Lists":
        """The rows of one action in each state."""
        return jax.tree.map(lambda array: pick(array, policy)[None], self)

    def mix(self, weights: Array) -> "Lists":
        """One action that draws among the others with `weights` `[A, S, L]`."""
        weighted = self.probabilities * weights[:, None]
        if self.successors is None:
            return Lists(weighted.sum(0, keepdims=True), None)
        return jax.tree.map(
            lambda array: array.reshape(1, -1, *array.shape[2:]), Lists(weighted, self.successors)
        )

    def scaled(self, factors: Array) -> "Lists":
        """Each state's rows times its entry in `factors` `[S, L]`."""
        return Lists(self.probabilities * factors, self.successors)

    def rewritten(self, rule: Rule, own: Any) -> "Lists":
        """The table with the probabilities that `rule` gives. `own` is a pytree of `[S, L]`."""
        states = jnp.arange(self.shape[1], dtype=jnp.int32)[:, None]
        stays = (states[:, None] if self.successors is None else self.successors) == states
        return Lists(rule(self.probabilities, stays, own), self.successors)

    def square(self) -> Array:
        """`[S, S, L]`, the first action's probability from each state to each."""
        if self.successors is None:
            return self.probabilities[0].swapaxes(0, 1)
        probabilities, successors = jnp.broadcast_arrays(self.probabilities[0], self.successors[0])
        _, size, lanes = probabilities.shape
        states = jnp.arange(size, dtype=successors.dtype)[:, None]
        if size <= LONGEST_UNROLLED:
            return total(jnp.where(successors[:, :, None] == states, probabilities[:, :, None], 0))
        empty = jnp.zeros((size, size, lanes), probabilities.dtype)
        return empty.at[states, successors, jnp.arange(lanes)].add(probabilities)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A dense table that every lane shares, so that an expectation is one matrix product.

    Only `expect` serves several lanes at once.

    Attributes:
        flat: `[S * A, S]`. XLA copies a member's table once for each shape in which it is used.
    """

    flat: Array

    @classmethod
    def of(cls, probabilities: Array) -> "Matrix":
        """The table `[S, A, S]`."""
        return cls(probabilities.reshape(-1, probabilities.shape[-1]))

    @property
    def probabilities(self) -> Array:
        """`[S, A, S]`, as the model stores it."""
        return self.flat.reshape(self.shape[1], *self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        """A and S."""
        return self.flat.shape[0] // self.flat.shape[1], self.flat.shape[1]

    @property
    def _product_block(self) -> int:
        # The order of a long product is the library's, so its rounding bound grows with its length.
        size = self.shape[1]
        if self.probabilities.dtype == jnp.float32 and size > _LONGEST_FLOAT32_PRODUCT:
            return _LONGEST_FLOAT32_PRODUCT // 2
        return size

    @property
    def _fold_block(self) -> int:
        return min(self.shape[1], max(64, math.isqrt(self.shape[1])))

    @property
    def product_depth(self) -> int:
        """The most roundings that a term meets in `expect`."""
        return self._product_block + self.shape[1] // self._product_block

    @property
    def fold_depth(self) -> int:
        """The most roundings that a term meets in `fold`, or in the sum of a row."""
        return self._fold_block + self.shape[1] // self._fold_block + 2

    def expect(self, values: Array) -> Array:
        """The sum over outcomes of probability times value."""

        def product(columns: Array, there: Array) -> Array:
            flat = columns.reshape(-1, columns.shape[-1])
            return jnp.matmul(flat, there, precision=jax.lax.Precision.HIGHEST)

        flat = self._by_columns(product, values, self._product_block, jnp.add)
        return flat.reshape(*self.probabilities.shape[:2], -1).swapaxes(0, 1)

    def fold(self, term: Term, values: Any, own: Any = None, combine: Callable = jnp.add) -> Any:
        """`term` combined over each pair's outcomes. `values` and `own` are pytrees of `[S, 1]`."""
        own = jax.tree.map(lambda v: v[..., None], own)
        reduce = jnp.sum if combine is jnp.add else jnp.max

        def block(columns: Array, there: Any) -> Any:
            terms = term(columns, jax.tree.map(lambda v: v[None, None, :, 0], there), own)
            return jax.tree.map(lambda part: reduce(part, -1), terms)

        folded = self._by_columns(block, values, self._fold_block, combine)
        return jax.tree.map(lambda part: part.T[..., None], folded)

    def _by_columns(self, function: Callable, values: Any, length: int, combine: Callable) -> Any:
        size = self.shape[1]

        def block(index: Any) -> Any:
            start = jnp.minimum(index * length, size - length) if length < size else 0
            columns = jax.lax.dynamic_slice_in_dim(self.probabilities, start, length, 2)
            if size % length:
                columns = jnp.where(start + jnp.arange(length) >= index * length, columns, 0)
            there = jax.tree.map(lambda v: jax.lax.dynamic_slice_in_dim(v, start, length), values)
            return function(columns, there)

        return _combine_blocks(block, math.ceil(size / length), combine)

    def follow(self, policy: Array) -> "Matrix":
        """The rows of one action in each state."""
        if self.shape[0] == 1:
            return self
        actions, states = self.shape
        return Matrix(
            look_up(self.flat, actions * jnp.arange(states, dtype=jnp.int32) + policy[:, 0])
        )

    def mix(self, weights: Array) -> "Matrix":
        """One action that draws among the others with `weights` `[A, S, 1]`."""
        return Matrix.of((self.probabilities * weights.swapaxes(0, 1)).sum(1, keepdims=True))

    def scaled(self, factors: Array) -> "Matrix":
        """Each state's rows times its entry in `factors` `[S, 1]`."""
        return Matrix.of(self.probabilities * factors[..., None])

    def rewritten(self, rule: Rule, own: Any) -> "Matrix":
        """The table with the probabilities that `rule` gives. `own` is a pytree of `[S, 1]`."""
        stays = jnp.eye(self.shape[1], dtype=bool)[:, None]
        return Matrix.of(rule(self.probabilities, stays, jax.tree.map(lambda v: v[..., None], own)))

    def square(self) -> Array:
        """`[S, S, 1]`, the first action's probability from each state to each."""
        return self.probabilities[:, 0, :, None]
