"""Joins separate models into one batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxplan.models.mdp import MDP
from jaxplan.models.storage import to_device
from jaxplan.models.validate import RANKS


def stack(mdps: Iterable[MDP]) -> MDP:
    """One model with a new first batch axis.

    Smaller models are padded with terminal states, forbidden actions and outcomes of probability
    0, which change none of their values. The result is sparse if any of `mdps` is, and keeps the
    names of states or actions if all agree on them.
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
    if len(dtypes := {str(mdp.rewards.dtype) for mdp in mdps}) > 1:
        raise ValueError(f"mdps must all have one precision; found {sorted(dtypes)}")
    batch = batches.pop()

    sparse = any(mdp.next_states is not None for mdp in mdps)
    members = [_arrays(mdp, sparse) for mdp in mdps]
    shapes: Any = np.array([member["probabilities"].shape[-3:] for member in members])
    largest: Any = tuple(shapes.max(0))
    dtypes_by_name = {name: array.dtype for member in members for name, array in member.items()}
    for axis, mask in enumerate(["terminal", "allowed"]):
        if np.ptp(shapes[:, axis]):
            dtypes_by_name[mask] = np.dtype(bool)

    fields: dict[str, Any] = {}
    for name, dtype in dtypes_by_name.items():
        rank = RANKS[name]
        table = np.full((len(mdps), *batch, *largest[:rank]), name == "terminal", dtype)
        for position, (member, shape) in enumerate(zip(members, shapes, strict=True)):
            own: tuple[Any, ...] = (position, ..., *map(slice, shape[:rank]))
            table[own] = member[name] if name in member else _when_absent(name, shape[0])
            if name == "allowed":
                table[position, ..., shape[0] :, 0] = True
        fields[name] = to_device(table)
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


def _when_absent(name: str, num_states: int) -> Any:
    return np.arange(num_states) == 0 if name == "initial" else name in ("allowed", "valid")
