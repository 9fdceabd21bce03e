"""The Bellman backup, for a few members of a batch side by side."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.computed import Computed
from jaxplan.operators.lanes import LONGEST_UNROLLED, pick, total
from jaxplan.operators.rows import Outcome, has_endings, has_outcome_rewards, sum_outcomes
from jaxplan.operators.tables import Lists, Matrix, Table
from jaxplan.operators.wide import Wide

# Covers the handful of operations in a backup outside its sum over outcomes.
_FIXED_ROUNDINGS = 10
_ALL: Any = np.ones((1, 1, 1), bool)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """L models, each with its discount. Arrays broadcast to `[A, S, L]`.

    Attributes:
        table: the outcomes that do not end the episode.
        rewards: expected.
        size: the expected absolute reward.
        leak: `1 - discount + discount * (chance of ending)`. It is stored because a rare ending
            is lost in `1 - sum(probabilities)`.
        factor: the discount, or 0 where the table's row does not apply.
        allowed: bool.
        sum_roundings: how many roundings a sum over a pair's outcomes can meet.
        pair_roundings: how many `rewards`, `size` and `leak` can meet, from the model to a backup.
    """

    table: Table
    rewards: Array
    size: Array
    leak: Array
    factor: Array
    allowed: Array
    sum_roundings: Any
    pair_roundings: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def build(cls, arrays: dict[str, Array], discount: Array) -> "Block":
        """The block of a model's arrays, each with lanes as a last axis, and `discount` `[L]`."""
        nothing = jnp.zeros((1, 1, 1), discount.dtype)
        rewards, ending = arrays.get("rewards", nothing), arrays.get("termination", nothing)
        size = abs(rewards)
        if has_outcome_rewards(arrays):
            paid, at_stake = sum_outcomes(arrays, _payment, rewards)
            rewards, size = ending * rewards + paid, ending * size + at_stake
        if has_endings(arrays):
            ending = ending + sum_outcomes(arrays, lambda o: jnp.where(o.done, o.probability, 0))
        factor = discount[None, None]
        leak = (1 - factor) + factor * ending
        if "terminal" in arrays:
            terminal = arrays["terminal"][:, None]
            rewards, size, factor = (jnp.where(terminal, 0, a) for a in (rewards, size, factor))
            leak = jnp.where(terminal, 1, leak)
        allowed = arrays.get("allowed", _ALL)

        table = _table(arrays)
        rewards, size, leak, factor, allowed = (
            array.swapaxes(0, 1) for array in (rewards, size, leak, factor, allowed)
        )
        summed = has_outcome_rewards(arrays) or has_endings(arrays) or "termination" in arrays
        return cls(
            table,
            rewards,
            size,
            leak,
            factor,
            allowed,
            table.fold_depth + _FIXED_ROUNDINGS,
            2 * table.fold_depth * summed + _FIXED_ROUNDINGS,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """A, S and L."""
        return len(self.rewards), self.table.shape[1], self.factor.shape[-1]

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding."""
        return float(np.finfo(self.rewards.dtype).eps) / 2

    def replace(self, **fields: Any) -> "Block":
        """The same block with other `fields`."""
        return dataclasses.replace(self, **fields)

    def expect(self, values: Array) -> Array:
        """The discounted expectation of the next state's value."""
        return self.factor * self._all_actions(self.table.expect(values))

    def backup_error(self, size: Array, radius: Array) -> Array:
        """The most that rounding moves `rewards + expect(values)`, if `|values| <= radius`."""
        roundings = self.sum_roundings + self.table.product_depth
        return self.unit * (self.pair_roundings * size + roundings * radius)

    def touches(self, states: Array) -> Array:
        """Whether each pair can lead into the mask `states`."""
        return self.expect(states.astype(self.rewards.dtype)) > 0

    def mask(self, scores: Array) -> Array:
        """`scores`, with -inf where the action is not allowed."""
        return jnp.where(self.allowed, scores, -jnp.inf)

    def comparable(self, scores: Array) -> Array:
        """`scores` in which even an allowed action worth -inf or NaN beats a forbidden one."""
        lowest = jnp.finfo(scores.dtype).min
        return self.mask(jnp.nan_to_num(scores, nan=lowest / 2, neginf=lowest))

    def q_values(self, values: Array) -> Array:
        """Action values, given next values that need not be finite."""
        return self.mask(self.rewards + self.expect(finite_part(values)) + self.infinities(values))

    def infinities(self, values: Array) -> Array:
        """What the infinite and NaN `values` add to each pair. Probability 0 adds nothing."""
        zeros = jnp.zeros(self.shape, values.dtype)

        def spread() -> Array:
            rises = jnp.where(self.touches(~(values < jnp.inf)), jnp.inf, zeros)
            return rises - jnp.where(self.touches(~(values > -jnp.inf)), jnp.inf, zeros)

        return jax.lax.cond(jnp.isfinite(values).all(), lambda: zeros, spread)

    def advantages(
        self, values: tuple[Array, Array], base: tuple[Array, Array] | None = None
    ) -> tuple[Array, Array]:
        """Action values less `base`, and a bound on the rounding error of each.

        Values are pairs of floats to be added, and `base` defaults to `values`. Summing the
        differences between states, not the values, keeps the error in proportion to the rewards
        that change hands in one step, however large the values are.
        """

        def term(probability: Array, there: Any, here: Any) -> tuple[Array, Array]:
            high, low = there[0] - here[0], there[1] - here[1]
            return probability * (high + low), probability * (abs(high) + abs(low))

        high, low = base = values if base is None else base
        change, spread = (
            self.factor * self._all_actions(part) for part in self.table.fold(term, values, base)
        )
        advantages = (self.rewards - self.leak * high) + change - self.leak * low
        # A row is taken to sum to exactly 1, which moves all its terms in the same proportion.
        terms = self.sum_roundings - _FIXED_ROUNDINGS
        pair_roundings = jnp.minimum(self.pair_roundings, 2 * terms + _FIXED_ROUNDINGS)
        error = (terms + 3) * spread + self.sum_roundings * abs(change)
        error += pair_roundings * (self.size + self.leak * abs(high))
        return self.mask(advantages), self.unit * error

    def with_counted_roundings(self) -> "Block":
        """The same block with a tighter `sum_roundings`, since adding zero is exact."""
        if not isinstance(self.table, Matrix):
            return self
        terms = self.table.fold(lambda p, *_: (p > 0).astype(p.dtype), None)
        spare = jnp.maximum(self.table.fold_depth - terms - 1, 0)
        return self.replace(sum_roundings=self.sum_roundings - spare)

    def with_stop(self, where: Array) -> "Block":
        """The block with one more action, allowed `where`, that ends the episode for nothing."""
        actions, states, _ = self.shape
        roundings = self.sum_roundings

        def extend(array: Any, last: Any) -> Array:
            dtype = bool if last is where else self.rewards.dtype
            lanes = max(np.shape(array)[-1:] + np.shape(last)[-1:] + (1,))
            parts = [(array, (actions, states, lanes)), (last, (1, states, lanes))]
            return jnp.concatenate([jnp.broadcast_to(jnp.asarray(a, dtype), s) for a, s in parts])

        return Block(
            self.table,
            extend(self.rewards, 0),
            extend(self.size, 0),
            extend(self.leak, 1),
            extend(self.factor, 0),
            extend(self.allowed, where),
            extend(roundings, _FIXED_ROUNDINGS) if np.ndim(roundings) else roundings,
            self.pair_roundings,
        )

    def follow(self, policy: Array) -> "Block":
        """The block with the single action `policy` `[S, L]`."""
        table = self.table.follow(jnp.minimum(policy, self.table.shape[0] - 1))
        rewards, size, leak, factor, roundings = (
            pick(array, policy)[None] if np.ndim(array) else array
            for array in (self.rewards, self.size, self.leak, self.factor, self.sum_roundings)
        )
        return Block(table, rewards, size, leak, factor, _ALL, roundings, self.pair_roundings)

    def mix(self, weights: Array) -> "Block":
        """The block with a single action that draws among the others with `weights`."""
        rewards, size, leak = (
            total(weights * array)[None] if len(array) > 1 else array
            for array in (self.rewards, self.size, self.leak)
        )
        table = self.table.mix(weights)
        mixing = len(weights) + 2
        roundings = (table.fold_depth + _FIXED_ROUNDINGS + mixing, self.pair_roundings + 2 * mixing)
        return Block(table, rewards, size, leak, self.factor, _ALL, *roundings)

    def _all_actions(self, result: Array) -> Array:
        """A result of the table's, with zeros for the action that `with_stop` adds."""
        missing = len(self.rewards) - len(result)
        return jnp.pad(result, ((0, missing), (0, 0), (0, 0))) if missing else result


def _payment(outcome: Outcome, base: Array) -> tuple[Array, Array]:
    paid = base + outcome.reward
    return outcome.probability * paid, outcome.probability * abs(paid)


def _table(arrays: dict[str, Array]) -> Table:
    if "outcomes" in arrays:
        return Computed.build(arrays)
    probabilities, successors = arrays["probabilities"], arrays.get("next_states")
    if "done" in arrays:
        probabilities = jnp.where(arrays["done"], 0, probabilities)
    if (
        successors is None
        and probabilities.shape[-1] == 1
        and len(probabilities) > LONGEST_UNROLLED
    ):
        return Matrix.of(probabilities[..., 0])
    lists = jax.tree.map(lambda a: a.transpose(1, 2, 0, 3), Lists(probabilities, successors))
    return Wide.build(lists, arrays) if "extra_pairs" in arrays else lists


def finite_part(values: Array) -> Array:
    """`values` with zeros for infinities and NaN."""
    return jnp.where(jnp.isfinite(values), values, 0)


def add_exactly(values: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    """A pair of floats plus `change`, as the nearest float and what that leaves over."""

    def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
        rounded = a + b
        part = rounded - a
        return rounded, (a - (rounded - part)) + (b - part)

    high, lost = two_sum(values[0], change)
    return two_sum(high, lost + values[1])
