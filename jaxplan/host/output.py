"""Writes a solution as a CSV file that a spreadsheet opens safely."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from jaxplan import Solution, Status
from jaxplan.host.report import actions_taken, labels
from jaxplan.models.mdp import MDP

_HEADER = "discount,state,value,action,action_gap,error_bound,status"
_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")


def check_destination(path: Path, model: str) -> None:
    """Raises if `path` is no place for the results, so that no time is spent on them."""
    if path.is_dir():
        raise ValueError(f"--output {path} is a folder; give a file's name")
    if path.exists() and os.path.exists(model) and path.samefile(model):
        raise ValueError(f"--output {path} would overwrite the model")
    if not path.parent.is_dir():
        raise ValueError(f"--output {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--output {path} is not writable")


def write_table(path: Path, mdp: MDP, discounts: np.ndarray, solution: Solution) -> None:
    """Writes one row for each discount and state, with every digit."""
    states, actions = (list(map(_cell, names)) for names in labels(mdp))
    actions.append("")
    members = zip(
        discounts.tolist(),
        np.asarray(solution.values),
        actions_taken(mdp, np.asarray(solution.policy)),
        np.asarray(solution.action_gap),
        np.asarray(solution.error_bound).tolist(),
        np.asarray(solution.status).tolist(),
        strict=True,
    )
    try:
        with _replacing(path) as file:
            # Without the byte-order mark, Excel reads UTF-8 in the computer's legacy encoding.
            file.write(f"\ufeff{_HEADER}\n")
            for discount, values, policy, gaps, bound, status in members:
                # Formatting what rows share only once halves the time that csv.writer takes.
                start, end = str(discount), f"{bound},{Status(status).name.lower()}"
                rows = zip(states, values.tolist(), policy.tolist(), gaps.tolist(), strict=True)
                file.writelines(
                    f"{start},{state},{value},{actions[action]},{gap},{end}\n"
                    for state, value, action, gap in rows
                )
    except OSError as error:
        # The user knows nothing of the temporary file that the error may name.
        raise OSError(error.errno, error.strerror, str(path)) from None


def _cell(label: Hashable) -> str:
    """A label as a CSV cell that no spreadsheet runs as a formula."""
    text = str(label)
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search('[",;\t\r\n]', text) else text


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """A file that takes the place of `path` only once it is complete."""
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("w", encoding="utf-8") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".jaxplan-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
