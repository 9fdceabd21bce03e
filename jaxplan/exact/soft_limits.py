"""The soft problem's states that need no solving: those worth exactly 0, and those not finite.

At discount 1 a loop earns its entropy as well as its rewards. So a loop of zero rewards is worth
+inf if there is any choice on it, since the longer a policy puts off leaving, the more it earns.
"""

import jax.numpy as jnp
from jax import Array

from jaxplan.exact.soft_iteration import soften
from jaxplan.operators.block import Block
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import chosen, some, total
from jaxplan.operators.reach import can_reach, can_stay, fixed_point, head_for


def choices(block: Block) -> Array:
    """`[S, L]`, how many actions each state allows."""
    return total(jnp.broadcast_to(block.allowed, block.shape).astype(block.rewards.dtype))


def stopped(block: Block, states: Array) -> Block:
    """`block` with one action in each of `states`, which ends the episode for nothing."""
    rewards, size, factor = (
        jnp.where(states, 0, array) for array in (block.rewards, block.size, block.factor)
    )
    first = chosen(jnp.zeros(states.shape, jnp.int32), block.shape[0])
    return block.replace(
        rewards=rewards,
        size=size,
        factor=factor,
        leak=jnp.where(states, 1, block.leak),
        allowed=jnp.where(states, first, block.allowed),
    )


def inert_states(block: Block) -> Array:
    """The states that lead to no reward and no choice. They are worth exactly 0."""
    paid = jnp.where(block.leak == 0, block.rewards != 0, block.size > 0)
    return ~can_reach(block, some(block.allowed & paid) | (choices(block) > 1))


def sort_states(block: Block, temperature: Array, values: Array) -> tuple[Array, Array]:
    """Sorts the states, given `values` at a discount near 1.

    A loop is proved to gain if a backup within it raises all of its values, and to lose if that
    lowers them. A state that can surely end is left as finite unless a gain is proved.

    Returns:
        `[S, L]`, 0 where the value is finite and the value where it is not, and `[A, S, L]`, the
        pairs that run no risk of losing for ever.
    """
    advantages, error = block.advantages((values, 0 * values))

    def trend(pairs: Array, side: int) -> Array:
        soft = soften(jnp.where(pairs, advantages + side * error, -jnp.inf), temperature)
        return soft.maximum + side * soft.rounding

    lasting = can_stay(block, block.allowed & (block.leak == 0))
    rising = fixed_point(
        lambda pairs: pairs & (trend(pairs, -1) > 0) & ~block.touches(~some(pairs)), lasting
    )
    free = can_stay(block, lasting & (block.rewards == 0))
    exits = (block.leak > 0) | some(rising | free)
    safe, pairs, _ = head_for(block, block.allowed, exits, greedy(advantages), True)
    careful = block.replace(allowed=pairs & safe)
    dithering = can_stay(block, free & careful.allowed & ~inert_states(careful))
    infinite = safe & can_reach(careful, some(rising | dithering))
    hopeful = can_reach(block, infinite | (~safe & some(lasting) & ~(trend(lasting, 1) < 0)))
    limits = jnp.where(safe, 0, jnp.where(hopeful, jnp.nan, -jnp.inf))
    return jnp.where(infinite, jnp.inf, limits).astype(values.dtype), careful.allowed
