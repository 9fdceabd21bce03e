"""Reads discounts as they are typed on the command line."""

import math
from collections.abc import Sequence

import numpy as np

MAX_DISCOUNTS = 100_000


def parse_discounts(words: Sequence[str]) -> np.ndarray:
    """The distinct discounts, in rising order, from numbers and `START:STOP:COUNT` ranges."""
    discounts: list[float] = []
    for item in " ".join(words).replace(",", " ").split():
        discounts += _range(item) if ":" in item else [_discount(item)]
        _require_few(len(discounts))
    if not discounts:
        raise ValueError("--discount needs at least one number")
    return np.unique(discounts)


def _discount(text: str) -> float:
    try:
        discount = float(text)
    except ValueError:
        discount = math.nan
    if not 0 <= discount <= 1:
        raise ValueError(f"a discount must be a number from 0 to 1, such as 0.95; found {text!r}")
    return abs(discount)  # -0.0 would be printed with its sign.


def _range(text: str) -> list[float]:
    *ends, count = text.split(":")
    if len(ends) != 2 or not count.isdecimal() or float(count) < 2:
        raise ValueError(
            "a range of discounts is START:STOP:COUNT with a whole COUNT of at least 2, such as "
            f"0.5:0.99:50; found {text!r}"
        )
    _require_few(float(count))
    start, stop = map(_discount, ends)
    # Rounding makes the third of 0.1:0.9:9 the 0.3 that was meant, not 0.30000000000000004.
    inner = [float(f"{value:.15g}") for value in np.linspace(start, stop, int(count))[1:-1]]
    return [start, *inner, stop]


def _require_few(count: float) -> None:
    if count > MAX_DISCOUNTS:
        raise ValueError(f"--discount asks for more than the limit of {MAX_DISCOUNTS:,} discounts")
