"""The table of a sparse model whose widest rows go on in extra rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.tables import Folded, Lists, Rule, Term, look_up


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Owners:
    """Whose each of R extra rows is.

    Attributes:
        pairs: `[R]`, in order. Rows with the same number are summed together.
        states: `[R]`.
        actions: `[R]`.
    """

    pairs: Array
    states: Array
    actions: Array

    @classmethod
    def of(cls, arrays: dict[str, Array]) -> "Owners":
        """Those of a chunk with one lane."""
        pairs = arrays["extra_pairs"][:, 0]
        return cls(pairs, *jnp.divmod(pairs, arrays["next_states"].shape[1]))

    @property
    def levels(self) -> int:
        """The most roundings that a row meets in `gathered`."""
        return (len(self.pairs) - 1).bit_length()

    def gathered(self, rows: Array, combine: Callable = jnp.add) -> Array:
        """`[R, L]`, to scatter: each pair's `rows` combined in its first, and for sums 0 elsewhere.

        They are added in a tree. One after another, their rounding would grow with their number.
        """
        count = len(rows)
        pairs = jnp.pad(self.pairs, (0, count), constant_values=-1)

        def double(level: Array, rows: Array) -> Array:
            later, owner = (
                jax.lax.dynamic_slice_in_dim(array, 1 << level, count)
                for array in (jnp.pad(rows, ((0, count), (0, 0))), pairs)
            )
            return jnp.where((owner == self.pairs)[:, None], combine(rows, later), rows)

        rows = jax.lax.fori_loop(0, self.levels, double, rows)
        first = self.pairs != jnp.roll(pairs, 1)[:count]
        return jnp.where(first[:, None], rows, 0) if combine is jnp.add else rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide(Folded):
    """A `Table` for one lane.

    Attributes:
        narrow: the first K outcomes of each pair.
        extra: `[1, W, R, 1]`, the rest.
        owners: of the rows of `extra`.
        merged: how many of the model's pairs can add to one row here.
    """

    narrow: Lists
    extra: Lists
    owners: Owners
    merged: int = dataclasses.field(default=1, metadata={"static": True})

    @classmethod
    def build(cls, narrow: Lists, arrays: dict[str, Array]) -> "Wide":
        """The table of a chunk's arrays."""
        going_on = jnp.where(arrays.get("extra_done", False), 0, arrays["extra_probabilities"])
        extra = Lists(going_on, arrays["extra_next_states"])
        return cls(narrow, jax.tree.map(lambda a: a.swapaxes(0, 1)[None], extra), Owners.of(arrays))

    @property
    def shape(self) -> tuple[int, int]:
        """A and S."""
        return self.narrow.shape

    @property
    def fold_depth(self) -> int:
        """The most roundings that a term meets in `fold`, or in the sum of a row."""
        return max(self.narrow.fold_depth, self.extra.fold_depth + self.owners.levels) + self.merged

    def fold(self, term: Term, values: Any, own: Any = None, combine: Callable = jnp.add) -> Any:
        """`term` combined over each pair's outcomes. `values` and `own` are pytrees of `[S, L]`."""

        def join(narrow: Array, extra: Array) -> Array:
            places = narrow.at[self.owners.actions, self.owners.states]
            rows = self.owners.gathered(extra[0], combine)
            return places.add(rows) if combine is jnp.add else places.max(rows)

        extra = self.extra.fold(term, values, look_up(own, self.owners.states), combine)
        return jax.tree.map(join, self.narrow.fold(term, values, own, combine), extra)

    def follow(self, policy: Array) -> "Wide":
        """The rows of one action in each state."""
        taken = look_up(policy, self.owners.states) == self.owners.actions[:, None]
        return self._as_one_action(self.narrow.follow(policy), taken, self.merged)

    def mix(self, weights: Array) -> "Wide":
        """One action that draws among the others with `weights` `[A, S, 1]`."""
        shares = weights[self.owners.actions, self.owners.states]
        return self._as_one_action(self.narrow.mix(weights), shares, self.merged * len(weights))

    def _as_one_action(self, narrow: Lists, shares: Array, merged: int) -> "Wide":
        owners = dataclasses.replace(self.owners, actions=0 * self.owners.actions)
        return Wide(narrow, self.extra.scaled(shares), owners, merged)

    def scaled(self, factors: Array) -> "Wide":
        """Each state's rows times its entry in `factors` `[S, 1]`."""
        return self.rewritten(lambda probability, _, own: probability * own, factors)

    def rewritten(self, rule: Rule, own: Any) -> "Wide":
        """The table with the probabilities that `rule` gives."""
        states, successors = self.owners.states, jnp.asarray(self.extra.successors)
        extra = rule(self.extra.probabilities, states[:, None] == successors, look_up(own, states))
        return Wide(
            self.narrow.rewritten(rule, own), Lists(extra, successors), self.owners, self.merged
        )

    def square(self) -> Array:
        """`[S, S, 1]`, the first action's probability from each state to each."""
        probabilities, successors = (array[0, ..., 0] for array in jax.tree.leaves(self.extra))
        first = jnp.where(self.owners.actions == 0, probabilities, 0)
        return self.narrow.square().at[self.owners.states, successors, 0].add(first)
