"""Prints computed figures beside the expected ones. Shared by the scripts in this folder."""

import argparse
import dataclasses
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxplan import MDP


@dataclasses.dataclass(frozen=True)
class Figure:
    """One result of an experiment.

    Attributes:
        label: what was computed.
        found: a number, an array of numbers, a flag or a text.
        expected: what it should be.
        decimals: the places to which `expected` was rounded. None asks for equality.
    """

    label: str
    found: Any
    expected: Any
    decimals: int | None = None

    @property
    def matches(self) -> bool:
        """Whether `found` rounds to `expected`."""
        if np.shape(self.found) != np.shape(self.expected):
            return False
        if self.decimals is None:
            return np.array_equal(self.found, self.expected)
        half_a_place = 0.5 * 10.0**-self.decimals
        return np.allclose(self.found, self.expected, rtol=0, atol=half_a_place)


def action_names(mdp: MDP, policy: Any) -> str:
    """A policy as text, such as "stand-cruise-stand"."""
    names = dict(enumerate(mdp.action_names or range(mdp.num_actions)))
    return "-".join(str(names.get(action, "?")) for action in np.asarray(policy).tolist())


def print_table(rows: list[list[str]]) -> None:
    """Prints rows of cells in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def run(experiment: Callable[[], Iterable[Figure]]) -> None:
    """Runs an experiment in float64 and prints its figures. Exits with an error if any differs."""
    with jax.enable_x64(True):
        figures = list(experiment())
    rows = [["figure", "computed", "expected", ""]]
    for figure in figures:
        found, expected = (_text(each, figure.decimals) for each in (figure.found, figure.expected))
        rows.append([figure.label, found, expected, "ok" if figure.matches else "DIFFERS"])
    print_table(rows)
    if wrong := [figure.label for figure in figures if not figure.matches]:
        raise SystemExit(f"not as expected: {'; '.join(wrong)}")


def plot_options(docstring: str | None) -> argparse.ArgumentParser:
    """The command line of a script that draws a plot."""
    parser = argparse.ArgumentParser(description=docstring)
    parser.add_argument("--output", default="figures", help="folder for plots; default: figures")
    return parser


def save_plot(plot: Any, folder: str | pathlib.Path, name: str) -> None:
    """Writes a matplotlib figure as a PNG file in `folder`."""
    path = pathlib.Path(folder, f"{name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    plot.savefig(path, dpi=120)
    print(f"Wrote {path}")


def _text(value: Any, decimals: int | None) -> str:
    entries = np.ravel(value).tolist()
    return ", ".join(str(each) if decimals is None else f"{each:.{decimals}f}" for each in entries)
