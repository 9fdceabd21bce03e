"""Joins separate models into one batch."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxplan.models.mdp import MDP
from jaxplan.models.memory import require_memory
from jaxplan.models.storage import to_device
from jaxplan.models.validate import RANKS, batch_shapes, rank_of
from jaxplan.models.wide import EXTRA, EXTRA_WIDTH

_WHAT = "the stacked models"


def stack(mdps: Iterable[MDP]) -> MDP:
    """One model with a new first batch axis.

    Smaller models are padded with terminal states, forbidden actions and outcomes of probability
    0, which change none of their values. The result is sparse if any of `mdps` is, and keeps the
    names of states or actions if all agree on them. Function models stay so if they have one
    function and one size, and are otherwise tabulated.
    """
    mdps = list(mdps)
    if not mdps:
        raise ValueError("mdps must hold at least one model")
    for position, mdp in enumerate(mdps):
        if not isinstance(mdp, MDP):
            raise ValueError(f"mdps must hold models; found {type(mdp).__name__} at {position}")
    batches = {mdp.batch_shape for mdp in mdps}
    if len(batches) > 1:
        raise ValueError(f"mdps must all have one batch shape; found {sorted(batches)}")
    if len(dtypes := {str(mdp.dtype) for mdp in mdps}) > 1:
        raise ValueError(f"mdps must all have one precision; found {sorted(dtypes)}")
    batch = batches.pop()

    functions = {mdp.outcomes for mdp in mdps}
    computed = len(functions) == 1 and None not in functions
    sparse = any(mdp.next_states is not None or mdp.outcomes for mdp in mdps)
    if not computed:
        # This is only the least that it can take, but it comes before any tabulating.
        listed = [
            m.num_outcomes for m in mdps if not sparse or m.outcomes or m.next_states is not None
        ]
        pairs = max(m.num_states for m in mdps) * max(m.num_actions for m in mdps)
        entries = len(mdps) * math.prod(batch) * pairs * max(listed)
        require_memory(entries * (mdps[0].dtype.itemsize + 4 * sparse), _WHAT)
        mdps = [mdp.tabulated() for mdp in mdps]
    members = [_arrays(mdp, sparse and not computed) for mdp in mdps]
    shapes: Any = np.array(
        [
            mdp.outcomes.sizes if mdp.outcomes else member["probabilities"].shape[-3:]
            for mdp, member in zip(mdps, members, strict=True)
        ]
    )
    largest: Any = tuple(map(int, shapes.max(0)))
    _align_extra_rows(members, shapes[:, 1], largest)
    dtypes_by_name = {name: array.dtype for member in members for name, array in member.items()}
    for axis, mask in enumerate(["terminal", "allowed"]):
        if np.ptp(shapes[:, axis]):
            dtypes_by_name[mask] = np.dtype(bool)

    full = {}
    for name in dtypes_by_name:
        own = largest[: rank_of(name)]
        if name not in RANKS or name.startswith(EXTRA):
            array = next(member[name] for member in members if name in member)
            own = array.shape[len(batch_shapes({name: array})[name]) :]
        full[name] = (len(mdps), *batch, *own)
    require_memory(sum(math.prod(full[k]) * dtypes_by_name[k].itemsize for k in full), _WHAT)

    fields: dict[str, Any] = {}
    for name, dtype in dtypes_by_name.items():
        rank = RANKS[name] if name in RANKS and not name.startswith(EXTRA) else 0
        table = np.full(full[name], name == "terminal", dtype)
        for position, (member, shape) in enumerate(zip(members, shapes, strict=True)):
            place: tuple[Any, ...] = (position, ..., *map(slice, shape[:rank]))
            table[place] = member[name] if name in member else _when_absent(name, shape[0])
            if name == "allowed":
                table[position, ..., shape[0] :, 0] = True
        fields[name] = to_device(table)
    if computed:
        params = {name: fields.pop(name) for name in mdps[0].params or {}}
        return dataclasses.replace(mdps[0], params=params, **fields)
    for name in ("state_names", "action_names"):
        labels = {getattr(mdp, name) for mdp in mdps}
        fields[name] = labels.pop() if len(labels) == 1 else None
    return MDP(**fields)


def _arrays(mdp: MDP, sparse: bool) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(array) for name, array in mdp.arrays.items()}
    if sparse and mdp.next_states is None:
        possible = (arrays["probabilities"] > 0).any(tuple(range(mdp.probabilities.ndim - 3)))
        width = max(possible.sum(-1).max(), 1)
        successors = np.argsort(~possible, axis=-1, kind="stable")[..., :width].astype(np.int32)
        for name in {"probabilities", "transition_rewards"} & set(arrays):
            columns = np.broadcast_to(successors, (*arrays[name].shape[:-1], width))
            arrays[name] = np.take_along_axis(arrays[name], columns, -1)
        arrays["next_states"] = successors
    return arrays


def _align_extra_rows(
    members: list[dict[str, np.ndarray]], num_actions: np.ndarray, largest: tuple[int, ...]
) -> None:
    """Gives all members as many extra rows, padded with empty ones for the very last pair."""
    rows = max(member.get(EXTRA + "pairs", np.zeros(0)).shape[-1] for member in members)
    if not rows:
        return
    columns = {name: a.dtype for own in members for name, a in own.items() if RANKS[name] == 3}
    for member, actions in zip(members, num_actions, strict=True):
        states, taken = np.divmod(member.get(EXTRA + "pairs", np.zeros(0, np.int32)), actions)
        pairs = np.full((*states.shape[:-1], rows), largest[0] * largest[1] - 1, np.int32)
        pairs[..., : states.shape[-1]] = states * largest[1] + taken
        member[EXTRA + "pairs"] = pairs
        for name, dtype in columns.items():
            own = member.get(EXTRA + name, np.zeros((0, EXTRA_WIDTH), dtype))
            padding = [(0, 0)] * (own.ndim - 2) + [(0, rows - own.shape[-2]), (0, 0)]
            member[EXTRA + name] = np.pad(own, padding)


def _when_absent(name: str, num_states: int) -> Any:
    return np.arange(num_states) == 0 if name == "initial" else name in ("allowed", "valid")
