"""Results laid out over two parameters."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxplan.plot.canvas import numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Axis:
    """One parameter.

    Attributes:
        name: its label, or "".
        centres: `[n]`, where each value is drawn, in rising order.
        logarithmic: whether the values are closer to a geometric series than to an even spacing.
        categories: `[n]`, the text of each value, if they are not numbers.
    """

    name: str
    centres: np.ndarray
    logarithmic: bool = False
    categories: list[str] | None = None

    @property
    def edges(self) -> np.ndarray:
        """`[n + 1]`, half way between the centres."""
        at = np.log(self.centres) if self.logarithmic else self.centres
        half = np.diff(at) / 2 if len(at) > 1 else np.array([0.5])
        edges = np.concatenate(
            [at[:1] - half[0], at[:-1] + half[: len(at) - 1], at[-1:] + half[-1]]
        )
        return np.exp(edges) if self.logarithmic else edges


def read_plane(
    name: str, data: Any, x: Any, y: Any, *, states: bool = False
) -> tuple[np.ndarray, Axis, Axis]:
    """`data` as `[x, y]`, or as `[x, y, S]` if it may have `states`, and its two axes."""
    names = ["", ""]
    if hasattr(data, "dims"):
        names = _dimensions(name, data, x, y, states)
        data = data.transpose(*names, ...)
        x, y = (data[each].to_numpy() for each in names)
    table = numbers(name, data)
    if table.ndim not in (2, 2 + states) or not table.size:
        wanted = "[x, y]" + " or [x, y, states]" * states
        raise ValueError(f"{name} must have shape {wanted}; found {list(table.shape)}")
    across, columns = _axis("x", names[0], x, table.shape[0])
    up, rows = _axis("y", names[1], y, table.shape[1])
    return table[columns][:, rows], across, up


def label_axes(ax: "Axes", across: Axis, up: Axis) -> None:
    """Gives `ax` the scales, limits and labels of the two parameters."""
    for letter, axis, drawn in (("x", across, ax.xaxis), ("y", up, ax.yaxis)):
        if axis.logarithmic:
            ax.set(**{f"{letter}scale": "log"})
        ax.set(**{f"{letter}lim": axis.edges[[0, -1]]})
        if axis.name:
            drawn.set_label_text(axis.name)
        if axis.categories is not None:
            drawn.set_ticks(axis.centres, axis.categories)


def _dimensions(name: str, data: Any, x: Any, y: Any, states: bool) -> list[Any]:
    """The names of the dimensions that go across and up."""
    for letter, given in (("x", x), ("y", y)):
        if given is not None and (not isinstance(given, str) or given not in data.dims):
            raise ValueError(f"{letter} must name one of {data.dims}; found {given!r}")
    if x is not None and x == y:
        raise ValueError(f"x and y both name {x!r}")
    free = [each for each in data.dims if each not in (x, y) and not (states and each == "state")]
    if not (x is None) + (y is None) <= len(free) or data.ndim > 2 + states:
        raise ValueError(
            f"{name} must have two parameter dimensions{' and at most one of states' * states}; "
            f"found {data.dims}. Pick one value of any other with .sel or .isel"
        )
    return [free.pop(0) if given is None else given for given in (x, y)]


def _axis(letter: str, name: Any, given: Any, length: int) -> tuple[Axis, np.ndarray]:
    """An axis, and the order that sorts its values."""
    values = np.arange(length) if given is None else np.asarray(given)
    if values.shape != (length,):
        raise ValueError(
            f"{letter} must have {length} values, one for each along axis {'xy'.index(letter)}; "
            f"found shape {list(values.shape)}"
        )
    if values.dtype.kind not in "iuf" or length == 1 or not np.isfinite(values).all():
        order = np.arange(length)
        return Axis(str(name), order.astype(float), categories=list(map(str, values))), order
    order = np.argsort(values, kind="stable")
    centres = values[order].astype(float)
    wide = length > 2 and 0 < 10 * centres[0] <= centres[-1]
    return Axis(str(name), centres, wide and _bend(np.log(centres)) < _bend(centres)), order


def _bend(values: np.ndarray) -> float:
    """How far rising values are from an even spacing."""
    even = np.linspace(values[0], values[-1], len(values))
    return float(abs(values - even).max() / np.ptp(values))
