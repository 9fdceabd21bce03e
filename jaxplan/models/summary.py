"""Short readable summaries of result records, whatever their size."""

import dataclasses
import enum
import reprlib
from typing import Any

import jax
import numpy as np

_MOST_ENTRIES = 12
_WIDTH = 72


def summarise(record: Any, codes: type[enum.IntEnum]) -> str:
    """A dataclass as a line for each field that is not None. `codes` names those in `status`."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    status = fields.pop("status", None)
    batch = getattr(status, "shape", ())
    texts = {} if status is None else {"status": _status(status, codes)}
    for name, value in fields.items():
        if value is not None:
            texts[name] = _bound(value) if name == "error_bound" else _describe(value)
    width = max(map(len, texts), default=0)
    lines = [f"  {name:{width}}  {text}" for name, text in texts.items()]
    heading = type(record).__name__ + (f", a batch of {list(batch)}" if batch else "")
    return "\n".join([heading, *lines])


def _contents(value: Any) -> np.ndarray | None:
    """The numbers in an array, unless it is traced, deleted, on other machines or a random key."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and (value.is_deleted() or not value.is_fully_addressable):
        return None
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if not is_array or not isinstance(value.dtype, np.dtype) or value.dtype.kind not in "biuf":
        return None
    return np.asarray(value)


def _status(status: Any, codes: type[enum.IntEnum]) -> str:
    array = _contents(status)
    if array is None or not array.size or not np.isin(array, list(codes)).all():
        return _describe(status)
    if not array.ndim:
        return codes(int(array)).name
    counts = {code.name: np.count_nonzero(array == code) for code in codes}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _bound(value: Any) -> str:
    """Of many error bounds only the worst matters."""
    array = _contents(value)
    if array is None or array.size < 2 or np.isnan(array).all():
        return _describe(value)
    missing = np.count_nonzero(np.isnan(array))
    return f"{_number(np.nanmax(array))} at worst" + (f", {missing:,} nan" if missing else "")


def _describe(value: Any) -> str:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return _other(value)
    kind = f"{value.dtype}{list(value.shape)}"
    array = _contents(value)
    if array is None or not array.size:
        return f"{kind}, traced" if isinstance(value, jax.core.Tracer) else kind
    if array.size <= _MOST_ENTRIES and len(text := _in_full(array)) <= _WIDTH:
        return text
    if array.dtype == bool:
        return f"{kind}, {np.count_nonzero(array):,} true"
    parts, finite = [kind], np.isfinite(array)
    if finite.any():
        ordinary = array if finite.all() else array[finite]
        low, high = ordinary.min(), ordinary.max()
        parts.append(
            f"all {_number(low)}"
            if low == high and finite.all()
            else f"from {_number(low)} to {_number(high)}"
        )
    odd = zip(*np.unique(array[~finite], return_counts=True), strict=True)
    return ", ".join([*parts, *(f"{count:,} {number}" for number, count in odd)])


def _in_full(array: Any) -> str:
    return f"[{', '.join(map(_in_full, array))}]" if array.ndim else _number(array)


def _number(number: Any) -> str:
    return f"{number.item():.6g}" if number.dtype.kind == "f" else str(number.item())


def _other(value: Any) -> str:
    """A pytree by its kind and size, and anything else as Python shows it, cut short."""
    if dataclasses.is_dataclass(value):
        names = ", ".join(field.name for field in dataclasses.fields(value))
        text = f"{type(value).__name__}({names})"
    elif count := sum(hasattr(leaf, "shape") for leaf in jax.tree.leaves(value)):
        text = f"{type(value).__name__} of {count:,} array{'s' * (count > 1)}"
    else:
        text = reprlib.repr(value)
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."
