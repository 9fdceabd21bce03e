"""Iterates until one gain is bracketed for all states. Most problems end here.

Whatever the relative values h, and with `advantage = r + P h - h`, in every state

    min(advantage over the policy's pairs)  <=  the policy's gain
      <=  the optimal gain  <=  max(advantage over all pairs).

Each round solves a discounted problem whose rewards are those advantages, and adds its values to
h. With a discount of `1 - fade`, that shrinks the bracket by about `fade` times the number of steps
that the chain takes to mix. The discount is never 1, so periodic chains and policies with several
recurrent classes need no care, and it is no part of the answer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact import methods
from jaxplan.exact.bracket import bracket
from jaxplan.operators.block import Block, add_exactly, finite_part
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import largest, pick, smallest, some, where_lanes
from jaxplan.operators.linear import is_direct
from jaxplan.operators.problem import NO_LIMIT

# Iterative solves take longer the smaller the fade, so theirs shrinks only while it must.
FIRST_FADE = 1e-3
FADE_STEP = 1 / 16
_TELLING_FADE = 1e-4
# Covers the rounding in computing a bound itself.
HEADROOM = 1 + 1e-3


class CommonGain(NamedTuple):
    """Where the iteration ended. Arrays are `[S, L]` or `[L]`."""

    gain: Array
    values: tuple[Array, Array]
    policy: Array
    error_bound: Array
    iterations: Array
    converged: Array


def faded(block: Block, advantages: Array, fade: Array) -> Block:
    """`block` at the discount `1 - fade`, with `advantages` as its rewards."""
    rewards = finite_part(advantages)
    return block.replace(
        rewards=rewards,
        size=abs(rewards),
        leak=block.leak + fade * block.factor,
        factor=(1 - fade) * block.factor,
    )


def middle(lower: Array, upper: Array, unit: float) -> tuple[Array, Array]:
    """The middle of an interval, and a radius that covers it in spite of rounding."""
    centre = lower / 2 + upper / 2
    return centre, (abs(upper / 2 - lower / 2) + 4 * unit * abs(centre)) * HEADROOM


def common_gain(block: Block, rtol: Array, atol: Array) -> CommonGain:
    """Brackets the gain. Where episodes can end it only finds a good policy to start from."""
    _, states, lanes = block.shape
    dtype, unit = block.rewards.dtype, block.unit
    counted = block.with_counted_roundings() if dtype == jnp.float32 else block
    ends = jnp.broadcast_to(some(some(block.allowed & (block.leak > 0))), lanes)
    least_fade = 1e-9 if dtype == jnp.float64 else 1e-5
    first_fade = jnp.where(ends, 1e-4, least_fade if is_direct(block) else FIRST_FADE)

    def body(state: tuple) -> tuple:
        old, fade, rounds, active = state
        advantages, error = counted.advantages(old.values)
        policy = greedy(advantages, pick(error, greedy(advantages)))
        lower = smallest(pick(advantages - error, policy))
        gain, bound = middle(lower, largest(largest(advantages + error)), unit)
        scale = jnp.maximum(abs(gain) - bound, smallest(pick(block.size, policy)))
        tolerance = atol + rtol * scale
        converged = (bound <= tolerance) & ~ends

        slow = ~(bound < old.error_bound / 8)
        # A bracket that even a small fade leaves as it was is most likely round different gains.
        stuck = (fade < _TELLING_FADE) & ~(bound < 0.97 * old.error_bound)
        hopeful = (bound < old.error_bound / 2) | ((fade > least_fade) & ~stuck)
        # A bracket that is mostly rounding cannot shrink here.
        hopeful &= largest(pick(error, policy)) < bound / 2
        active &= ~converged & jnp.where(ends, rounds == 0, hopeful | (rounds == 0))
        fade = jnp.where(slow, jnp.maximum(fade * FADE_STEP, least_fade), fade)

        def step() -> tuple[tuple[Array, Array], Array]:
            result = bracket(
                faded(block, advantages - jnp.where(ends, 0, gain), fade),
                methods.fastest,
                jnp.broadcast_to(0 * fade, (states, lanes)),
                None,
                rtol=0 * rtol,
                atol=jnp.where(ends, 0, _enough(block, bound, tolerance)) / fade,
                max_iterations=jnp.where(active, NO_LIMIT, 0),
                sweeps=jnp.int32(1),
            )
            change = result.values - jnp.where(ends, 0, largest(result.values))
            moved = add_exactly(old.values, change)
            return where_lanes(active, moved, old.values), old.iterations + result.iterations

        values, iterations = jax.lax.cond(active.any(), step, lambda: (old.values, old.iterations))
        new = CommonGain(gain, values, policy, bound, iterations, converged)
        return new, fade, rounds + 1, active

    zeros = jnp.broadcast_to(0 * rtol, (states, lanes))
    unknown, no = jnp.full(lanes, jnp.inf, dtype), jnp.zeros(lanes, bool)
    blank = CommonGain(
        unknown, (zeros, zeros), zeros.astype(jnp.int32), unknown, no.astype(jnp.int32), no
    )
    start = (blank, first_fade.astype(dtype), 0, ~no)
    return jax.lax.while_loop(lambda state: state[3].any(), body, start)[0]


def _enough(block: Block, bound: Array, tolerance: Array) -> Array:
    """The bracket to aim for in one round: little more than its fade lets it keep."""
    return jnp.maximum(tolerance / 8, bound * (1e-4 if is_direct(block) else 1e-2))
