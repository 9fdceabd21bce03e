"""Splits a record into plain arrays and a JSON description, and joins them again.

It goes by dataclass fields, so a new record or field needs no code here. Loading imports nothing,
and the only constructors that it calls are those of jaxplan's own records.
"""

import collections
import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.host.dimensions import Place
from jaxplan.models.numerics import is_traced
from jaxplan.models.storage import to_device

_COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}


def split(value: Any) -> tuple[Any, dict[str, tuple[Place, np.ndarray]]]:
    """The description of `value`, and the arrays that it names."""
    arrays: dict[str, tuple[Place, np.ndarray]] = {}

    def describe(value: Any, place: Place, label: bool = False) -> Any:
        def by_name(fields: Mapping[str, Any], static: frozenset[str] = frozenset()) -> dict:
            return {k: describe(v, (*place, k), label or k in static) for k, v in fields.items()}

        # Names must stay hashable, which arrays are not.
        value = value.item() if label and isinstance(value, np.generic) else value
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind in _COLLECTIONS.values():
            label |= kind is frozenset
            items = [describe(item, (*place, str(i)), label) for i, item in enumerate(value)]
            return {kind.__name__: items}
        if kind is dict:
            return {
                "dict": [
                    [describe(key, place, True), describe(item, (*place, str(key)), label)]
                    for key, item in value.items()
                ]
            }
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return _store(value, place or ("array",), arrays)
        origin = {"class": kind.__name__, "module": kind.__module__}
        if _is_named_tuple(kind):
            return {"named tuple": by_name(value._asdict()), **origin}
        if dataclasses.is_dataclass(kind) and _is_ours(kind.__module__):
            fields = [field for field in dataclasses.fields(kind) if field.init]
            static = frozenset(field.name for field in fields if field.metadata.get("static"))
            contents = {field.name: getattr(value, field.name) for field in fields}
            return {"record": by_name(contents, static), **origin}
        raise ValueError(_refusal(value, place))

    return describe(value, ()), arrays


def join(description: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """What `split` was given."""
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return _restore(description, arrays[description["array"]])
    if "float" in description:
        return float(description["float"])
    if "bytes" in description:
        return bytes.fromhex(description["bytes"])
    if "dict" in description:
        return {join(key, arrays): join(item, arrays) for key, item in description["dict"]}
    for name, collection in _COLLECTIONS.items():
        if name in description:
            return collection(join(item, arrays) for item in description[name])
    name, module = description["class"], description["module"]
    if "record" in description:
        fields = {field: join(item, arrays) for field, item in description["record"].items()}
        return _record(name, module, fields)
    fields = {field: join(item, arrays) for field, item in description["named tuple"].items()}
    kind = _defined_in(module, name)
    known = _is_named_tuple(kind) and kind._fields == tuple(fields)
    return tuple.__new__(kind if known else collections.namedtuple(name, fields), fields.values())


def _store(array: Any, place: Place, arrays: dict[str, tuple[Place, np.ndarray]]) -> dict:
    if is_traced(array):
        raise ValueError(f"cannot save {'.'.join(place)}: it is traced. Call save outside jit")
    name = "".join(c if c.isalnum() or c == "." else "_" for c in ".".join(place)).lstrip(".")
    while not name or name in arrays:
        name += "_"
    description = {"array": name}
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        description["key"] = str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    array = np.asarray(array)
    if array.dtype in (jnp.float16, jnp.bfloat16):
        # netCDF has no type for these, and float32 holds them exactly.
        description["dtype"] = array.dtype.name
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise ValueError(f"cannot save {'.'.join(place)}: it holds {array.dtype}, not real numbers")
    arrays[name] = place, array
    return description


def _restore(description: dict, array: np.ndarray) -> Any:
    array = array.astype(description.get("dtype", array.dtype), copy=False)
    if "key" in description:
        return jax.random.wrap_key_data(to_device(array), impl=description["key"])
    # JAX would round 64-bit numbers where they are not enabled.
    return to_device(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array


def _record(name: str, module: str, fields: dict[str, Any]) -> Any:
    # A later release may keep the class in another module.
    for home in filter(_is_ours, [module, "jaxplan", *sys.modules]):
        kind = _defined_in(home, name)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind) and _is_ours(kind.__module__):
            known = {field.name for field in dataclasses.fields(kind)}
            if unknown := [k for k, v in fields.items() if k not in known and v is not None]:
                raise ValueError(f"this jaxplan's {name} has no field {unknown[0]!r}")
            return kind(**{k: v for k, v in fields.items() if k in known})
    raise ValueError(f"this jaxplan has no record called {name!r}")


def _defined_in(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "jaxplan"


def _is_named_tuple(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")


def _refusal(value: Any, place: Place) -> str:
    what = ".".join(place) or "this"
    if callable(value):
        return (
            f"cannot save {what}: it is a Python function, and files hold only data. "
            "Save its parameters, and build the model from them again"
        )
    return (
        f"cannot save {what}: it is of type {type(value).__name__}. Files hold jaxplan's records, "
        "arrays, numbers, strings, and dicts, lists and tuples of those"
    )
