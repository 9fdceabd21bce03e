"""The check that every stored format makes before it is read."""

from pathlib import Path
from typing import Any

import numpy as np


def check_version(path: Path, found: Any, newest: int) -> None:
    """Refuses a format version that this release does not know."""
    if not isinstance(found, int | np.integer) or found < 1:
        raise ValueError(f"{path} is damaged: its format version is {found!r}")
    if found > newest:
        raise ValueError(
            f"{path} has format version {found}, and this jaxplan reads up to version {newest}; "
            "upgrade jaxplan"
        )
