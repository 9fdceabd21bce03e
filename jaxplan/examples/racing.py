"""The racetrack, a shortest-path problem in which few of the states matter."""

import itertools
import math

import numpy as np
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.examples.grids import read_map
from jaxplan.models.mdp import MDP

RIGHT_TURN = """
#####............G
###..............G
##...............G
#................G
#................G
#................G
#..........#######
#.........########
..........########
.........#########
.........#########
.........#########
.........#########
.........#########
#........#########
#........#########
#........#########
#.......##########
#.......##########
#.......##########
##......##########
##......##########
##......##########
##......##########
##......##########
###.....##########
###.....##########
###.....##########
####SSSS##########
"""

_ACCELERATIONS = {
    "up-left": (-1, -1),
    "up": (-1, 0),
    "up-right": (-1, 1),
    "left": (0, -1),
    "coast": (0, 0),
    "right": (0, 1),
    "down-left": (1, -1),
    "down": (1, 0),
    "down-right": (1, 1),
}
_COAST = list(_ACCELERATIONS).index("coast")
_CRASH = -1


def racetrack(text_map: str = RIGHT_TURN, *, max_speed: int = 4, noise: ArrayLike = 0.1) -> MDP:
    """A car that must reach the finish in few steps. Each step pays -1.

    An action changes each part of the velocity by -1, 0 or 1, and then the car moves by its new
    velocity in a straight line. If that line touches a wall or the edge of the map before the
    finish, the car restarts at rest on a random start cell.

    Only the states that can be reached are kept. `state_names` gives each as `(row, column, speed
    down, speed right)`. A finish cell is a terminal state, at rest. K is one more than the number
    of start cells.

    Args:
        text_map: as in `gridworld`, with `G` for the finish.
        max_speed: the limit on each part of the velocity, in either direction.
        noise: `[...]`, the chance that the acceleration is ignored.
    """
    cells = read_map(text_map)
    ignored = parameters.probability("noise", noise)[..., None, None, None]
    # A car that gained speed at every step would leave the map before passing this.
    limit = min(parameters.size("max_speed", max_speed), math.isqrt(2 * max(cells.shape)) + 1)
    states, successors = _explore(cells, limit)
    kinds = cells[states[:, 0], states[:, 1]]
    if not (kinds == "G").any():
        raise ValueError("text_map has no finish 'G' that a car can reach from a start")
    on_start = (kinds == "S") & ~states[:, 2:].any(-1)
    next_states, if_obeyed, if_ignored = _outcomes(successors, np.flatnonzero(on_start))
    return MDP.from_sparse(
        next_states,
        (1 - ignored) * if_obeyed + ignored * if_ignored,
        np.full(successors.shape, -1),
        terminal=kinds == "G",
        initial=on_start / on_start.sum(),
        state_names=list(map(tuple, states.tolist())),
        action_names=tuple(_ACCELERATIONS),
    )


def _explore(cells: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The reachable states `[S, 4]`, and their successors `[S, 9]`, which may be `_CRASH`."""
    shape = (*cells.shape, 2 * limit + 1, 2 * limit + 1)
    landings = _landings(cells, limit)

    def successors(codes: np.ndarray) -> np.ndarray:
        # The axis is added afterwards, since some NumPy versions unravel a long column wrongly.
        row, column, *velocity = np.array(np.unravel_index(codes, shape))[..., None]
        changes = np.array(list(_ACCELERATIONS.values())).T[:, None]
        down, right = np.clip(velocity + changes, 0, 2 * limit)
        return np.where(
            cells[row, column] == "G", codes[:, None], landings[row, column, down, right]
        )

    reached = np.zeros(math.prod(shape), bool)
    frontier = landings[cells == "S", limit, limit]
    while frontier.size:
        reached[frontier] = True
        found = successors(frontier)
        frontier = np.unique(found[(found != _CRASH) & ~reached[found]])
    codes = np.flatnonzero(reached)
    found = successors(codes)
    states = np.stack(np.unravel_index(codes, shape), -1) - np.array([0, 0, limit, limit])
    return states, np.where(found == _CRASH, _CRASH, np.searchsorted(codes, found))


def _landings(cells: np.ndarray, limit: int) -> np.ndarray:
    """For each cell and velocity, the flat index of the cell and velocity after the move."""
    height, width = cells.shape
    speeds = range(-limit, limit + 1)
    landings = np.empty((height, width, len(speeds), len(speeds)), int)
    codes = np.arange(landings.size).reshape(landings.shape)
    fenced = np.pad(cells, limit, constant_values="#")
    codes = np.pad(codes, [(limit, limit)] * 2 + [(0, 0)] * 2)

    def ahead(array: np.ndarray, down: int, right: int) -> np.ndarray:
        return array[limit + down :, limit + right :][:height, :width]

    for down, right in itertools.product(speeds, speeds):
        landing = ahead(codes, down, right)[..., limit + down, limit + right]
        # Last to first, so that the first wall or finish on the way decides.
        for touched in reversed(_touched(down, right)):
            for step in touched:
                at_rest = ahead(codes, *step)[..., limit, limit]
                landing = np.where(ahead(fenced, *step) == "G", at_rest, landing)
            for step in touched:
                landing = np.where(ahead(fenced, *step) == "#", _CRASH, landing)
        landings[..., limit + down, limit + right] = landing
    return landings


def _touched(down: int, right: int) -> list[list[tuple[int, int]]]:
    """The cells that a move between centres enters, in order. At a corner it touches three."""
    # When the car passes into each later row and column, in a unit that makes the times whole.
    rows = {(2 * n + 1) * max(abs(right), 1) for n in range(abs(down))}
    columns = {(2 * n + 1) * max(abs(down), 1) for n in range(abs(right))}
    row, column, touched = 0, 0, []
    for time in sorted(rows | columns):
        new_row = row + np.sign(down) * (time in rows)
        new_column = column + np.sign(right) * (time in columns)
        around = {(new_row, column), (row, new_column), (new_row, new_column)}
        touched.append(sorted(around - {(row, column)}))
        row, column = new_row, new_column
    return touched


def _outcomes(successors: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
    """`[S, 9, K]` each: next states, and their chances if the acceleration is obeyed or ignored.

    The outcomes after the first hold the starts if either move crashes, and otherwise the second
    move. So both moves share one set of restarts.
    """
    obeyed, ignored = np.broadcast_arrays(successors[..., None], successors[:, _COAST, None, None])
    crashes = (obeyed == _CRASH) | (ignored == _CRASH)
    first = np.where(obeyed == _CRASH, np.where(ignored == _CRASH, starts[0], ignored), obeyed)
    next_states = np.concatenate([first, np.where(crashes, starts, ignored)], -1)
    slot = np.arange(len(starts) + 1)
    restart = (slot > 0) / len(starts)
    return (
        next_states,
        np.where(obeyed == _CRASH, restart, slot == 0),
        np.where(ignored == _CRASH, restart, slot == np.where(crashes, 0, 1)),
    )
