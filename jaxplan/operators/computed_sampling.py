"""Drawing outcomes from a function model."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.models.outcomes import Outcomes, Row
from jaxplan.operators.sampling import Noise, TableSampler, draw, entry, thresholds


@dataclasses.dataclass(frozen=True)
class ComputedSampler(TableSampler):
    """A `TableSampler` that computes the one row that it needs, and draws as from its table."""

    outcomes: Outcomes

    @property
    def num_actions(self) -> int:
        return self.outcomes.sizes[1]

    def step(self, noise: Noise, state: Array, action: Array) -> tuple[Array, Array, Array]:
        row = self._row(state, action)
        outcome = draw(thresholds(row.probabilities), jnp.int32(0), noise.for_outcome)
        successor, _, reward, done = (entry(column, outcome) for column in row)
        return successor, reward, done

    def expected(self, state: Array, action: Array, worth: Callable[[Array], Array]) -> Array:
        row = self._row(state, action)
        values = row.transition_rewards + jnp.where(row.done, 0, jax.vmap(worth)(row.next_states))
        return jnp.where(row.probabilities > 0, row.probabilities * values, 0).sum()

    def _row(self, state: Array, action: Array) -> Row:
        return self.outcomes.row(self.arrays, state, action)
