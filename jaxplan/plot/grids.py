"""Values and policies on a grid."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.examples.grids import MOVES, read_map
from jaxplan.plot.canvas import axes_for, ink_for, numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ARROWS_ACROSS = 40
_MOST_NUMBERS_ACROSS = 12
_WALL = (0.6, 0.6, 0.6, 1.0)
_TINTS = {"S": (0.75, 0.87, 1.0, 1.0), "G": (1.0, 0.78, 0.75, 1.0)}


def grid(
    layout: str | tuple[int, int],
    values: ArrayLike | None = None,
    policy: ArrayLike | None = None,
    *,
    terminal: ArrayLike | None = None,
    action_names: Sequence[Hashable] = tuple(MOVES),
    annotate: bool | None = None,
    label: str = "value",
    ax: "Axes | None" = None,
) -> "Axes":
    """Values as colours and a policy as arrows, for states numbered row by row.

    Args:
        layout: a text map, whose walls, starts and goals are drawn, or `(height, width)`.
        values: `[S]` or `[height, width]`. Those that are not finite are left blank.
        policy: integer `[S]`, or floating `[S, A]` with arrows in proportion to the chances. Grids
            over 40 cells across get arrows in evenly spaced cells only.
        terminal: `[S]`, cells to grey out like walls.
        action_names: the way that each action points: "up", "right", "down" or "left". Any other
            name is drawn as a dot.
        annotate: whether to write each value in its cell. By default, up to 12 cells across.
        label: for the colour bar.
        ax: where to draw.
    """
    cells = _cells(layout)
    height, width = cells.shape
    closed = np.isin(cells, ["#", "G"])
    if terminal is not None:
        closed |= _per_cell("terminal", terminal, cells.shape).astype(bool)
    shown = np.full(cells.shape, np.nan)
    if values is not None:
        shown = np.where(closed, np.nan, _per_cell("values", values, cells.shape))
    chances = None if policy is None else _chances(policy, cells.shape, len(action_names))

    tall = float(np.clip(5.6 * height / width + 0.4, 2, 7))
    ax = axes_for(ax, (7, tall))
    background = np.where(closed[..., None], _WALL, 1.0)
    for letter, colour in _TINTS.items():
        background[cells == letter] = colour
    ax.imshow(background, interpolation="nearest")
    if (finite := np.isfinite(shown)).any():
        image = ax.imshow(np.ma.masked_invalid(shown), interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, label=label)
        background[finite] = image.to_rgba(shown[finite])
    ink = ink_for(background)

    across = max(height, width)
    if across <= _MOST_ARROWS_ACROSS:
        lines: dict[str, Any] = {"colors": "0.8", "linewidths": 0.5}
        ax.hlines(np.arange(1, height) - 0.5, -0.5, width - 0.5, **lines)
        ax.vlines(np.arange(1, width) - 0.5, -0.5, height - 0.5, **lines)
    if chances is not None:
        _draw_arrows(ax, np.where(closed[..., None], 0, chances), action_names, ink)
    if annotate or (annotate is None and across <= _MOST_NUMBERS_ACROSS):
        for row, column in np.argwhere(~np.isnan(shown)):
            text, below = f"{shown[row, column]:.3g}", 0 if policy is None else 0.38
            style: dict[str, Any] = {"color": ink[row, column], "size": "x-small"}
            ax.text(column, row + below, text, ha="center", va="center", **style)
    _draw_letters(ax, cells, ink)
    ax.set(xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    return ax


def _cells(layout: Any) -> np.ndarray:
    if isinstance(layout, str):
        return read_map(layout)
    if np.shape(layout) != (2,):
        raise ValueError(f"layout must be a text map or (height, width); found {layout!r}")
    return np.full((parameters.size("height", layout[0]), parameters.size("width", layout[1])), ".")


def _per_cell(name: str, value: Any, shape: tuple[int, ...], *last: int) -> np.ndarray:
    array = numbers(name, value)
    if array.shape not in ((math.prod(shape), *last), (*shape, *last)):
        raise ValueError(
            f"{name} must have shape {[math.prod(shape), *last]} for a {shape[0]} by {shape[1]} "
            f"grid; found {list(array.shape)}. Of a batch, pick one member"
        )
    return array.reshape(*shape, *last)


def _chances(policy: Any, shape: tuple[int, ...], num_actions: int) -> np.ndarray:
    """`[height, width, A]`. An action of -1 has no arrow."""
    if numbers("policy", policy).dtype.kind not in "iu":
        return _per_cell("a floating policy", policy, shape, num_actions)
    actions = _per_cell("policy", policy, shape)
    if (bad := actions[(actions < -1) | (actions >= num_actions)]).size:
        raise ValueError(f"action_names has no entry for the policy's action {bad[0]}")
    return (actions[..., None] == np.arange(num_actions)).astype(float)


def _draw_arrows(
    ax: "Axes", chances: np.ndarray, action_names: Sequence[Hashable], ink: np.ndarray
) -> None:
    height, width, _ = chances.shape
    stride = math.ceil(max(height, width) / _MOST_ARROWS_ACROSS)
    rows, columns, actions = np.nonzero(chances[::stride, ::stride] > 0.01)
    rows, columns = stride * rows, stride * columns
    if not len(rows):
        return
    weights = chances[rows, columns, actions] / chances[rows, columns].max(-1)
    # Arrows that share a cell fan out from its centre, so each has half the room.
    alone = ((chances[rows, columns] > 0.01).sum(-1) == 1)[:, None]
    moves = np.array([MOVES.get(str(name), (0, 0)) for name in action_names])[actions]
    spans = stride * np.where(alone, 0.5, 0.32) * weights[:, None] * moves
    tails = np.stack([rows, columns], -1) - alone * spans / 2
    ax.quiver(
        *tails.T[::-1],
        *spans.T[::-1],
        color=ink[rows, columns],
        angles="xy",
        scale_units="xy",
        scale=1,
        units="xy",
        width=stride * (0.04 if max(height, width) <= _MOST_NUMBERS_ACROSS else 0.07),
        headwidth=4,
        headlength=4,
        headaxislength=3.6,
        minlength=2,
    )


def _draw_letters(ax: "Axes", cells: np.ndarray, ink: np.ndarray) -> None:
    """One letter for each block of starts or goals. A start's is clear of its arrow."""
    from scipy import ndimage

    for letter, shift in (("S", -0.3), ("G", 0)):
        blocks, _ = ndimage.label(cells == letter)
        for number, box in enumerate(ndimage.find_objects(blocks), start=1):
            inside = np.argwhere(blocks[box] == number) + np.array([box[0].start, box[1].start])
            row, column = inside[abs(inside - inside.mean(0)).sum(-1).argmin()]
            style: dict[str, Any] = {"color": ink[row, column], "weight": "bold"}
            # In a fine grid a letter is wider than its cell, and must not fall off the map.
            margin = max(cells.shape) / 70 - 0.5
            at = np.clip(
                np.array([row, column]) + shift, margin, np.subtract(cells.shape, 1 + margin)
            )
            ax.text(at[1], at[0], letter, ha="center", va="center", **style)
