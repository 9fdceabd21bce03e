"""Gridworlds drawn as text."""

import re

import numpy as np
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.models.checks import common_batch
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import namespace

DYNA_MAZE = """
.......#G
..#....#.
S.#....#.
..#......
.....#...
.........
"""

# Clockwise, so that an action's neighbours are the two ways it can slip.
_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}


def gridworld(
    text_map: str = DYNA_MAZE,
    *,
    slip: ArrayLike = 0.0,
    step_reward: ArrayLike = 0.0,
    goal_reward: ArrayLike = 1.0,
) -> MDP:
    """A sparse model of a walk on a grid, with actions up, right, down and left.

    A move into a wall or off the map stays put, and entering a goal ends the episode. The cell in
    `(row, column)` is state `row * width + column`. Walls are terminal states that nothing reaches,
    so values reshape to the map, and moving a wall renumbers nothing.

    Args:
        text_map: one line per row, of `.` (open), `#` (wall), `S` (start) and `G` (goal). Blank
            lines and indentation are ignored. Several starts are equally likely.
        slip: `[...]`, the chance of moving at a right angle instead, half to each side.
        step_reward: `[...]`, paid for every move.
        goal_reward: `[...]`, paid as well on entering a goal.
    """
    cells = _read_map(text_map)
    slips = parameters.probability("slip", slip)
    step = parameters.finite("step_reward", step_reward)
    prize = parameters.finite("goal_reward", goal_reward)
    common_batch({"slip": slips.shape, "step_reward": step.shape, "goal_reward": prize.shape})

    wall, goal, start = (cells.ravel() == ord(symbol) for symbol in "#GS")
    directions = (np.arange(len(_MOVES))[:, None] + np.array([0, -1, 1])) % len(_MOVES)
    next_states = _destinations(wall.reshape(cells.shape)).take(directions, axis=1)
    xp = namespace(slips)
    chances = xp.stack([1 - slips, slips / 2, slips / 2], -1)[..., None, None, :]
    return MDP.from_sparse(
        next_states,
        xp.broadcast_to(chances, slips.shape + next_states.shape),
        step[..., None, None],
        transition_rewards=prize[..., None, None, None] * goal[next_states],
        terminal=wall | goal,
        initial=start / start.sum(),
        action_names=tuple(_MOVES),
    )


def _read_map(text_map: str) -> np.ndarray:
    """The map's character codes, `[height, width]`."""
    if not isinstance(text_map, str):
        raise ValueError(f"text_map must be a string; found {type(text_map).__name__}")
    lines = enumerate(map(str.strip, text_map.splitlines()), start=1)
    rows = {number: row for number, row in lines if row}
    if not rows:
        raise ValueError("text_map is empty")
    first, last = min(rows), max(rows)
    width = len(rows[first])
    for number, row in rows.items():
        if stray := re.search("[^.#SG]", row):
            raise ValueError(
                f"text_map may hold only '.', '#', 'S' and 'G'; found {stray[0]!r} at line "
                f"{number}, cell {stray.start() + 1}"
            )
        if len(row) != width:
            raise ValueError(
                f"text_map is ragged: line {number} has {len(row)} cells, line {first} has {width}"
            )
    text = "".join(rows.values())
    if "S" not in text:
        raise ValueError(f"text_map has no start 'S' from line {first} to line {last}")
    return np.frombuffer(text.encode(), np.uint8).reshape(-1, width)


def _destinations(wall: np.ndarray) -> np.ndarray:
    """`[S, 4]`: where each move leads when it does not slip."""
    height, width = wall.shape
    here = np.arange(wall.size, dtype=np.int32).reshape(wall.shape)
    fenced = np.pad(wall, 1, constant_values=True)
    destinations = []
    for down, right in _MOVES.values():
        blocked = fenced[1 + down :, 1 + right :][:height, :width]
        destinations.append(np.where(blocked, here, here + down * width + right).ravel())
    return np.stack(destinations, -1)
