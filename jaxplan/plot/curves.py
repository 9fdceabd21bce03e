"""Curves over iterations, steps or episodes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxplan.error_rates.tally import ErrorRate
from jaxplan.plot.canvas import axes_for, numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 30


def learning_curves(
    curves: Any, *, x: Any = None, confidence: float = 0.95, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """The mean of each set of runs, in a band that is Student's confidence interval for it.

    Args:
        curves: `[runs, T]`, or a mapping from labels to such. NaN marks a point that a run lacks.
            `[T]` is one run, which has no band. An `ErrorRate` `[T]` brings its own interval.
        x: `[T]`, or a mapping from the labels to such. 1 to T if None.
        confidence: the chance that the band covers the true mean, at each point on its own.
        ax: where to draw.
        **style: passed to `Axes.plot`.
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1; found {confidence}")
    bands = []
    for label, name, runs in _labelled("curves", curves):
        mean, low, high = _band(name, runs, confidence)
        if isinstance(x, Mapping) and label not in x:
            raise ValueError(f"x has no entry for {name}")
        given = x[label] if isinstance(x, Mapping) else x
        at = np.arange(1, len(mean) + 1) if given is None else numbers("x", given)
        if at.shape != mean.shape:
            raise ValueError(f"{name} has {len(mean)} points, but x has shape {list(at.shape)}")
        bands.append((label, at, mean, low, high))
    ax = axes_for(ax)
    for label, at, mean, low, high in bands:
        (line,) = ax.plot(at, mean, **{"label": label} | style)
        ax.fill_between(at, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if isinstance(curves, Mapping):
        ax.legend(loc="best")
    return ax


def convergence(
    solutions: Any, *, values: ArrayLike | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Each iterate's largest error, on a logarithmic axis. Values that are not finite are left out.

    Args:
        solutions: a `Solution` made with `record=n`, iterates `[..., n, S]`, or a mapping from
            labels to either. The members of a batch are lines of one colour.
        values: `[..., S]`, the truth. If None, each solution's own `values`.
        ax: where to draw.
    """
    curves = [
        (label, _errors(name, each, values))
        for label, name, each in _labelled("solutions", solutions)
    ]
    ax = axes_for(ax)
    from matplotlib import ticker

    for label, errors in curves:
        steps = np.arange(1, errors.shape[1] + 1)
        marker = "." if len(steps) <= _MOST_MARKERS else ""
        (line,) = ax.plot(steps, errors[0], marker=marker, label=label)
        if len(errors) > 1:
            ax.plot(steps, errors[1:].T, marker=marker, color=line.get_color())
    if any((errors > 0).any() for _, errors in curves):
        ax.set_yscale("log")
    ax.set(xlabel="iteration", ylabel="largest error")
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if isinstance(solutions, Mapping):
        ax.legend(loc="best")
    return ax


def _labelled(name: str, given: Any) -> list[tuple[Any, str, Any]]:
    """Each entry's label, what messages call it, and its value."""
    if not isinstance(given, Mapping):
        return [(None, name, given)]
    if not given:
        raise ValueError(f"{name} is empty")
    return [(label, f"{name}[{label!r}]", value) for label, value in given.items()]


def _band(name: str, runs: Any, confidence: float) -> tuple[np.ndarray, ...]:
    """`[T]` each: the mean and the ends of its interval, which are NaN below two runs."""
    from scipy import special

    if isinstance(runs, ErrorRate):
        if np.ndim(runs.rate) != 1:
            raise ValueError(f"{name} must have one batch axis; found {list(np.shape(runs.rate))}")
        return tuple(numbers(name, each) for each in (runs.rate, runs.low, runs.high))
    table = numbers(name, runs).astype(float)
    if table.ndim not in (1, 2) or not table.size:
        raise ValueError(f"{name} must have shape [runs, T] or [T]; found {list(table.shape)}")
    table = np.atleast_2d(table)
    count = (~np.isnan(table)).sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(table, 0) / count
        error = np.sqrt(np.nansum((table - mean) ** 2, 0) / (count * (count - 1)))
        reach = special.stdtrit(count - 1, (1 + confidence) / 2) * error
        return mean, mean - reach, mean + reach


def _errors(name: str, solution: Any, values: Any) -> np.ndarray:
    """`[members, n]`."""
    history = getattr(solution, "history", solution)
    if history is None:
        raise ValueError(f"{name} has no history; pass record=n to the solver")
    if values is None and history is solution:
        raise ValueError(f"{name} is not a Solution, so pass the true values as values=")
    iterates = numbers(name, history).astype(float)
    truth = numbers("values", solution.values if values is None else values)
    if iterates.ndim < 2 or not iterates.size or truth.shape[-1:] != iterates.shape[-1:]:
        raise ValueError(
            f"{name} must hold iterates [..., n, S] of values [..., S]; found "
            f"{list(iterates.shape)} and {list(truth.shape)}"
        )
    truth = truth[..., None, :]
    finite = np.isfinite(truth)
    errors = np.where(finite, abs(iterates - np.where(finite, truth, 0)), 0).max(-1)
    return np.where(finite.any(-1), errors, np.nan).reshape(-1, errors.shape[-1])
