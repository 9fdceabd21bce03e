"""Names the axes of the arrays in a model or a result."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

# Where an array lies in a result, such as ("optimal", "values").
Place = tuple[str, ...]

_STATE, _ACTION, _PAIR = ("state",), ("action",), ("state", "action")

# By field, the names for each rank that the field can have in one member. A finite horizon has one
# more time than it has steps.
_KNOWN: dict[str, list[tuple[str, ...]]] = {
    "values": [_STATE, ("time", "state")],
    "policy": [_STATE, ("step", "state")],
    "policy weights": [_PAIR, ("step", *_PAIR)],
    "action_gap": [_STATE, ("step", "state")],
    "history": [("iteration", "state")],
    "policy_history": [("iteration", "state")],
    "difference_error": [("action", "other_action")],
    "states": [("time",)],
    "rewards": [("step",), _PAIR],
    "done": [("step",), (*_PAIR, "outcome")],
    **{name: [("step",)] for name in ("actions", "cumulative_reward")},
    **{
        name: [("episode",)] for name in ("episode_lengths", "episode_returns", "episode_truncated")
    },
    **{name: [_ACTION, _PAIR] for name in ("q_values", "visits")},
    **{name: [_ACTION] for name in ("mean", "standard_error", "truncated")},
    **{name: [_STATE] for name in ("terminal", "initial", "gain")},
    **{name: [_PAIR] for name in ("termination", "allowed", "log_policy", "update_counts")},
    **{n: [(*_PAIR, "outcome")] for n in ("probabilities", "next_states", "transition_rewards")},
}


def name_dimensions(
    arrays: Mapping[str, tuple[Place, Any]],
    taken: Collection[str] = (),
    chosen: Mapping[str, tuple[str, ...]] | None = None,
) -> dict[str, tuple[str, ...]]:
    """Dimensions for each array, such that those of one name have one length.

    Args:
        arrays: by variable name, a place and something with a shape and a dtype.
        taken: names that no dimension may have, besides those of the variables.
        chosen: the dimensions of some variables, already checked.
    """
    named = dict(chosen or {})
    lengths = {
        dimension: length
        for name, dimensions in named.items()
        for dimension, length in zip(dimensions, arrays[name][1].shape, strict=True)
    }
    statuses = {place[:-1]: array for place, array in arrays.values() if place[-1] == "status"}
    for name, (place, array) in arrays.items():
        if name in named:
            continue
        dimensions: list[str] = []
        usual = _usual(place[-1], array, statuses.get(place[:-1]))
        for axis, length in enumerate(array.shape):
            dimension = usual[axis]
            if dimension is None or lengths.get(dimension, length) != length:
                dimension = f"{name}_dim_{axis}"
            while (
                dimension in (*taken, *arrays, *dimensions)
                or lengths.setdefault(dimension, length) != length
            ):
                dimension += "_index"
            dimensions.append(dimension)
        named[name] = tuple(dimensions)
    return named


def _usual(field: str, array: Any, status: Any) -> tuple[str | None, ...]:
    """A name or None for each axis. A record's status shows which axes are batch axes."""
    if field == "policy" and np.issubdtype(array.dtype, np.floating):
        field = "policy weights"
    options, rank = _KNOWN.get(field, []), len(array.shape)
    if status is not None and array.shape[: len(status.shape)] == status.shape:
        batch = len(status.shape)
        own = next((names for names in options if len(names) == rank - batch), None)
        return (*(f"batch_{axis}" for axis in range(batch)), *(own or [None] * (rank - batch)))
    if field == "rewards" and rank > 1:
        options = [_PAIR]
    elif field == "done" and rank > 2:
        options = options[1:]
    # With no status, further axes may as well be batch axes as steps.
    fitting = [names for names in options if len(names) <= rank]
    own = fitting[-1 if field == "q_values" else 0] if fitting else ()
    return (*[None] * (rank - len(own)), *own)
