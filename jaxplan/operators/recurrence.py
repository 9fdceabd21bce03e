"""Where states lead in the long run. Each search is skipped unless it is `needed`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.block import Block
from jaxplan.operators.lanes import largest
from jaxplan.operators.linear import push
from jaxplan.operators.reach import can_reach, fixed_point


def state_numbers(block: Block) -> Array:
    """`[S, L]`, each state's index."""
    return jax.lax.broadcasted_iota(jnp.int32, block.shape[1:], 0)


def highest_reachable(block: Block, values: Array, needed: Array | bool = True) -> Array:
    """The highest of `values` that allowed actions can lead to from each state, or its own."""
    # `fold` takes the largest only of terms that are not negative.
    floating = jnp.issubdtype(values.dtype, jnp.floating)
    ordered = jnp.sort(values, 0)
    search = jax.vmap(jnp.searchsorted, 1, 1)
    ranks = search(ordered, values).astype(jnp.int32) if floating else values

    def spread(ranks: Array) -> Array:
        ahead = block.table.fold(
            lambda p, there, _: jnp.where(p > 0, there, 0), ranks, combine=jnp.maximum
        )
        return jnp.maximum(ranks, largest(jnp.where(block.allowed & (block.factor > 0), ahead, 0)))

    ranks = fixed_point(spread, ranks, needed)
    return jnp.take_along_axis(ordered, ranks, 0) if floating else ranks


def reached_from(chain: Block, sources: Array, needed: Array) -> Array:
    """The states that a block with one action can reach from `sources`, those included."""
    move, dtype = push(chain), chain.rewards.dtype
    return fixed_point(lambda at: at | (move(at.astype(dtype)) > 0), sources, needed)


def recurrent_states(chain: Block) -> Array:
    """The states that are sure to be visited again and again once they are reached.

    Label each state with the highest state that it can reach. A state heads a recurrent class if it
    is its own label, and the label of every state that it can reach.
    """
    size, states = chain.shape[1], state_numbers(chain)
    trapped = ~can_reach(chain, chain.leak[0] > 0)
    labels = highest_reachable(chain, states, trapped.any())
    lowest = size - highest_reachable(chain, size - labels, trapped.any())
    heads = trapped & (labels == states) & (lowest == states)
    return reached_from(chain, heads, heads.any())
