"""Loops that read and write single entries of large tables, at a cost that ignores their size.

XLA copies a whole table in two cases, and the code here avoids both.

- Under `vmap`, a loop whose members stop at different times selects between old and new tables.
  So `repeat` runs until the last member stops, and tells the body whose writes count.
- A read can be fused into a later use of its result, after the table has been written. So what was
  read goes through `settled`, unless it serves only to compute the very next write to that table.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.lanes import on_cpu

Carry = TypeVar("Carry")
Flag = Array | bool


def get(table: Array, *index: Any) -> Array:
    """`table[index]`, for leading indices. One that is out of range reads the last entry."""
    rest = table.shape[len(index) :]
    sizes = (1,) * len(index) + rest
    found = jax.lax.dynamic_slice(table, _corner(table, index), sizes, allow_negative_indices=False)
    return found.reshape(rest)


def put(table: Array, index: Any, value: Any, when: Flag = True) -> Array:
    """`table` with `value` at `index`, an integer or a tuple of them, if `when` holds."""
    index = index if isinstance(index, tuple) else (index,)
    value = jnp.asarray(value, table.dtype)
    if when is not True:
        value = jnp.where(when, value, get(table, *index))
    return jax.lax.dynamic_update_slice(
        table,
        jnp.expand_dims(value, range(len(index))),
        _corner(table, index),
        allow_negative_indices=False,
    )


def _corner(table: Array, index: tuple) -> list[Array]:
    # Unsigned indices are clamped on one side only. Under vmap, XLA's own clamps would send a huge
    # one to different ends in a read and a write.
    given = [
        jnp.minimum(jnp.asarray(i).astype(jnp.uint32), np.uint32(size - 1))
        for i, size in zip(index, table.shape, strict=False)
    ]
    return given + [jnp.uint32(0)] * (table.ndim - len(index))


def settled(values: Carry) -> Carry:
    """`values`, computed in full before anything that uses one of them.

    The first must be an int32 that is not a constant. XLA's CPU compiler drops
    `optimization_barrier` too early, but cannot see through this loop, which never runs.
    """
    if not on_cpu():
        return jax.lax.optimization_barrier(values)
    return jax.lax.while_loop(
        lambda values: in_any_lane(jax.tree.leaves(values)[0] == np.iinfo(np.int32).min),
        lambda values: jax.tree.map(lambda v: -v if v.dtype.kind == "f" else ~v, values),
        jax.tree.map(jnp.asarray, values),
    )


def repeat(
    going: Callable[[Carry], Array],
    body: Callable[[Carry, Array], Carry],
    carry: Carry,
    unroll: int = 1,
) -> Carry:
    """A while loop. `body(carry, active)` must change arrays only by `put` under `active`.

    Scalars in the carry need no such care. An accelerator, which waits for the host at every test
    of the condition, takes `unroll` turns between them.
    """

    def advance(carry: Carry) -> Carry:
        for turn in range(1 if on_cpu() else unroll):
            active = going(carry) if turn else _unless_alone(going(carry))
            carry = _scalars_where(active, body(carry, active), carry)
        return carry

    return jax.lax.while_loop(lambda carry: in_any_lane(going(carry)), advance, carry)


def count_to(
    stop: Any, body: Callable[[Array, Carry, Array], Carry], carry: Carry, unroll: int = 1
) -> Carry:
    """`repeat` with `body(index, carry, active)`, for each index below `stop`."""
    return repeat(
        lambda loop: loop[0] < stop,
        lambda loop, active: (loop[0] + 1, body(*loop, active)),
        (jnp.int32(0), carry),
        unroll,
    )[1]


def _scalars_where(active: Array, new: Carry, old: Carry) -> Carry:
    return jax.tree.map(lambda a, b: a if jnp.ndim(a) else jnp.where(active, a, b), new, old)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it holds for any member."""
    return flag.any()


in_any_lane.def_vmap(lambda _, __, flag: (in_any_lane(flag), False))


@jax.custom_batching.custom_vmap
def _unless_alone(flag: Array) -> Array:
    """A loop's own condition. Outside `vmap` it is known to hold, so masking compiles away."""
    return jnp.ones_like(flag)


_unless_alone.def_vmap(lambda _, __, flag: (flag, True))


def divide(number: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` of an int32 that is not negative, which needs no corrections."""
    quotient = (number.astype(jnp.uint32) // np.uint32(divisor)).astype(jnp.int32)
    return quotient, number - quotient * divisor
