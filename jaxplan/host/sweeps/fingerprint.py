"""A digest of what a traced function computes, which is the same in every process.

It covers each operation and constant of the trace. So it changes with a closed-over array, a
global, a helper function or the precision, and not with a comment, a name or a file's path.
"""

import dataclasses
import functools
import hashlib
import re
import types
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

# These settings change results only after tracing.
_SETTINGS = ("jax_enable_x64", "jax_threefry_partitionable", "jax_default_matmul_precision")
_LABELS = ("name", "debug_info")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")

# The digests of traces and JAX arrays, which never change. Solvers' traces are long and recur.
_remembered: dict[int, str] = {}


def fingerprint(*values: Any) -> str:
    """The digest of traces, arrays and plain values, under the present settings."""
    return _digest(_describe([values, [getattr(jax.config, name) for name in _SETTINGS]]))


def array_digest(array: Any) -> str:
    """The digest of an array's type, shape and contents."""
    kind = f"{array.dtype}{array.shape}"
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    digest = hashlib.sha256(kind.encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def calls_back(equation: Any) -> bool:
    """Whether an operation runs Python code."""
    return "callback" in equation.primitive.name


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _remember(describe: Any, value: Any) -> str:
    if id(value) not in _remembered:
        _remembered[id(value)] = describe(value)
        weakref.finalize(value, _remembered.pop, id(value), None)
    return _remembered[id(value)]


def _describe(value: Any, opened: set[int] | None = None) -> str:
    """Text that differs between values that differ.

    Functions in a trace are rules for derivatives and `vmap`, which leave results as they are.
    Callbacks are the exception: for them, `opened` holds the functions already looked into.
    """
    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({','.join(_describe(item, opened) for item in value)})"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(_describe(item, opened) for item in value))}}}"
    if isinstance(value, Mapping):
        return _describe(list(value.items()), opened)
    if isinstance(value, jax.Array):
        return _remember(array_digest, value)
    if isinstance(value, type | np.dtype | types.ModuleType):
        return str(getattr(value, "__name__", value))
    if hasattr(value, "dtype") and hasattr(value, "__array__"):
        array = np.asarray(value)
        return _describe(array.tolist(), opened) if array.dtype == object else array_digest(array)
    if hasattr(value, "eqns"):
        body = _remember(_describe_jaxpr, getattr(value, "jaxpr", value))
        return body + _describe(list(getattr(value, "consts", ())))
    if opened is not None and (parts := _inside(value, opened)) is not None:
        return _describe(parts, opened)
    if callable(value) or hasattr(value, "call_wrapped"):
        return str(getattr(value, "__name__", "")) if opened is not None else "function"
    return _ADDRESS.sub("", repr(value))


def _describe_jaxpr(jaxpr: Any) -> str:
    numbers: dict[Any, int] = {}

    def variable(atom: Any) -> str:
        if isinstance(atom, Literal):
            return f"{getattr(atom.aval, 'dtype', '')}:{_describe(atom.val)}"
        if atom in numbers:
            return str(numbers[atom])
        numbers[atom] = len(numbers)
        return f"{getattr(atom.aval, 'dtype', '')}{getattr(atom.aval, 'shape', '')}"

    lines = [",".join(map(variable, [*jaxpr.constvars, *jaxpr.invars]))]
    for equation in jaxpr.eqns:
        settings = sorted(item for item in equation.params.items() if item[0] not in _LABELS)
        lines += [
            equation.primitive.name,
            _describe(settings, set() if calls_back(equation) else None),
            ",".join(map(variable, equation.invars)),
            ",".join(map(variable, equation.outvars)),
        ]
    return _digest("\n".join([*lines, ",".join(map(variable, jaxpr.outvars))]))


def _inside(value: Any, opened: set[int]) -> Any:
    """The code and data that a callback's Python function reaches, as far as they can be seen."""
    if id(value) in opened:
        return "again"
    opened.add(id(value))
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType):
        names = _names_used(value.__code__)
        # A library's globals lead everywhere, and hold caches that vary from run to run.
        if "-packages" in value.__code__.co_filename:
            names = []
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, getattr(value.__self__, "__dict__", None)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def _names_used(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_used(nested))]
