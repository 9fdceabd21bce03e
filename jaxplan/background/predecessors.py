"""For each state, a linked list of the slots of a learned model that lead to it.

The lists share one array of links, in which -1 ends a list. Entry s heads the list of state s, and
entry `S + slot * S * A + pair` follows that slot. So more slots only lengthen the array.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxplan.background.learned_model import Change, LearnedModel, Transition
from jaxplan.operators.in_place import Carry, Flag, divide, get, put, repeat, settled


def no_links(states: int, actions: int, slots: int) -> Array:
    """Empty lists."""
    return jnp.full(states + slots * states * actions, -1, jnp.int32)


def relink(
    links: Array, model: LearnedModel, step: Transition, change: Change, active: Flag
) -> Array:
    """`links` after `step` was recorded in `model`."""
    states, actions, _ = model.counts.shape
    link = states + (change.slot * states + step.state) * actions + step.action
    moved = active & (change.before != change.after)
    leaves, joins = moved & (change.before >= 0), moved & (change.after >= 0)
    previous = repeat(
        lambda at: leaves & (get(links, at) != link), lambda at, _: get(links, at), change.before
    )
    places = jnp.stack([previous, link, change.after])
    targets = jnp.stack([get(links, link), get(links, change.after), link])

    # XLA would fuse writes that follow each other directly into a pass over the whole array.
    def write(loop: tuple, active: Array) -> tuple:
        i, links = loop
        return i + 1, put(links, get(places, i), get(targets, i), active)

    first, last = jnp.int32(~leaves), 2 * jnp.int32(joins)
    first, places, targets = settled((first, places, targets))
    return repeat(lambda loop: loop[0] <= last, write, (first, links))[1]


def for_predecessors(
    links: Array,
    model: LearnedModel,
    state: Array,
    visit: Callable[[Array, Array, Carry, Array], Carry],
    carry: Carry,
    active: Flag,
) -> Carry:
    """Applies `visit(state, action, carry, active)` to each pair predicted to lead to `state`."""
    states, actions, _ = model.counts.shape

    def advance(loop: tuple, active: Array) -> tuple:
        link, carry = loop
        rest, action = divide(link - states, actions)
        slot, source = divide(rest, states)
        predicted = get(model.counts, source, action, slot) > 0
        return get(links, link), visit(source, action, carry, active & predicted)

    return repeat(lambda loop: active & (loop[0] >= 0), advance, (get(links, state), carry))[1]
