"""Integration over the unit interval."""

import numpy as np
from jax.typing import DTypeLike


def gauss_legendre(size: int, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """Nodes in (0, 1) and their weights, exact for polynomials of degree below 2 `size`."""
    nodes, weights = np.polynomial.legendre.leggauss(size)
    return ((nodes + 1) / 2).astype(dtype), (weights / 2).astype(dtype)
