"""Builds a model from a CSV file that lists its transitions."""

import difflib
import os
from collections.abc import Hashable

import numpy as np

from jaxplan.host.csv_cells import decimal_mark, read_flags, read_labels, read_numbers
from jaxplan.host.csv_table import Column, quote, read_columns
from jaxplan.models.checks import ROW_TOLERANCE
from jaxplan.models.convert import from_transitions
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import working_dtype
from jaxplan.models.wide import listed_fields

_MOST_LABELS_TO_SUGGEST_FROM = 10_000


def read_csv(
    path: str | os.PathLike[str], *, encoding: str = "utf-8", decimal: str | None = None
) -> MDP:
    """A sparse model from a file with one row for each transition.

    The columns are `state`, `action`, `next_state`, `probability`, `reward` and optionally `done`,
    in any order. Pairs that are not listed are forbidden. A state with no rows of its own is
    terminal, and only rows with `done` true may lead to it.

    Args:
        path: a file of at most 256 MiB.
        encoding: such as "cp949" for Korean Excel's CSV, or "utf-16" for its Unicode text.
        decimal: "." or ",". Needed only where the file's numbers leave 1,234 ambiguous.

    Returns:
        A model with the file's labels in `state_names` and `action_names`: whole numbers in
        numerical order, then names in the order that their own column first gives them.

    Raises:
        ValueError: naming the file, the line and what is wrong there.
        OSError: if the file cannot be opened.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','; found {decimal!r}")
    path = os.fspath(path)
    try:
        return _build(*read_columns(path, encoding), decimal)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _build(columns: dict[str, Column], separator: str, decimal: str | None) -> MDP:
    state, action, next_state = columns["state"], columns["action"], columns["next_state"]
    probability, reward = columns["probability"], columns["reward"]
    only_transitions = "every row below the header must be a transition, not a total or a note"
    state.refuse(state.blank(), f"is empty; {only_transitions}")
    state.refuse(action.blank(), f"has no action; {only_transitions}")
    done = read_flags(columns["done"]) if "done" in columns else np.zeros(len(state.codes), bool)
    next_state.refuse(next_state.blank() & ~done, "is empty, but done is not true")

    decimal = decimal or decimal_mark(probability, reward, separator)
    probabilities, rewards = read_numbers(probability, decimal), read_numbers(reward, decimal)
    outside = (probabilities < 0) | (probabilities > 1 + ROW_TOLERANCE)
    probability.refuse(outside, "is not from 0 to 1 (or from 0% to 100%)")
    dtype = working_dtype()
    too_large = (abs(rewards) > np.finfo(dtype).max) & (rewards != -np.inf)
    reward.refuse(too_large, f"must be finite in {dtype}, or -inf to forbid the action")

    state_names, (states, next_states) = read_labels(state, next_state)
    action_names, (actions,) = read_labels(action)
    next_states = np.where(next_states < 0, states, next_states)
    tables = from_transitions(
        (len(state_names), len(action_names)),
        states,
        actions,
        next_states=next_states,
        probabilities=probabilities.astype(dtype),
        transition_rewards=rewards.astype(dtype),
        **({"done": done} if done.any() else {}),
    )
    listed = tables["allowed"]
    terminal = ~listed.any(-1)
    _refuse_near_twins(state, states, state_names, listed)
    _refuse_near_twins(action, actions, action_names, listed.T)
    if (stranded := terminal[next_states] & ~done & (probabilities > 0)).any():
        guess = _nearest(state_names[next_states[np.argmax(stranded)]], state_names, ~terminal)
        advice = "if the episode ends there, put true in a column called done on this row"
        next_state.refuse(stranded, f"has no rows of its own{guess}; {advice}")

    pairs = states.astype(np.int64) * len(action_names) + actions
    totals = np.bincount(pairs, probabilities.astype(dtype))[pairs]
    wrong = abs(totals - 1) > ROW_TOLERANCE + 2 * np.finfo(dtype).eps
    if wrong.any():
        row = np.argmax(wrong)
        lines = state.lines[(states == states[row]) & (actions == actions[row])]
        where = ", ".join(map(str, lines[:8])) + (", ..." if len(lines) > 8 else "")
        raise ValueError(
            f"line{'s' * (len(lines) > 1)} {where}: the probabilities of state "
            f"{quote(state_names[states[row]])}, action {quote(action_names[actions[row]])} "
            f"sum to {totals[row]:.6g}, not 1"
        )
    fields = listed_fields(
        "probabilities",
        **tables,
        terminal=terminal if terminal.any() else None,
        state_names=state_names,
        action_names=action_names,
    )
    return MDP(**fields)


def _loosely(label: Hashable) -> str:
    return str(label).casefold().replace(" ", "").lstrip("0")


def _refuse_near_twins(
    column: Column, indices: np.ndarray, labels: list[Hashable], listed: np.ndarray
) -> None:
    """Refuses labels such as Home and home, unless the file shows them to be different.

    Two states that both list one action are different, as are two actions of one state. Otherwise
    they may be one label typed in two ways, which would silently split its rows.
    """
    first: dict[str, int] = {}
    for index in np.flatnonzero(listed.any(-1)).tolist():
        if isinstance(labels[index], str):
            twin = first.setdefault(_loosely(labels[index]), index)
            if twin != index and not (listed[twin] & listed[index]).any():
                problem = (
                    f"differs from {quote(labels[twin])} only in case, spaces or leading zeros; "
                    "spell them alike, or rename one"
                )
                column.refuse(indices == index, problem)


def _nearest(label: Hashable, labels: list[Hashable], usable: np.ndarray) -> str:
    """A suggestion for a mistyped name, or nothing."""
    if not isinstance(label, str) or len(labels) > _MOST_LABELS_TO_SUGGEST_FROM:
        return ""
    known = {_loosely(labels[index])[:60]: labels[index] for index in np.flatnonzero(usable)}
    close = difflib.get_close_matches(_loosely(label)[:60], known, 1)
    return f" (did you mean {quote(known[close[0]])}?)" if close else ""
