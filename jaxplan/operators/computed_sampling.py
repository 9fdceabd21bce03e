"""Drawing outcomes from a function model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.models.outcomes import Outcomes, Row, fold_chunks
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.layout import Layout
from jaxplan.operators.sampling import Noise, TableSampler, draw, entry, is_idle, thresholds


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


def survey(arrays: Arrays) -> tuple[Array, Array]:
    """A batched model's spent states, and the least chance that an action in play has of ending."""
    found = run_job(_job, jax.lax.stop_gradient(arrays), None, differentiable=False)
    return found["spent"], found["least_ending"]


def _job(arrays: Arrays, _: None) -> Arrays:
    return map_members(_survey, arrays, None, Layout(1, 0))


def _survey(arrays: Arrays, _: None) -> Arrays:
    outcomes = arrays["outcomes"]
    params = {name: arrays[name][..., 0] for name in outcomes.names}

    def look(found: Any, states: Array, _: Array) -> Any:
        rows = outcomes.table(functools.partial(outcomes.row, params), states)
        allowed = arrays["allowed"][states, :, 0] if "allowed" in arrays else True
        idle = is_idle(rows._asdict(), states[:, None, None]).all(-1)
        spent = (idle | ~jnp.asarray(allowed)).all(-1)
        ending = jnp.where(rows.done, rows.probabilities, 0).sum(-1)
        return (
            jax.lax.dynamic_update_slice_in_dim(found[0], spent, states[0], 0),
            jnp.minimum(found[1], jnp.where(allowed & ~spent[:, None], ending, 1).min()),
        )

    size, *row = outcomes.sizes
    start = jnp.zeros(size, bool), jnp.ones((), outcomes.precision)
    spent, least_ending = fold_chunks(look, start, size, math.prod(row))
    return {"spent": spent[:, None], "least_ending": least_ending[None]}
