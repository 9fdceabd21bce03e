"""What a soft solution must meet, and the bounds that show that it does."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxplan.exact import soft_limits
from jaxplan.exact.derivatives import TEMPERATURE
from jaxplan.exact.soft_iteration import Iterate, soften
from jaxplan.operators.batching import Arrays
from jaxplan.operators.block import Block, finite_part
from jaxplan.operators.lanes import every, largest, smallest, some

# Covers the rounding in computing a bound itself.
_HEADROOM = 1e-3


class Goal(NamedTuple):
    """A block that is ready to solve, and what is asked of its solution."""

    block: Block
    temperature: Array
    rtol: Array
    atol: Array

    @classmethod
    def build(cls, block: Block, arrays: Arrays) -> "Goal":
        """The goal of a chunk's `arrays`. A terminal state pays no bonus."""
        temperature = jnp.where(arrays.get("valid", True), arrays[TEMPERATURE], 1)
        if "terminal" in arrays:
            block = soft_limits.stopped(block, arrays["terminal"])
        return cls(block, temperature, arrays["rtol"], arrays["atol"])

    @property
    def stakes(self) -> Array:
        """`[A, S, L]`, what each step adds to the scale."""
        return self.block.size + self.temperature * jnp.log(soft_limits.choices(self.block))

    @property
    def share(self) -> Array:
        """`[L]`, the part of `rtol` that the residuals may use up."""
        return jnp.minimum(self.rtol, 0.1) / 8

    def least(self, pairs: Array) -> Array:
        """The least of `pairs` over each state's allowed actions."""
        return smallest(jnp.where(self.block.allowed, pairs, jnp.inf))

    def tolerance(self, most: Array | float = jnp.inf) -> Array:
        """The residual that is enough, if no stake counts for more than `most`."""
        stake = jnp.minimum(self.least(self.stakes), most)
        return self.share * stake + self.atol / 8 * self.least(self.block.leak)


class Bounds(NamedTuple):
    """How far the truth can be above and below the values, and a lower bound on the scale."""

    above: Array
    below: Array
    scale: Array

    @property
    def error(self) -> Array:
        """`[S, L]`, each state's error bound."""
        return jnp.maximum(self.above, self.below) * (1 + _HEADROOM)

    def suffice(self, goal: Goal, values: Array) -> Array:
        """`[L]`, whether every state is within its tolerance."""
        scale = jnp.fmax(self.scale, abs(values) - self.error)
        return every(self.error <= goal.atol + goal.rtol * scale)


def first_bounds(goal: Goal, found: Iterate, exact: Any) -> Bounds:
    """The bounds that need no further solve, from moving all values by the same amount."""
    block, soft = goal.block, found.soft

    def shift(side: int) -> Array:
        moved = soften(found.advantages + side * found.error, goal.temperature)
        excess = side * moved.maximum + moved.rounding
        bound = largest(jnp.where(excess <= 0, 0, excess / goal.least(block.leak)))
        endless = some(goal.least(block.leak) == 0)
        bound = jnp.where(endless | jnp.isnan(bound), jnp.inf, bound)
        return jnp.where(exact, 0, bound + abs(found.values[1]))

    stake, leak = soft.mean(goal.stakes), soft.mean(block.leak)
    return Bounds(shift(1), shift(-1), stake + (1 - leak) * finite_part(smallest(stake / leak)))
