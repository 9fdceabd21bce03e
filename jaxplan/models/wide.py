"""Sparse models with a few very wide rows, which are not padded to the widest.

The likeliest K outcomes of each pair stay in the model's tables. The rest are cut into R extra rows
of `EXTRA_WIDTH` outcomes, and `extra_pairs` gives each one's `state * A + action`, in order.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.checks import as_floats
from jaxplan.models.numerics import working_dtype
from jaxplan.models.storage import to_device
from jaxplan.models.validate import model_fields

EXTRA = "extra_"
EXTRA_WIDTH = 8

# Plain tables are faster, so they stay unless they are this large and this many times too large.
_MOST_PLAIN_ENTRIES = 2**16
_MOST_PLAIN_WASTE = 4
_COST_OF_EXTRA = 2


def table_width(counts: np.ndarray) -> int:
    """K, given how many outcomes each pair has."""
    widest = max(int(counts.max()), 1)
    wider = len(counts) - np.cumsum(np.bincount(counts, minlength=2))
    left_over = np.cumsum(wider[::-1])[::-1] + wider * (EXTRA_WIDTH // 2)
    costs = (np.arange(widest + 1) * len(counts) + _COST_OF_EXTRA * left_over)[1:]
    plain = costs[-1] <= max(_MOST_PLAIN_ENTRIES, _MOST_PLAIN_WASTE * costs.min())
    return widest if plain else int(costs.argmin()) + 1


def listed_fields(table_name: str, **arrays: Any) -> dict[str, Any]:
    """The fields of a valid `MDP`, from one model's concrete arrays by field name."""
    pairs = arrays.pop(EXTRA + "pairs", None)
    extras = {k.removeprefix(EXTRA): arrays.pop(k) for k in list(arrays) if k.startswith(EXTRA)}

    def checked() -> dict[str, Any]:
        common: Any = dict(arrays)
        names = ("probabilities", "next_states", "rewards", "done")
        probabilities, next_states, rewards, done = (common.pop(name, None) for name in names)
        return model_fields(probabilities, next_states, rewards, done, common, table_name)

    if pairs is None:
        return checked()

    # One more outcome stands in for each pair's extra ones, so that the usual checks cover them.
    for name in {"probabilities", "transition_rewards"} & set(extras):
        extras[name] = as_floats(name, extras[name], working_dtype())
    shape = arrays["probabilities"].shape[:2]
    stand_ins, extras = _stand_ins(shape, pairs, extras)
    for name, column in stand_ins.items():
        arrays[name] = np.concatenate([arrays[name], column.reshape(*shape, 1)], -1)
    fields = checked()

    before = stand_ins["probabilities"][pairs]
    after = np.asarray(fields["probabilities"])[..., -1].ravel()[pairs]
    scaling = np.divide(after, before, out=np.zeros_like(after), where=after > 0)[:, None]
    extras["probabilities"] = np.where(scaling > 0, extras["probabilities"], 0) * scaling
    for name, array in extras.items():
        fields[EXTRA + name] = to_device(array.astype(fields[name].dtype))
        fields[name] = to_device(np.asarray(fields[name])[..., :-1])
    return fields | {EXTRA + "pairs": to_device(pairs.astype(np.int32))}


def _stand_ins(
    shape: tuple[int, int], pairs: np.ndarray, extras: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """For each pair, an outcome with the mass and faults of its `extras`, and those made clean."""
    columns = {name: np.zeros(shape[0] * shape[1], array.dtype) for name, array in extras.items()}
    chances, successors = extras["probabilities"], extras["next_states"]
    owners, starts = np.unique(pairs, return_index=True)
    with np.errstate(all="ignore"):
        columns["probabilities"][owners] = np.add.reduceat(chances.sum(-1, np.longdouble), starts)
        whole = successors == np.floor(successors)
    faults = [
        ("probabilities", ~(chances >= 0)),
        ("next_states", ~(whole & (successors >= 0) & (successors < shape[0]))),
    ]
    if (done := extras.get("done")) is not None:
        faults.append(("done", (done != 0) & (done != 1)))
    if (paid := extras.get("transition_rewards")) is not None:
        faults.append(("transition_rewards", (paid == -np.inf) & (chances > 0)))
        faults.append(("transition_rewards", ~(paid < np.inf)))
    clean = {name: np.where(np.isfinite(array), array, 0) for name, array in extras.items()}
    for name, fault in faults:
        columns[name][pairs[np.nonzero(fault)[0]]] = extras[name][fault]
        clean[name][fault] = 0
    return columns, clean


def extra_totals(arrays: dict[str, Array], amounts: Array) -> Array:
    """`[..., S, A]`, the sum for each pair of `amounts` `[..., R, W]`, in a batched model."""
    shape = arrays["next_states"].shape[-3:-1]

    def add(pairs: Array, rows: Array) -> Array:
        return jnp.zeros(shape[0] * shape[1], rows.dtype).at[pairs].add(rows).reshape(shape)

    return jnp.vectorize(add, signature="(r),(r)->(s,a)")(arrays[EXTRA + "pairs"], amounts.sum(-1))
