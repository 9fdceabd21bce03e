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
from jaxplan.operators.tables import column, fold_columns, look_up
from jaxplan.operators.wide import Owners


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

        def chunk(rows: Row, states: Array) -> Any:
            here = [array.swapaxes(0, 1) for array in look_up(own, states)]

            def outcome(probability: Array, k: Any) -> Any:
                there = look_up(values, column(rows.next_states, k)[..., 0])
                paid, done = column(rows.transition_rewards, k), column(rows.done, k)
                return term(Outcome(probability, paid, done, there), *here)

            return fold_columns(outcome, rows.probabilities)

        return jax.tree.map(
            lambda part: part.swapaxes(0, 1), Computed.build(arrays).map_rows(chunk)
        )

    outcome = _listed(arrays, "", values)
    terms = term(outcome, *(array[:, :, None] for array in own))
    sums = jax.tree.map(lambda part: long_sum(part, 2), terms)
    if "extra_pairs" not in arrays:
        return sums

    owners, shape = Owners.of(arrays), arrays["next_states"].shape[:2]
    places = owners.states, owners.actions
    here = [jnp.broadcast_to(array, shape + array.shape[2:])[places][:, None] for array in own]
    extra = term(_listed(arrays, "extra_", values), *here)
    return jax.tree.map(lambda a, b: a.at[places].add(owners.gathered(b.sum(1))), sums, extra)


def _listed(arrays: dict[str, Any], prefix: str, values: Array | None) -> Outcome:
    if values is not None and prefix + "next_states" in arrays:
        values = values[arrays[prefix + "next_states"], jnp.arange(values.shape[1])]
    rewards, done = arrays.get(prefix + "transition_rewards", 0), arrays.get(prefix + "done", False)
    return Outcome(arrays[prefix + "probabilities"], rewards, done, values)
