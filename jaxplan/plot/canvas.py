"""What all the plots share. Matplotlib is imported only once something is drawn."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxplan.models.checks import as_numbers
from jaxplan.models.numerics import is_traced

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_for(ax: "Axes | None", size: tuple[float, float] = (7, 4.5)) -> "Axes":
    """`ax`, or the axes of a new figure of `size` inches."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('jaxplan.plot needs matplotlib: pip install "jaxplan[plot]"') from error
    return pyplot.subplots(figsize=size, layout="compressed")[1]


def numbers(name: str, value: Any) -> np.ndarray:
    """`value` as a real NumPy array."""
    if is_traced(value):
        raise ValueError(f"{name} is traced; draw plots outside jit, vmap and grad")
    return as_numbers(name, value)


def ink_for(background: Any) -> np.ndarray:
    """`[..., 3]`: black or white, whichever shows on each colour `[..., 3 or 4]`."""
    brightness = np.asarray(background)[..., :3] @ np.array([0.3, 0.59, 0.11])
    return np.repeat(brightness[..., None] < 0.5, 3, -1).astype(float)
