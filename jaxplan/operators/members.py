"""Makes a kernel for the scheduler out of a function that is written for one member."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxplan.operators.batching import Arrays, split_static
from jaxplan.operators.single_kernel import single_kernel


def over_lanes(
    member: Callable[[Arrays], Arrays], arrays: Arrays, sequential: bool = False
) -> Arrays:
    """`member` of each lane of `arrays`, with lanes last.

    Lanes run side by side under `vmap`. If `sequential`, they run in turn where `single_kernel` can
    compile `member`, which must then return a "status".
    """
    arrays, static = split_static(arrays)

    def function(own: Arrays) -> Arrays:
        return member(own | static)

    first = {name: array[..., 0] for name, array in arrays.items()}
    own = {name: array for name, array in arrays.items() if array.shape[-1] > 1}
    if sequential and (kernel := single_kernel(function, first)):
        lanes = max(array.shape[-1] for array in arrays.values())
        rows = {name: jnp.moveaxis(array, -1, 0) for name, array in own.items()}
        results = jax.lax.scan(lambda _, lane: (None, kernel(first | lane)), None, rows, lanes)[1]
        return {name: jnp.moveaxis(array, 0, -1) for name, array in results.items()}
    if own:
        return jax.vmap(lambda lane: function(first | lane), -1, -1)(own)
    return {name: array[..., None] for name, array in function(first).items()}
