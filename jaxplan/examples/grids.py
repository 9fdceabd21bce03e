"""Gridworlds drawn as text."""

import re
from typing import Any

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
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}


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
        slip: `[...]`, the chance of moving at a right angle instead, half to each side. A
            plain 0 gives a model with one outcome for each action, and anything else three.
        step_reward: `[...]`, paid for every move.
        goal_reward: `[...]`, paid as well on entering a goal.
    """
    cells = read_map(text_map)
    return grid_model(cells == "#", cells == "G", cells == "S", slip, step_reward, goal_reward)


def grid_model(
    wall: Any,
    goal: np.ndarray,
    start: np.ndarray,
    slip: ArrayLike,
    step_reward: ArrayLike,
    goal_reward: ArrayLike,
) -> MDP:
    """`gridworld` from masks `[height, width]`. `wall` may have batch axes, and may be traced."""
    slips = parameters.probability("slip", slip)
    step = parameters.finite("step_reward", step_reward)
    prize = parameters.finite("goal_reward", goal_reward)
    shapes = {"slip": slips.shape, "step_reward": step.shape, "goal_reward": prize.shape}
    common_batch({"key": wall.shape[:-2], **shapes})

    xp = namespace(slips)
    # A model with one outcome is sampled without drawing anything.
    num_outcomes = 1 if xp is np and slips.ndim == 0 and slips == 0 else 3
    directions = (np.arange(len(MOVES))[:, None] + np.array([0, -1, 1])) % len(MOVES)
    next_states = _destinations(wall).take(directions[:, :num_outcomes], axis=-1)
    chances = xp.stack([1 - slips, slips / 2, slips / 2][:num_outcomes], -1)[..., None, None, :]
    arrives = namespace(next_states).asarray(goal.ravel())[next_states]
    return MDP.from_sparse(
        next_states,
        xp.broadcast_to(chances, slips.shape + next_states.shape[-3:]),
        step[..., None, None],
        transition_rewards=prize[..., None, None, None] * arrives,
        terminal=(wall | goal).reshape(next_states.shape[:-2]),
        initial=start.ravel() / start.sum(),
        action_names=tuple(MOVES),
    )


def read_map(text_map: str) -> np.ndarray:
    """The map's characters, `[height, width]`."""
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
    return np.frombuffer(text.encode("utf-32-le"), "<U1").reshape(-1, width)


def neighbours(cells: Any, outside: Any) -> Any:
    """`[..., height, width, 4]`: what each move finds in `cells`, or `outside` off the map."""
    xp = namespace(cells)
    *batch, height, width = cells.shape
    fenced = xp.pad(cells, [(0, 0)] * len(batch) + [(1, 1)] * 2, constant_values=outside)
    shifted = (fenced[..., 1 + down :, 1 + right :] for down, right in MOVES.values())
    return xp.stack([each[..., :height, :width] for each in shifted], -1)


def _destinations(wall: Any) -> Any:
    """`[..., S, 4]`: where each move leads when it does not slip."""
    *batch, height, width = wall.shape
    here = np.arange(height * width, dtype=np.int32).reshape(height, width)
    there = namespace(wall).where(neighbours(wall, True), here[..., None], neighbours(here, 0))
    return there.reshape(*batch, here.size, len(MOVES))
