"""The linear system behind a derivative: `x = rhs + discount * P @ x`, or its transpose.

P is the chain of the job's policy.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxplan.exact.chunks import block_of
from jaxplan.operators.batching import Arrays, ranked
from jaxplan.operators.block import Block
from jaxplan.operators.lanes import every, largest, total

RHS = ranked("rhs", 1)
# The states whose rows are left out of P.
STOPPED = ranked("stopped", 1)

# A state whose stake is below this share of the largest is solved only as well as one that has it.
_LEAST_STAKE = 1e-11


def stopped_block(arrays: Arrays) -> Block:
    """The block of a chunk's model, without the rows of `STOPPED`."""
    block = block_of(arrays)
    if STOPPED not in arrays:
        return block
    stopped = arrays[STOPPED]
    return block.replace(
        factor=jnp.where(stopped, 0, block.factor), leak=jnp.where(stopped, 1, block.leak)
    )


class System(NamedTuple):
    """A right-hand side scaled to about 1. `scale` is NaN if it was not finite."""

    rhs: Array
    scale: Array
    leak: Array
    rtol: Array
    transposed: bool

    @classmethod
    def build(cls, arrays: Arrays, leak: Array, transposed: bool) -> "System":
        rhs, limits = arrays[RHS], jnp.finfo(arrays[RHS].dtype)
        finite = every(jnp.isfinite(rhs))
        scale = jnp.clip(largest(abs(rhs)), limits.tiny, 1 / limits.tiny)
        rtol = jnp.clip(arrays["rtol"], 64 * limits.eps, 0.01)
        rhs = jnp.where(finite, rhs / scale, 0)
        return cls(rhs, jnp.where(finite, scale, jnp.nan), leak, rtol, transposed)

    def tolerance(self, solution: Array) -> Array:
        """The residual that is enough in each state."""
        size = abs(solution)
        if self.transposed:
            # What ends in all states together is at most what was put in.
            size *= total(abs(self.rhs)) / (total(size) + _LEAST_STAKE)
        else:
            size *= self.leak
        return self.rtol / 2 * (abs(self.rhs) + size + _LEAST_STAKE)
