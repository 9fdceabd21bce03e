"""Where the best policy changes, over two parameters."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxplan.plot.canvas import axes_for, ink_for
from jaxplan.plot.plane import Axis, label_axes, read_plane

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABEL_WIDTH = 40
_INVALID = -1


def policy_regions(
    data: Any,
    *,
    x: Any = None,
    y: Any = None,
    action_names: Sequence[Hashable] | None = None,
    describe: Callable[[np.ndarray], str] | None = None,
    max_labels: int = 12,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each distinct policy as a coloured region. Members with an action of -1 or NaN are blank.

    Args:
        data: actions `[x, y]` or `[x, y, S]`: an array, an `xarray.DataArray`, or a `Solution` or
            a sweep of them. The dimension of states is the one called "state", or else the last.
        x: the values along the first axis, or for labelled data the dimension to put across.
        y: likewise for the second axis, which goes up.
        action_names: what the legend calls each action.
        describe: a policy `[S]` as the legend's text. By default the legend lists the actions in
            the states where the policies differ.
        max_labels: how many policies to letter and list. If there are more, it takes the largest
            region in each of that many bands of colour.
        ax: where to draw.
    """
    table, across, up = read_plane("data", getattr(data, "policy", data), x, y, states=True)
    if max_labels < 0:
        raise ValueError(f"max_labels must not be negative; found {max_labels}")
    regions, policies = _distinct(table.reshape(*table.shape[:2], -1))
    if action_names is not None and policies.max(initial=-1) >= len(action_names):
        raise ValueError(f"action_names has no entry for action {policies.max()}")
    ax = axes_for(ax, (9, 4.8))
    from matplotlib import colors, patches

    palette = _palette(len(policies))
    ax.pcolormesh(
        across.edges,
        up.edges,
        np.ma.masked_equal(regions.T, _INVALID),
        cmap=colors.ListedColormap(palette),
        vmin=-0.5,
        vmax=len(palette) - 0.5,
        rasterized=True,
    )
    _draw_borders(ax, regions, across, up)
    label_axes(ax, across, up)

    areas = np.bincount(regions[regions != _INVALID], minlength=len(policies))
    bands = np.array_split(np.arange(len(policies)), max(max_labels, 1))[:max_labels]
    listed = np.array([band[areas[band].argmax()] for band in bands if len(band)], int)
    title, texts = _describe(policies, listed, action_names)
    if describe is not None:
        title, texts = "policy", [describe(policy) for policy in policies[listed]]
    handles = []
    for number, (region, text) in enumerate(zip(listed, texts, strict=True)):
        colour, tag = palette[region], _tag(number)
        column, row = _innermost(regions == region)
        place = across.centres[column], up.centres[row]
        ax.annotate(tag, place, color=ink_for(colour), ha="center", va="center", weight="bold")
        handles.append(patches.Patch(color=colour, label=f"{tag}: {text}"))
    if more := len(policies) - len(listed):
        handles.append(patches.Patch(color="none", label=f"and {more:,} more"))
    if (regions == _INVALID).any():
        handles.append(patches.Patch(facecolor="none", edgecolor="0.5", label="invalid"))
    if max_labels:
        outside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
        ax.legend(handles=handles, title=title, fontsize="small", frameon=False, **outside)
    return ax


def _distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which policy each member has `[x, y]`, and the policies `[n, S]` by their mean action."""
    valid = (table >= 0).all(-1)
    actions = table[valid]
    if (bad := actions[~np.isfinite(actions) | (actions != actions.round())]).size:
        raise ValueError(f"data must hold actions, which are whole numbers; found {bad[0]}")
    policies, found = np.unique(actions.astype(int), axis=0, return_inverse=True)
    order = np.argsort(policies.sum(-1), kind="stable")
    regions = np.full(valid.shape, _INVALID)
    regions[valid] = np.argsort(order)[found.ravel()]
    return regions, policies[order]


def _palette(count: int) -> np.ndarray:
    """Distinct hues while they last, and then a ramp, on which like policies have like colours."""
    from matplotlib import colormaps

    if count <= colormaps["tab10"].N:
        return colormaps["tab10"](np.arange(max(count, 1)))
    return colormaps["viridis"](np.linspace(0, 1, count))


def _draw_borders(ax: "Axes", regions: np.ndarray, across: Axis, up: Axis) -> None:
    xs, ys = across.edges, up.edges
    style: dict[str, Any] = {"colors": "white", "linewidths": 0.6}
    column, row = np.nonzero(np.diff(regions, axis=0))
    ax.vlines(xs[column + 1], ys[row], ys[row + 1], **style)
    column, row = np.nonzero(np.diff(regions, axis=1))
    ax.hlines(ys[row + 1], xs[column], xs[column + 1], **style)


def _innermost(inside: np.ndarray) -> tuple[Any, ...]:
    """The cell furthest from a region's border. Its centroid may lie in another region."""
    from scipy import ndimage

    depth = ndimage.distance_transform_edt(np.pad(inside, 1), 1 / np.array(inside.shape))
    deepest = np.argwhere(depth[1:-1, 1:-1] == depth.max())
    return tuple(deepest[len(deepest) // 2])


def _tag(number: int) -> str:
    """A, B and so on, then AA. A numeral could be mistaken for an action."""
    return (_tag(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _describe(
    policies: np.ndarray, listed: np.ndarray, action_names: Sequence[Hashable] | None
) -> tuple[str, list[str]]:
    """The legend's title, and its text for each listed policy."""

    def texts(states: np.ndarray) -> list[str]:
        chosen = policies[listed][:, states].tolist()
        if action_names is not None:
            chosen = [[action_names[action] for action in policy] for policy in chosen]
        return [_actions_text(list(map(str, policy))) for policy in chosen]

    states = np.arange(policies.shape[1])
    differing = states[(policies[listed] != policies[listed[:1]]).any(0)]
    title = "action" if len(states) == 1 else "action in each state"
    if 0 < len(differing) < len(states) and max(map(len, texts(states))) > _LABEL_WIDTH:
        states = differing
        title = f"action in state{'s' * (len(states) > 1)} {_shortened(_ranges_text(states))}"
    return title, list(map(_shortened, texts(states)))


def _actions_text(actions: list[str]) -> str:
    runs = ((action, len(list(run))) for action, run in itertools.groupby(actions))
    return ", ".join(f"{name}×{n}" if n > 3 else ", ".join([name] * n) for name, n in runs)


def _ranges_text(states: np.ndarray) -> str:
    runs = np.split(states, np.flatnonzero(np.diff(states) > 1) + 1)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _shortened(text: str) -> str:
    return text if len(text) <= _LABEL_WIDTH else text[:_LABEL_WIDTH].rsplit(" ", 1)[0] + " …"
