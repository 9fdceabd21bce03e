"""Checks on the numeric parameters of the examples."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxplan.models.checks import Checks, as_floats
from jaxplan.models.numerics import namespace, working_dtype


def probability(name: str, value: ArrayLike, *, at_most: float = 1) -> Any:
    """`value` as a floating array from 0 to `at_most`."""
    array = as_floats(name, value, working_dtype())
    return _checked(array, (array >= 0) & (array <= at_most), f"{name} must be from 0 to {at_most}")


def finite(name: str, value: ArrayLike) -> Any:
    """`value` as a floating array of finite numbers."""
    array = as_floats(name, value, working_dtype())
    return _checked(array, abs(array) < np.inf, f"{name} must be finite")


def size(name: str, value: Any) -> int:
    """`value` as the length of an axis."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive integer, static under jit; found {value!r}")
    return int(value)


def _checked(array: Any, ok: Any, problem: str) -> Any:
    Checks().require(ok, problem, found=array)
    # A traced value cannot raise. As NaN, it makes the model's constructor flag its member.
    return array + namespace(array).where(ok, 0, np.nan).astype(array.dtype)
