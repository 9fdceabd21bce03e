"""The table of a function model, whose rows are computed afresh for a chunk of states at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.models.outcomes import Outcomes, Row, fold_chunks, map_chunks
from jaxplan.operators.lanes import largest, total
from jaxplan.operators.tables import Folded, Lists, Rule, Term, look_up

# One policy's rows are swept many times, so they are kept if they have no more entries than this.
MOST_KEPT_ENTRIES = 2**25
# Scaling a row to sum to 1.
_SCALING_ROUNDINGS = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Computed(Folded):
    """A `Table` for one lane. Nothing that it holds grows with the number of outcomes.

    Attributes:
        outcomes: the function.
        params: its arrays, without lanes.
        policy: `[S]`, the one action of each state, after `follow`.
        weights: `[A, S]`, after `mix`.
        operands: what each of `rules` is given.
        rules: those of `rewritten`, in order.
    """

    outcomes: Outcomes
    params: dict[str, Array]
    policy: Array | None = None
    weights: Array | None = None
    operands: tuple = ()
    rules: tuple[Rule, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def build(cls, arrays: dict[str, Any]) -> "Computed":
        """The table of a chunk's arrays."""
        outcomes = arrays["outcomes"]
        return cls(outcomes, {name: arrays[name][..., 0] for name in outcomes.names})

    @property
    def shape(self) -> tuple[int, int]:
        """A and S."""
        return self._actions if self.weights is None else 1, self.outcomes.sizes[0]

    @property
    def _actions(self) -> int:
        return self.outcomes.sizes[1] if self.policy is None else 1

    @property
    def _entries(self) -> int:
        return self._actions * self.outcomes.sizes[2]

    @property
    def fold_depth(self) -> int:
        """The most roundings that a term meets in `fold`, or in the sum of a row."""
        mixing = 0 if self.weights is None else self._actions
        return Lists.depth(self.outcomes.sizes[2]) + _SCALING_ROUNDINGS + mixing

    def fold(self, term: Term, values: Any, own: Any = None, combine: Callable = jnp.add) -> Any:
        """`term` combined over each pair's outcomes. `values` and `own` are pytrees of `[S, L]`."""
        across_actions = total if combine is jnp.add else largest

        def chunk(states: Array) -> Any:
            results = self._chunk(states).fold(term, values, look_up(own, states), combine)
            if self.weights is None:
                return results
            return jax.tree.map(lambda part: across_actions(part)[None], results)

        return map_chunks(chunk, self.shape[1], self._entries, axis=1, after=values)

    def map_rows(self, function: Callable[[Row, Array], Any]) -> Any:
        """`function(rows, states)`, from `[A, K, states, 1]` to `[A, states, L]`, for all."""
        return map_chunks(lambda s: function(self._rows(s), s), self.shape[1], self._entries, 1)

    def accumulate(self, add: Callable[[Any, Array, Array, Array], Any], start: Any) -> Any:
        """Carries `start` through `add(carry, probabilities, states, successors)` for all moves."""

        def chunk(carry: Any, states: Array, fresh: Array) -> Any:
            probabilities, successors = (a[..., 0] for a in jax.tree.leaves(self._chunk(states)))
            # The barrier has every use of a probability see the same rounding of it.
            counted = jax.lax.optimization_barrier(jnp.where(fresh, probabilities, 0))
            return add(carry, counted, jnp.broadcast_to(states, successors.shape), successors)

        return fold_chunks(chunk, start, self.shape[1], self._entries)

    def push(self, mass: Array) -> Array:
        """The transpose of one action's `expect`."""

        def add(moved: Array, probabilities: Array, states: Array, successors: Array) -> Array:
            return moved.at[successors].add(probabilities[..., None] * look_up(mass, states))

        return self.accumulate(add, jnp.zeros_like(mass))

    def square(self) -> Array:
        """`[S, S, 1]`, one action's probability from each state to each."""
        empty = jnp.zeros(self.shape[1:] * 2, self.outcomes.precision)
        return self.accumulate(lambda sums, p, *move: sums.at[move].add(p), empty)[..., None]

    def follow(self, policy: Array) -> "Computed | Lists":
        """The rows of one action in each state."""
        followed = self if self.shape[0] == 1 else dataclasses.replace(self, policy=policy[:, 0])
        states = self.shape[1]
        if self.weights is not None or states * followed._entries > MOST_KEPT_ENTRIES:
            return followed
        return map_chunks(followed._chunk, states, followed._entries, axis=2)

    def mix(self, weights: Array) -> "Computed":
        """One action that draws among the others with `weights` `[A, S, 1]`."""
        if self.shape[0] == 1:
            return self.scaled(weights[0])
        return dataclasses.replace(self, weights=weights[..., 0])

    def scaled(self, factors: Array) -> "Computed":
        """Each state's rows times its entry in `factors` `[S, 1]`."""
        return self.rewritten(_scale, factors)

    def rewritten(self, rule: Rule, own: Any) -> "Computed":
        """The table with the probabilities that `rule` gives."""
        return dataclasses.replace(self, operands=(*self.operands, own), rules=(*self.rules, rule))

    def _chunk(self, states: Array) -> Lists:
        """The table of some states, with its actions still apart after `mix`."""
        rows = self._rows(states)
        probabilities = jnp.where(rows.done, 0, rows.probabilities)
        if self.weights is not None:
            probabilities *= look_up(self.weights.T, states).T[:, None, :, None]
        stays = rows.next_states == states[:, None]
        for rule, own in zip(self.rules, self.operands, strict=True):
            probabilities = rule(probabilities, stays, look_up(own, states))
        return Lists(probabilities, rows.next_states)

    def _rows(self, states: Array) -> Row:
        """`[actions, K, states, 1]`, for the actions in use."""
        row = functools.partial(self.outcomes.row, self.params)
        if self.policy is None:
            rows = self.outcomes.table(row, states)
        else:
            followed = jax.vmap(row)(states, look_up(self.policy, states))
            rows = jax.tree.map(lambda part: part[:, None], followed)
        return jax.tree.map(lambda part: part.transpose(1, 2, 0)[..., None], rows)


def _scale(probabilities: Array, _: Array, factors: Array) -> Array:
    return probabilities * factors
