"""Which states can reach which. Masks of states are `[S, L]` and masks of pairs `[A, S, L]`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.block import Block
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import chosen, some


def fixed_point(step: Callable[[Array], Array], start: Array, needed: Array | bool = True) -> Array:
    """Applies `step` until nothing changes, or not at all unless `needed`."""

    def body(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = step(state[0])
        return new, (new != state[0]).any()

    return jax.lax.while_loop(lambda state: state[1], body, (start, jnp.asarray(needed)))[0]


def can_reach(block: Block, targets: Array) -> Array:
    """The states from which allowed actions can lead to `targets`, those included."""
    targets = jnp.broadcast_to(targets, block.shape[1:])
    return fixed_point(
        lambda reached: reached | some(block.allowed & block.touches(reached)),
        targets,
        ~targets.all() & targets.any(),
    )


def can_stay(block: Block, usable: Array) -> Array:
    """The `usable` pairs after which it is certain that usable pairs can be taken for ever."""
    usable = jnp.broadcast_to(usable, block.shape)
    return fixed_point(lambda pairs: pairs & ~block.touches(~some(pairs)), usable, usable.any())


def head_for(
    block: Block, usable: Array, exits: Array, policy: Array, safely: Array | bool
) -> tuple[Array, Array, Array]:
    """Finds a way to the pairs `exits` through `usable` pairs, keeping to `policy` where it can.

    Args:
        block: the models.
        usable: the pairs that may be taken.
        exits: the pairs to reach.
        policy: the preferred actions.
        safely: whether the way must be certain, and not just possible.

    Returns:
        The states that have a way, the pairs left usable, and a policy that takes the way.
    """
    preferred = chosen(policy, block.shape[0])
    nowhere = jnp.zeros(block.shape[1:], bool)

    def search(state: tuple) -> tuple:
        reached, usable, way, _ = state
        nearer = usable & (exits | block.touches(reached)) & ~reached
        keeping = some(nearer & preferred)
        found = jnp.where(some(keeping), keeping, some(nearer))
        way = jnp.where(found & ~keeping, greedy(nearer.astype(jnp.float32)), way)
        return reached | found, usable, way, found.any()

    def attempt(state: tuple) -> tuple:
        start = (nowhere, state[1], policy, jnp.asarray(True))
        reached, usable, way, _ = jax.lax.while_loop(lambda state: state[3], search, start)
        risky = usable & block.touches(~reached) & reached & safely
        return reached, usable & ~risky, way, risky.any()

    start = (nowhere, jnp.broadcast_to(usable, block.shape), policy, jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state[3], attempt, start)[:3]
