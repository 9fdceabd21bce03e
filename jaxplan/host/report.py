"""Words a solution for the terminal."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from jaxplan import Solution, Status
from jaxplan.models.mdp import MDP

MAX_CHANGE_ROWS = 40
MAX_STATES_IN_A_ROW = 8
_WIDEST_COLUMN = 40


def labels(mdp: MDP) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """The names of the states and of the actions, or their indices if they have none."""
    return mdp.state_names or range(mdp.num_states), mdp.action_names or range(mdp.num_actions)


def actions_taken(mdp: MDP, policy: np.ndarray) -> np.ndarray:
    """`policy`, with -1 where there is nothing to choose."""
    return policy if mdp.terminal is None else np.where(np.asarray(mdp.terminal), -1, policy)


def heading(name: str, mdp: MDP, discounts: np.ndarray, solution: Solution) -> list[str]:
    """What was solved, and how accurately."""
    size = f"{_count(mdp.num_states, 'state')}, {_count(mdp.num_actions, 'action')}"
    span = f"discount {discounts[0]}"
    if len(discounts) > 1:
        span = f"{len(discounts):,} discounts from {discounts[0]} to {discounts[-1]}"
    bound = float(np.max(np.asarray(solution.error_bound)))
    # Two digits, rounded up so that the printed figure is a bound too.
    accuracy = f"Error bound: {bound * 1.05:.2g}"
    trouble = failure(discounts, solution)
    return [f"{name}: {size}, {span}", accuracy, *([f"Warning: {trouble}"] if trouble else []), ""]


def failure(discounts: np.ndarray, solution: Solution) -> str:
    """One line on the discounts that did not converge, or nothing if all did."""
    statuses, parts = np.asarray(solution.status), []
    for code in np.unique(statuses[statuses != Status.CONVERGED]):
        status, failed = Status(code), discounts[statuses == code]
        where = f"discount {failed[0]}"
        if len(failed) > 1:
            where = f"{len(failed):,} discounts from {failed[0]} to {failed[-1]}"
        # The usual advice there, float64 or another tolerance, is not open to this command.
        cause = "the error bound still holds" if code == Status.PRECISION_LIMIT else status.message
        parts.append(f"{status.name.lower().replace('_', ' ')} at {where}: {cause}")
    return ". ".join(parts)


def values_table(mdp: MDP, values: np.ndarray, policy: np.ndarray) -> list[str]:
    """Each state's value and action, from `[S]` arrays."""
    states, actions = (list(map(_show, names)) for names in labels(mdp))
    actions.append("-")
    rows = [
        (state, f"{value + 0.0:.10g}", actions[action])
        for state, value, action in zip(
            states, values.tolist(), actions_taken(mdp, policy).tolist(), strict=True
        )
    ]
    return list(aligned([("state", "value", "action"), *rows], to_the_right=1))


def changes_table(mdp: MDP, discounts: np.ndarray, policy: np.ndarray, whole: bool) -> list[str]:
    """Where the `[D, S]` policy changes, cut short unless the `whole` is wanted."""
    policy = actions_taken(mdp, policy)
    steps, changed = np.nonzero(policy[1:] != policy[:-1])
    if not len(steps):
        return ["The policy does not change: one policy is optimal at all of these discounts."]
    groups = defaultdict(list)
    for step, state in zip(steps.tolist(), changed.tolist(), strict=True):
        groups[step, policy[step, state], policy[step + 1, state]].append(state)

    states, actions = labels(mdp)
    shown = _shortest_distinct(discounts)
    most_rows, most_states = (None, None) if whole else (MAX_CHANGE_ROWS, MAX_STATES_IN_A_ROW)
    rows = [("between", "and", "from", "to", "in states")]
    for (step, old, new), members in list(groups.items())[:most_rows]:
        names = [_show(states[state]) for state in members[:most_states]]
        more = f" and {len(members) - len(names):,} more" if len(members) > len(names) else ""
        moves = (_show(actions[old]), _show(actions[new]))
        rows.append((shown[step], shown[step + 1], *moves, ", ".join(names) + more))
    lines = [
        f"The policy changes {_count(len(set(steps)), 'time')}, "
        f"in {_count(len(set(changed)), 'state')}:",
        *aligned(rows),
    ]
    if hidden := len(groups) - len(rows) + 1:
        last = shown[steps[-1] + 1]
        lines.append(f"... and {_count(hidden, 'more row')}, up to {last}; --all prints them")
    return lines


def _shortest_distinct(discounts: np.ndarray) -> list[str]:
    """The discounts to six digits, or in full if that would confuse neighbours or reach 1."""
    short = [f"{discount:.6g}" for discount in discounts.tolist()]
    clear = len(set(short)) == len(short) and (short[-1] != "1" or discounts[-1] == 1)
    return short if clear else list(map(str, discounts.tolist()))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _show(label: Hashable) -> str:
    text = str(label)
    return text if text.isprintable() else repr(text)


def _width(text: str) -> int:
    """The terminal cells that `text` fills. A Korean syllable takes two."""
    if text.isascii():
        return len(text)
    visible = (letter for letter in text if not unicodedata.combining(letter))
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in visible)


def aligned(rows: Sequence[Sequence[str]], to_the_right: int | None = None) -> Iterator[str]:
    widths = [min(max(map(_width, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for position, cell in enumerate(row[:-1]):
            padding = " " * (widths[position] - _width(cell))
            cells.append(padding + cell if position == to_the_right else cell + padding)
        yield "  ".join([*cells, row[-1]])
