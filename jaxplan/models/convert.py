"""Reads other libraries' model formats into the arrays of an `MDP`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxplan.models.checks import Checks, as_numbers
from jaxplan.models.memory import require_memory, spoken_size
from jaxplan.models.numerics import working_dtype
from jaxplan.models.wide import EXTRA, EXTRA_WIDTH, table_width

# Every state has a row for every action, so a short list can ask for an enormous table.
MAX_TABLE_ENTRIES = 2**28


def from_transitions(
    shape: tuple[int, int], states: np.ndarray, actions: np.ndarray, **columns: np.ndarray
) -> dict[str, Any]:
    """Lays a list of transitions out as `[S, A, K]` arrays, padded with zeros.

    Args:
        shape: S and A.
        states: `[N]`, in range.
        actions: `[N]`, in range.
        **columns: `[N]` each, named after arguments of `MDP.from_sparse`.

    Returns:
        The columns as tables, and `allowed` for the pairs that were listed. If a few rows are
        far wider than the rest, there are also the extra rows that `listed_fields` takes.
    """
    _require_fit(*shape, 1)
    pairs = states.astype(np.int64) * shape[1] + actions
    counts = np.bincount(pairs, minlength=shape[0] * shape[1])
    width = table_width(counts)
    _require_fit(*shape, width)
    extra_rows = -(-np.maximum(counts - width, 0) // EXTRA_WIDTH)
    if extra_rows.any():
        order = np.lexsort((np.where(extra_rows[pairs], -columns["probabilities"], 0), pairs))
    else:
        order = np.argsort(pairs, kind="stable")
    pairs = pairs[order]
    slots = np.arange(len(pairs)) - (np.cumsum(counts) - counts)[pairs]
    wide = slots >= width
    places = pairs * width + slots
    # The extra rows lie after the table, in one buffer.
    split = len(counts) * width
    starts = split + (np.cumsum(extra_rows) - extra_rows) * EXTRA_WIDTH
    places[wide] = starts[pairs[wide]] + slots[wide] - width
    tables: dict[str, np.ndarray] = {"allowed": counts.reshape(shape) > 0}
    for name, column in columns.items():
        table = np.zeros(split + extra_rows.sum() * EXTRA_WIDTH, column.dtype)
        table[places] = column[order]
        tables[name] = table[:split].reshape(*shape, width)
        if wide.any():
            tables[EXTRA + name] = table[split:].reshape(-1, EXTRA_WIDTH)
    if wide.any():
        tables[EXTRA + "pairs"] = np.repeat(np.arange(len(counts)), extra_rows)
    return tables


def from_pairs(states: Any, actions: Any, transitions: Any, rewards: Any) -> dict[str, Any]:
    """A model's arrays by field name, with `next_states` if `transitions` is SciPy sparse."""
    sparse = hasattr(transitions, "tocoo")
    transitions = transitions.tocoo() if sparse else as_numbers("transitions", transitions)
    if transitions.ndim != 2 or 0 in transitions.shape:
        raise ValueError(f"transitions must have shape [pairs, S]; found {list(transitions.shape)}")
    num_pairs, num_states = transitions.shape
    columns = {"states": states, "actions": actions, "rewards": rewards}
    for name, value in columns.items():
        columns[name] = as_numbers(name, value)
        if columns[name].shape != (num_pairs,):
            raise ValueError(
                f"{name} must have one entry for each of the {num_pairs} rows of transitions; "
                f"found shape {list(columns[name].shape)}"
            )
    states = Checks().indices("states", columns["states"], num_states, ("pair",))
    actions = Checks().indices("actions", columns["actions"], MAX_TABLE_ENTRIES, ("pair",))
    shape = (num_states, int(actions.max()) + 1)
    _require_fit(*shape, 1 if sparse else num_states)

    listed = np.zeros(shape, np.int32)
    np.add.at(listed, (states, actions), 1)
    problem = "states and actions must list a pair only once"
    Checks().require(
        listed <= 1, problem, ("state", "action"), hint=lambda _: ", which is repeated"
    )
    pair_rewards = np.zeros(shape)
    pair_rewards[states, actions] = columns["rewards"]
    if sparse:
        rows = transitions.row
        tables = from_transitions(
            shape,
            states[rows],
            actions[rows],
            next_states=transitions.col,
            probabilities=transitions.data,
        )
    else:
        tables = {"probabilities": np.zeros((*shape, num_states), transitions.dtype)}
        tables["probabilities"][states, actions] = transitions
    return {**tables, "rewards": pair_rewards, "allowed": listed > 0}


def from_gymnasium(env: Any) -> dict[str, Any]:
    """A sparse model's arrays by field name."""
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise ValueError(f"env has no transition table: {type(env).__name__} lacks the attribute P")
    if getattr(env, "fickle_passenger", False):
        raise ValueError("env has a fickle passenger, whom its transition table P leaves out")
    rows = []
    for state, choices in _items(env.P):
        for action, outcomes in _items(choices):
            for outcome in outcomes:
                if not isinstance(outcome, Collection) or len(outcome) != 4:
                    raise ValueError(
                        f"env.P[{state}][{action}] must list (probability, next state, reward, "
                        f"done); found {outcome!r}"
                    )
                rows.append((state, action, *outcome))
    if not rows:
        raise ValueError("env.P lists no transitions")
    states, actions, probabilities, next_states, rewards, done = as_numbers("env.P", rows).T
    states = Checks().indices("the states of env.P", states, len(env.P), ("entry",))
    actions = Checks().indices("the actions of env.P", actions, MAX_TABLE_ENTRIES, ("entry",))
    tables = from_transitions(
        (len(env.P), int(actions.max()) + 1),
        states,
        actions,
        next_states=next_states,
        probabilities=probabilities,
        transition_rewards=rewards,
        done=done,
    )
    return {**tables, "initial": getattr(env, "initial_state_distrib", None)}


def _items(table: Any) -> Any:
    return table.items() if isinstance(table, Mapping) else enumerate(table)


def _require_fit(num_states: int, num_actions: int, width: int) -> None:
    entries = num_states * num_actions * width
    table = f"a table of {num_states:,} states × {num_actions:,} actions × {width:,} outcomes"
    needed = entries * (4 + working_dtype().itemsize)
    if entries > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"the model needs {table} ({spoken_size(needed)}), past the limit of "
            f"{MAX_TABLE_ENTRIES:,} entries"
        )
    require_memory(needed, table)
