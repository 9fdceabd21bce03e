"""A search tree in arrays of fixed size, which a simulation updates in place.

Node 0 is the root, and edge `node * A + action` leaves a node. A hash table finds a node by its
state and its origin: the edge that leads to it, or only its depth if equal states are to merge.
The last node stands for "none", and absorbs writes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.bits import scramble
from jaxplan.operators.in_place import get, put
from jaxplan.operators.lanes import largest, smallest, total

# There is a bucket for each node, so in a full tree about one in 100,000 has no room. A state that
# finds no room stays a leaf.
_BUCKET = 8


class Edges(NamedTuple):
    """The returns that followed some edges. `mean` is a compensated sum, which `lost` completes."""

    visits: Array
    mean: Array
    lost: Array
    lowest: Array
    highest: Array

    def add(self, value: Array) -> "Edges":
        """With one more return."""
        visits, first = self.visits + 1, self.visits == 0
        change = (value - self.mean - self.lost) / visits + self.lost
        mean = self.mean + change
        lowest = jnp.where(first, value, jnp.minimum(self.lowest, value))
        highest = jnp.where(first, value, jnp.maximum(self.highest, value))
        return Edges(visits, mean, change - (mean - self.mean), lowest, highest)

    @property
    def best(self) -> Array:
        """The highest mean among a node's edges that have been tried."""
        return largest(jnp.where(self.visits > 0, self.mean, -jnp.inf))

    @property
    def advantages(self) -> Array:
        """The means of a node's edges less the best. A large offset costs them no digits."""
        return self.mean - self.best + self.lost

    @property
    def spread(self) -> Array:
        """The range of the returns over a node's edges."""
        tried = self.visits > 0
        highest = largest(jnp.where(tried, self.highest, -jnp.inf))
        return highest - smallest(jnp.where(tried, self.lowest, jnp.inf))


class Tree(NamedTuple):
    """A tree with room for N nodes.

    Attributes:
        statistics: `[(N + 1) * A, 5]`, the fields of `Edges`.
        origins: `[N + 1]`, the origin of each node.
        states: each node's state, as words `[N + 1, W]`.
        buckets: `[B, 2, 8]`, the hashes and the numbers of nodes. Number 0 is a free place.
    """

    statistics: Array
    origins: Array
    states: Array
    buckets: Array

    @classmethod
    def empty(cls, size: int, num_actions: int, state: Any, dtype: np.dtype) -> "Tree":
        """A root, in a tree with room for `size` nodes whose states are shaped like `state`."""
        return cls(
            jnp.zeros(((size + 1) * num_actions, len(Edges._fields)), dtype),
            jnp.full(size + 1, -1, jnp.int32),
            jnp.zeros((size + 1, len(_words(state))), jnp.uint32),
            jnp.zeros((1 << (size - 1).bit_length(), 2, _BUCKET), jnp.int32),
        )

    @property
    def none(self) -> int:
        """The number of no node."""
        return len(self.origins) - 1

    def edges(self, node: Array) -> Edges:
        """The edges `[A]` that leave `node`."""
        return Edges(
            *get(self.statistics.reshape(len(self.origins), -1, len(Edges._fields)), node).T
        )

    def child(self, origin: Array, state: Any) -> Array:
        """The node for `state` from `origin`, or `none`."""
        words = _words(state)
        bucket, code = self._hash(origin, words)
        codes, nodes = get(self.buckets, bucket)
        node = largest(jnp.where(codes == code, nodes, 0))
        same = (get(self.origins, node) == origin) & (get(self.states, node) == words).all()
        return jnp.where(same, node, self.none)

    def with_child(self, node: Array, origin: Array, state: Any, wanted: Array) -> "Tree":
        """With the unused `node` as the child for `state` from `origin`, if that is `wanted`."""
        words = _words(state)
        bucket, code = self._hash(origin, words)
        held = get(self.buckets, bucket)
        free = wanted & (jnp.arange(_BUCKET) == total((held[1] > 0).astype(jnp.int32)))
        held = jnp.where(free, jnp.stack([code, node])[:, None], held)
        return self._replace(
            origins=put(self.origins, node, origin),
            states=put(self.states, node, words),
            buckets=put(self.buckets, bucket, held),
        )

    def with_return(self, edge: Array, value: Array) -> "Tree":
        """With `value` added to the returns of `edge`."""
        added = Edges(*get(self.statistics, edge)).add(value)
        return self._replace(statistics=put(self.statistics, edge, jnp.stack(added)))

    def _hash(self, origin: Array, words: Array) -> tuple[Array, Array]:
        """The bucket of a child, and a code that tells it from the others there."""
        salts = scramble(jnp.arange(1, len(words) + 1, dtype=jnp.uint32))
        code = scramble(origin.astype(jnp.uint32) + scramble(words + salts).sum(dtype=jnp.uint32))
        return (code & (len(self.buckets) - 1)).astype(jnp.int32), code.astype(jnp.int32)


def _words(state: Any) -> Array:
    """The bits of a pytree, as uint32 `[W]`."""

    def bits(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if jnp.iscomplexobj(leaf):
            leaf = jnp.stack([leaf.real, leaf.imag])
        if leaf.dtype.itemsize < 4:
            leaf = leaf.astype(jnp.float32)
        return jax.lax.bitcast_convert_type(leaf, jnp.uint32).ravel()

    parts = [bits(leaf) for leaf in jax.tree.leaves(state)]
    return jnp.concatenate(parts) if parts else jnp.zeros(1, jnp.uint32)
