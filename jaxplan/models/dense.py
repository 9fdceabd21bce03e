"""Turns a sparse model's arrays into a dense one's."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.checks import common_batch
from jaxplan.models.memory import require_memory
from jaxplan.models.validate import RANKS, batch_shapes
from jaxplan.models.wide import EXTRA, extra_totals


def require_dense_room(
    arrays: dict[str, Array], states: int, actions: int, dtype: np.dtype
) -> None:
    """Raises unless the dense table of a model with `arrays` can fit."""
    moves = ("probabilities", "next_states", "done")
    sources = {k: array for k, array in arrays.items() if k.endswith(moves) or k not in RANKS}
    tables = math.prod(common_batch(batch_shapes(sources)))
    what = f"a dense table of {states:,} states × {actions:,} actions × {states:,} states"
    what += f" for {tables:,} members" * (tables > 1)
    require_memory(tables * states * actions * states * dtype.itemsize, what)


def dense_fields(arrays: dict[str, Array]) -> dict[str, Any]:
    """The fields that change, with None for those that a dense model lacks."""
    states, actions, _ = arrays["probabilities"].shape[-3:]
    rewards, termination = arrays["rewards"], arrays.get("termination")
    # The table, and the extra rows if there are any, as rows with the pair that each belongs to.
    parts = {"": jnp.arange(states * actions)}
    if EXTRA + "pairs" in arrays:
        parts[EXTRA] = arrays[EXTRA + "pairs"]

    def rows(prefix: str, name: str) -> Array:
        array = arrays[prefix + name]
        return array if prefix else array.reshape(*array.shape[:-3], states * actions, -1)

    def spread(pairs: Array, successors: Array, weights: Array) -> Array:
        table = jnp.zeros((states * actions, states), weights.dtype)
        return table.at[pairs[:, None], successors].add(weights).reshape(states, actions, states)

    def summed(name: str, amount: Any) -> Array:
        total = amount(rewards[..., None], arrays["probabilities"], arrays[name]).sum(-1)
        if EXTRA in parts:
            own = _of_pairs(rewards, parts[EXTRA])[..., None]
            total += extra_totals(
                arrays, amount(own, rows(EXTRA, "probabilities"), rows(EXTRA, name))
            )
        return total

    fields: dict[str, Any] = {"rewards": rewards, "termination": termination}
    if "transition_rewards" in arrays:
        # Each outcome's total comes first, since its two parts may cancel.
        paid = summed("transition_rewards", lambda base, chance, more: chance * (base + more))
        fields["rewards"] = paid if termination is None else paid + termination * rewards
    if "done" in arrays:
        ending = summed("done", lambda _, chance, done: jnp.where(done, chance, 0))
        fields["termination"] = ending if termination is None else termination + ending
    for prefix, pairs in parts.items():
        going_on = rows(prefix, "probabilities")
        if "done" in arrays:
            going_on = jnp.where(rows(prefix, "done"), 0, going_on)
        table = jnp.vectorize(spread, signature="(r),(r,k),(r,k)->(s,a,s)")(
            pairs, rows(prefix, "next_states"), going_on
        )
        fields["probabilities"] = fields["probabilities"] + table if prefix else table
    listed = ("next_states", "transition_rewards", "done")
    return fields | dict.fromkeys(k for k in arrays if k in listed or k.startswith(EXTRA))


def _of_pairs(array: Array, pairs: Array) -> Array:
    return jnp.vectorize(lambda own, index: own.ravel()[index], signature="(s,a),(r)->(r)")(
        array, pairs
    )
