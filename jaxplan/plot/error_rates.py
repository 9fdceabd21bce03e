"""How often a choice goes wrong, over two parameters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxplan.plot.canvas import axes_for, ink_for
from jaxplan.plot.plane import label_axes, read_plane

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The far tail reaches 1e-300, which would leave every rate of interest with one colour.
_DECADES = 8


def error_rate_map(
    rates: Any,
    *,
    x: Any = None,
    y: Any = None,
    levels: Sequence[float] = (0.001, 0.01, 0.05, 0.2),
    log: bool = False,
    label: str = "error rate",
    ax: "Axes | None" = None,
) -> "Axes":
    """Error rates as colours, with contours. A rate of NaN is left blank.

    Args:
        rates: `[x, y]`: an array, an `xarray.DataArray`, or an `ErrorRate` or a sweep of them.
        x: the values along the first axis, or for labelled data the dimension to put across.
        y: likewise for the second axis, which goes up.
        levels: the rates at which to draw contours.
        log: whether the colours follow the logarithm of the rate, over at most eight decades.
        label: for the colour bar.
        ax: where to draw.
    """
    table, across, up = read_plane("rates", getattr(rates, "rate", rates), x, y)
    table = table.astype(float).T
    if (bad := table[(table < 0) | (table > 1 + 1e-6)]).size:
        raise ValueError(f"rates must be from 0 to 1; found {bad[0]}")
    ax = axes_for(ax)
    positive = table[table > 0]
    top = positive.max() if positive.size else 1.0
    bottom = np.clip(positive.min(initial=top), top / 10**_DECADES, top / 10) if log else 0
    mesh = ax.pcolormesh(
        across.edges,
        up.edges,
        np.maximum(table, bottom),
        norm="log" if log else "linear",
        vmin=bottom,
        vmax=top,
        cmap="YlOrRd",
        rasterized=True,
    )
    extend = "min" if (table < bottom).any() else "neither"
    ax.figure.colorbar(mesh, ax=ax, label=label, extend=extend)
    label_axes(ax, across, up)
    crossed = np.unique([each for each in levels if (table < each).any() and (table > each).any()])
    if crossed.size and across.categories is None and up.categories is None:
        # Rates fall about exponentially, so their logarithms interpolate far better.
        heights, marks = np.log(np.maximum(table, crossed[0] / 10**_DECADES)), np.log(crossed)
        inks = list(map(tuple, ink_for(mesh.to_rgba(np.maximum(crossed, bottom)))))
        lines = ax.contour(
            across.centres, up.centres, heights, marks, colors=inks, linewidths=0.7, linestyles="-"
        )
        texts = {mark: f"{level:g}" for mark, level in zip(marks, crossed, strict=True)}
        ax.clabel(lines, fmt=texts, fontsize="small")
    return ax
