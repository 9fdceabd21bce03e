"""Traces the user's function for one member. Everything else works from that trace."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.host.dimensions import Place
from jaxplan.host.sweeps.grid import Grid, check_name
from jaxplan.models.keys import typed_keys
from jaxplan.models.numerics import is_traced


@dataclasses.dataclass(frozen=True)
class TracedMember:
    """The function as a program.

    Attributes:
        program: a closed jaxpr. It takes a value for each axis, then a key if the sweep has one.
        variables: by name, the place, and the shape and dtype, of each of its outputs.
        key: the sweep's key.
    """

    program: Any
    variables: dict[str, tuple[Place, Any]]
    key: Array | None


def trace_member(function: Callable[..., Any], grid: Grid, key: Array | None) -> TracedMember:
    """Calls `function` once, on tracers."""
    if not callable(function):
        raise ValueError(f"function must be callable; found {type(function).__name__}")
    examples = {name: jax.ShapeDtypeStruct((), axis.dtype) for name, axis in grid.values.items()}
    if key is not None:
        if "key" in examples:
            raise ValueError("no axis can be called 'key' when a key is given")
        key = _checked_key(key)
        examples["key"] = jax.ShapeDtypeStruct((), key.dtype)
    places: list[Place] = []

    # JAX remembers traces by function. A new one each time sees any global that has changed.
    def member(*arguments: Array) -> list[Array]:
        found = list(_arrays(function(**dict(zip(examples, arguments, strict=True))), ()))
        places.extend(place for place, _ in found)
        return [array for _, array in found]

    try:
        program, shapes = jax.make_jaxpr(member, return_shape=True)(*examples.values())
    except jax.errors.JAXTypeError as error:
        error.add_note(
            "sweep traces its function, so an axis cannot set a shape, steer an `if` or go through "
            "NumPy. Use jax.numpy, or loop over such a parameter outside the sweep."
        )
        raise
    if is_traced(program.consts, key):
        raise ValueError("sweep runs on the host; call it outside jit, vmap and grad")
    if not places:
        raise ValueError("function returned no arrays")

    variables: dict[str, tuple[Place, Any]] = {}
    for place, shape in zip(places, shapes, strict=True):
        name = "_".join(place)
        check_name("a result", name)
        if name in variables or name in grid.values:
            other = "an axis" if name in grid.values else "another result"
            raise ValueError(f"function returns {name!r}, which is also the name of {other}")
        variables[name] = place, shape
    return TracedMember(program, variables, key)


def _checked_key(key: Any) -> Array:
    key = typed_keys(key)
    if key.shape:
        raise ValueError(f"key must be one key; found shape {list(key.shape)}")
    if "rbg" in str(jax.random.key_impl(key)):
        raise ValueError(
            "key must not be an rbg key, whose numbers would depend on the chunk size; "
            "use jax.random.key(seed, impl='threefry2x32')"
        )
    return key


def _arrays(value: Any, place: Place) -> Iterator[tuple[Place, Array]]:
    """The arrays in a result, in the order in which they were written."""
    if dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if not (field.metadata.get("carry") or field.metadata.get("static"))
        }
    elif isinstance(value, tuple | list):
        numbers = (str(i) if place else f"result_{i}" for i in range(len(value)))
        value = dict(zip(getattr(value, "_fields", numbers), value, strict=True))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _arrays(item, (*place, str(name)))
    elif value is not None:
        place = place or ("result",)
        yield place, _plain(value, "_".join(place))


def _plain(value: Any, name: str) -> Array:
    """`value` as an array of a type that NumPy and netCDF have."""
    if not isinstance(value, Array | np.ndarray | np.generic | int | float):
        raise ValueError(
            "function must return arrays, in a dict or a result record; "
            f"found {type(value).__name__} as {name!r}"
        )
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(f"{name!r} is complex; return its real and imaginary parts")
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(np.float32) if narrow else array
