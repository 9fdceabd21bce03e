"""Mazes that change, mazes at finer resolutions, and mazes drawn at random."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.examples.grids import DYNA_MAZE, MOVES, grid_model, neighbours, read_map
from jaxplan.examples.random_models import for_each_key
from jaxplan.models.checks import as_numbers, common_batch
from jaxplan.models.keys import typed_keys
from jaxplan.models.mdp import MDP

Cell = tuple[int, int]

_BARRIER = """
........G
.........
.........
{}
.........
...S.....
"""

# The maps before and after the change.
BLOCKING_MAZE = (_BARRIER.format("########."), _BARRIER.format(".########"))
SHORTCUT_MAZE = (_BARRIER.format(".########"), _BARRIER.format(".#######."))

# A distance beyond any real one, with room to add to it in int32.
_FAR = 2**30


def scaled_maze(rows: int, columns: int, text_map: str = DYNA_MAZE) -> str:
    """The map at a finer resolution, in which each cell is a block of `rows` by `columns`.

    A goal fills its block. A start is the top left cell of its block.
    """
    rows, columns = parameters.size("rows", rows), parameters.size("columns", columns)
    cells = read_map(text_map)
    scaled = np.where(cells == "S", ".", cells).repeat(rows, 0).repeat(columns, 1)
    scaled[::rows, ::columns] = cells
    return "".join("".join(row) + "\n" for row in scaled.tolist())


def random_maze(
    key: Array,
    height: int,
    width: int,
    *,
    wall_share: ArrayLike = 0.25,
    start: Cell | None = None,
    goal: Cell | None = None,
    slip: ArrayLike = 0.0,
    step_reward: ArrayLike = 0.0,
    goal_reward: ArrayLike = 1.0,
) -> MDP:
    """A `gridworld` with walls drawn at random, whose goal can be reached from every open cell.

    If the walls cut the start off, a few are removed to let it through. Any other cell that is cut
    off becomes a wall.

    Args:
        key: `[...]`. Each member depends on its own key alone.
        height: the number of rows.
        width: the number of columns.
        wall_share: `[...]`, each cell's chance of being a wall, before those repairs.
        start: `(row, column)`, the same in all members. The bottom left if None.
        goal: likewise. The top right if None.
        slip: as in `gridworld`.
        step_reward: as in `gridworld`.
        goal_reward: as in `gridworld`.
    """
    keys = typed_keys(key)
    shape = parameters.size("height", height), parameters.size("width", width)
    is_start = _mark("start", (height - 1, 0) if start is None else start, shape)
    is_goal = _mark("goal", (0, width - 1) if goal is None else goal, shape)
    if (is_start & is_goal).any():
        raise ValueError(f"start and goal are the same cell of this {height} by {width} maze")
    share = parameters.probability("wall_share", wall_share)
    step = parameters.finite("step_reward", step_reward)
    common_batch({"key": keys.shape, "wall_share": share.shape, "step_reward": step.shape})
    wall = _draw_walls(keys, share, is_start, is_goal)
    # A bad traced share is NaN, which flags its member only if it reaches the model's arrays.
    return grid_model(wall, is_goal, is_start, slip, step + 0 * share, goal_reward)


def _mark(name: str, cell: Cell, shape: Cell) -> np.ndarray:
    """The mask of one cell."""
    at = as_numbers(name, cell)
    whole = isinstance(at, np.ndarray) and at.shape == (2,) and at.dtype.kind in "iu"
    if not (whole and (at >= 0).all() and (at < shape).all()):
        raise ValueError(
            f"{name} must be a (row, column) of the {shape[0]} by {shape[1]} maze, static under "
            f"jit; found {cell!r}"
        )
    mask = np.zeros(shape, bool)
    mask[tuple(at)] = True
    return mask


@jax.jit
def _draw_walls(keys: Array, share: Array, start: Array, goal: Array) -> Array:
    # Whole numbers, so that a key gives the same maze in both precisions.
    bits = for_each_key(lambda key: jax.random.bits(key, goal.shape, jnp.uint32), keys)
    wall = ((bits >> 8).astype(jnp.float32) < share[..., None, None] * 2**24) & ~start & ~goal
    # With equal costs, ties would push every breach to the same side of the map.
    costs = jnp.where(wall, 8 + (bits & 7).astype(jnp.int32), 0)
    repair = functools.partial(_repair, start=start, goal=goal)
    return jnp.vectorize(repair, signature="(h,w)->(h,w)")(costs)


def _repair(costs: Array, start: Array, goal: Array) -> Array:
    """The walls, after opening the cheapest way through and filling what is still cut off."""
    width = costs.shape[1]
    strides = jnp.array([down * width + right for down, right in MOVES.values()], jnp.int32)
    steps = strides[_ways_to(goal, costs)[1]].ravel()

    def breach(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        cell, left = carry
        return cell + steps[cell], left.at[cell].set(0)

    first = jnp.argmax(start).astype(jnp.int32), costs.ravel()
    _, left = jax.lax.while_loop(lambda carry: ~goal.ravel()[carry[0]], breach, first)
    return _ways_to(goal, left.reshape(costs.shape))[0] > 0


def _ways_to(goal: Array, costs: Array) -> tuple[Array, Array]:
    """Each cell's least cost to the goal, its own included, and the first move of that way."""

    def relax(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        before, move, _ = carry
        totals = before
        for index, beyond in enumerate(jnp.unstack(neighbours(before, _FAR), axis=-1)):
            # Only a strict gain changes a move, or free cells could point at each other.
            gains = costs + beyond < totals
            totals, move = jnp.where(gains, costs + beyond, totals), jnp.where(gains, index, move)
        return totals, move, (totals < before).any()

    first = jnp.where(goal, 0, _FAR).astype(jnp.int32), jnp.zeros_like(costs), jnp.array(True)
    return jax.lax.while_loop(lambda carry: carry[2], relax, first)[:2]
