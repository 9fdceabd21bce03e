"""The table of a function model, whose rows are computed afresh for a chunk of states at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.models.numerics import long_sum
from jaxplan.models.outcomes import Outcomes, Row, fold_chunks, map_chunks
from jaxplan.operators.lanes import largest, total
from jaxplan.operators.tables import Lists, Rule, Term, look_up

# One policy's rows are swept many times, so they are kept if they have no more entries than this.
MOST_KEPT_ENTRIES = 2**25
# Scaling a row to sum to 1.
_SCALING_ROUNDINGS = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Computed:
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

    @property
    def product_depth(self) -> int:
        """The most roundings that a term meets in `expect`."""
        return self.fold_depth

    def expect(self, values: Array) -> Array:
        """The sum over outcomes of probability times value."""
        return self.fold(lambda probability, there, _: probability * there, values)

    def fold(self, term: Term, values: Any, own: Any = None, combine: Callable = jnp.add) -> Any:
        """`term` combined over each pair's outcomes. `values` and `own` are pytrees of `[S, L]`."""
        adding = combine is jnp.add

        def pair(state: Array, action: Array) -> Any:
            probabilities, successors = self._moves(state, action)
            terms = term(probabilities[:, None], look_up(values, successors), look_up(own, state))
            return jax.tree.map(lambda part: long_sum(part, 0) if adding else part.max(0), terms)

        def chunk(states: Array) -> Any:
            results = self._pairs(pair, states)
            if self.weights is None:
                return results
            return jax.tree.map(lambda part: (total if adding else largest)(part)[None], results)

        return map_chunks(chunk, self.shape[1], self._entries, axis=1)

    def map_rows(self, function: Callable[[Row, Array, Array], Any]) -> Any:
        """`function(row, state, action)` for every pair: `[A, S, ...]`."""

        def pair(state: Array, action: Array) -> Any:
            return function(self.outcomes.row(self.params, state, action), state, action)

        return map_chunks(functools.partial(self._pairs, pair), self.shape[1], self._entries, 1)

    def accumulate(self, add: Callable[[Any, Array, Array, Array], Any], start: Any) -> Any:
        """Carries `start` through `add(carry, probabilities, states, successors)` for all moves."""

        def chunk(carry: Any, states: Array, fresh: Array) -> Any:
            probabilities, successors = self._pairs(self._moves, states)
            origins = jnp.broadcast_to(states[:, None], successors.shape)
            # The barrier has every use of a probability see the same rounding of it.
            counted = jax.lax.optimization_barrier(jnp.where(fresh[:, None], probabilities, 0))
            return add(carry, counted, origins, successors)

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

        def chunk(states: Array) -> Any:
            return [part.swapaxes(1, 2) for part in followed._pairs(followed._moves, states)]

        return Lists(*(a[..., None] for a in map_chunks(chunk, states, followed._entries, 2)))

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

    def _moves(self, state: Array, action: Array) -> tuple[Array, Array]:
        """The probabilities and successors `[K]` of the outcomes that go on."""
        row = self.outcomes.row(self.params, state, action)
        probabilities = jnp.where(row.done, 0, row.probabilities)
        if self.weights is not None:
            probabilities *= look_up(look_up(self.weights.T, state), action)
        for rule, own in zip(self.rules, self.operands, strict=True):
            probabilities = rule(probabilities, row.next_states == state, look_up(own, state))
        return probabilities, row.next_states

    def _pairs(self, pair: Callable[[Array, Array], Any], states: Array) -> Any:
        """`pair(state, action)` for the actions in use: `[actions, states, ...]`."""
        if self.policy is None:
            return jax.tree.map(lambda part: part.swapaxes(0, 1), self.outcomes.table(pair, states))
        results = jax.vmap(pair)(states, look_up(self.policy, states))
        return jax.tree.map(lambda part: part[None], results)


def _scale(probabilities: Array, _: Array, factors: Array) -> Array:
    return probabilities * factors
