"""Sums over all of a pair's outcomes, with their rewards and endings, in every kind of model.

Arrays are a chunk's, with lanes last.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.models.numerics import long_sum
from jaxplan.models.outcomes import Row
from jaxplan.operators.computed import Computed
from jaxplan.operators.tables import look_up


class Outcome(NamedTuple):
    """Some outcomes. `reward` is paid on top of the pair's, and `value` is the successor's."""

    probability: Array
    reward: Any
    done: Any
    value: Any


def has_outcome_rewards(arrays: dict[str, Any]) -> bool:
    """Whether the reward can depend on the outcome."""
    return arrays["outcomes"].pays if "outcomes" in arrays else "transition_rewards" in arrays


def has_endings(arrays: dict[str, Any]) -> bool:
    """Whether outcomes can be marked `done`."""
    return arrays["outcomes"].ends if "outcomes" in arrays else "done" in arrays


def with_rewards(arrays: dict[str, Any], rewards: Array) -> dict[str, Any]:
    """`arrays`, paying `rewards` for each pair and nothing else."""
    kept = {name: a for name, a in arrays.items() if not name.endswith("transition_rewards")}
    if "outcomes" in kept:
        kept["outcomes"] = dataclasses.replace(kept["outcomes"], pays=False)
    return kept | {"rewards": rewards}


def sum_outcomes(
    arrays: dict[str, Any], term: Callable[..., Any], *own: Array, values: Array | None = None
) -> Any:
    """`[S, A, L]`, the sums of `term(outcome, *own)` over each pair's outcomes.

    Args:
        arrays: a model.
        term: elementwise. It may return a pytree.
        *own: arrays that broadcast to `[S, A, L]`.
        values: `[S, L]`, if the term needs each successor's.
    """
    if "outcomes" in arrays:

        def pair(row: Row, state: Array, action: Array) -> Any:
            columns = (row.probabilities, row.transition_rewards, row.done)
            outcome = Outcome._make(
                [*(c[:, None] for c in columns), look_up(values, row.next_states)]
            )
            terms = term(outcome, *look_up(look_up(own, state), action))
            return jax.tree.map(lambda part: long_sum(part, 0), terms)

        return jax.tree.map(lambda part: part.swapaxes(0, 1), Computed.build(arrays).map_rows(pair))

    outcome = _listed(arrays, "", values)
    terms = term(outcome, *(array[:, :, None] for array in own))
    return jax.tree.map(lambda part: long_sum(part, 2), terms)


def _listed(arrays: dict[str, Any], prefix: str, values: Array | None) -> Outcome:
    if values is not None and prefix + "next_states" in arrays:
        values = values[arrays[prefix + "next_states"], jnp.arange(values.shape[1])]
    rewards, done = arrays.get(prefix + "transition_rewards", 0), arrays.get(prefix + "done", False)
    return Outcome(arrays[prefix + "probabilities"], rewards, done, values)
