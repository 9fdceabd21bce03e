"""Splits a model into its maximal end components.

An end component is a set of pairs that never leads out of its states, and in which each state can
reach every other. In the long run, every episode that has not ended keeps to one. With a single
action they are the recurrent classes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.bits import random_words
from jaxplan.operators.block import Block
from jaxplan.operators.reach import can_stay
from jaxplan.operators.recurrence import highest_reachable, reached_from, state_numbers


class Components(NamedTuple):
    """The maximal end components of a block.

    Attributes:
        heads: `[S, L]`, the state that stands for each state's component. A state that is in no
            component stands for itself.
        inside: `[A, S, L]`, the pairs that keep to their component.
    """

    heads: Array
    inside: Array

    def at_head(self, values: Any) -> Any:
        """Each state's head's entry, in a pytree of `[S, L]`."""
        return jax.tree.map(lambda array: jnp.take_along_axis(array, self.heads, 0), values)

    def largest(self, values: Array) -> Array:
        """For each state, the largest of the `values` in its component."""
        values = jnp.broadcast_to(values, self.heads.shape)
        return self.at_head(values.at[self.heads, jnp.arange(values.shape[1])].max(values))

    def total(self, values: Array) -> Array:
        """For each state, the sum of the `values` in its component, none of them negative."""
        # A scatter adds one term at a time. Whole quanta add up exactly, and leave little over.
        quantum = 2 * jnp.finfo(values.dtype).eps * self._sum(values)
        quantum = jnp.ldexp(jnp.ones_like(values), jnp.frexp(quantum)[1])
        whole = jnp.round(values / quantum) * quantum
        return self._sum(whole) + self._sum(values - whole)

    def _sum(self, values: Array) -> Array:
        lanes = jnp.arange(values.shape[1])
        return self.at_head(jnp.zeros_like(values).at[self.heads, lanes].add(values))


def end_components(block: Block) -> Components:
    """The components that the allowed pairs form. The block's discount must be 1.

    The states of a component agree on the highest-ranked state that they can reach, and on whether
    it can reach them. So pairs that lead to a state that disagrees are dropped, until none does.
    """
    states = state_numbers(block)
    lasting = jnp.broadcast_to(block.allowed & (block.leak == 0), block.shape)
    # Pairs that stay put are set aside, so that `can_stay` peels a corridor of them in one go.
    moving = lasting & _crosses(block, states)
    # With the states' own order as ranks, a one-way street would lose one component in a round.
    noise = random_words(np.zeros(2, np.uint32), states[:, 0], 0)[0]  # type: ignore[arg-type]
    order = jnp.argsort(noise).astype(jnp.int32)
    ranks = states.at[order].set(states)

    def split(state: tuple) -> tuple:
        pairs = can_stay(block, state[0])
        labels = highest_reachable(block.replace(allowed=pairs), ranks)
        pairs_left = pairs & ~_crosses(block, labels)
        any_pair = block.mix(pairs_left.astype(block.rewards.dtype))
        reached = reached_from(any_pair, labels == ranks, pairs_left.any())
        pairs_left &= ~_crosses(block, reached)
        return pairs_left, labels, (pairs_left != pairs).any()

    pairs, labels, _ = jax.lax.while_loop(lambda state: state[2], split, (moving, ranks, True))
    return Components(order[labels], pairs | (lasting & ~moving))


def _crosses(block: Block, labels: Array) -> Array:
    """Whether each pair can lead to a state with another label."""
    return block.table.fold(lambda p, there, here: p * (there != here), labels, labels) > 0
