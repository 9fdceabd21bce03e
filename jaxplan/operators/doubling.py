"""Solves `x = rhs + moves @ x` where each state has one successor, by doubling the steps.

After n doublings a step covers 2^n moves, so a cycle or a long path costs only its logarithm.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.operators.tables import Lists

_MOST_DOUBLINGS = 128


def solve_by_doubling(table: Lists, leak: Array, rhs: Array, thorough: ArrayLike) -> Array:
    """`x` `[S, L]` for a discounted `table` `[1, 1, S, L]`. Unless `thorough`, four sweeps."""
    assert table.successors is not None

    def double(state: tuple) -> tuple:
        count, x, weight, leak, successor = state
        step = Lists(weight[None, None], successor[None, None])
        ahead = step.fold(lambda _, there, __: there, (x, weight, leak, successor))
        x_ahead, weight_ahead, leak_ahead, beyond = (array[0] for array in ahead)
        leak += weight * leak_ahead
        # A weight near 1 follows from the leak, which a product would round away.
        further = jnp.where(leak < 0.5, 1 - leak, weight * weight_ahead)
        return count + 1, x + weight * x_ahead, further, leak, beyond

    def unfinished(state: tuple) -> Array:
        matters = (state[2] > jnp.finfo(rhs.dtype).tiny).any()
        return matters & (state[0] < jnp.where(thorough, _MOST_DOUBLINGS, 2))

    arrays = jnp.broadcast_arrays(rhs, table.probabilities[0, 0], leak, table.successors[0, 0])
    return jax.lax.while_loop(unfinished, double, (jnp.int32(0), *arrays))[1]
