"""The Bellman equation of a fixed policy in plain JAX, for JAX to differentiate.

Batch axes become nested `vmap`s that leave shared arrays whole. So a shared dense table meets one
matrix product, and its cotangent is summed over members inside that product.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact.chunks import block_of
from jaxplan.exact.system import STOPPED
from jaxplan.operators.batching import Arrays, batch_shape, split_static
from jaxplan.operators.block import Block
from jaxplan.operators.lanes import LONGEST_UNROLLED, pick, total
from jaxplan.operators.rows import has_outcome_rewards


def own_batch(name: str, array: Array) -> tuple[int, ...]:
    """The batch axes of one of a job's arrays."""
    return batch_shape({name: array})


def over_members(function: Callable[[Arrays], Array], arrays: Arrays) -> Array:
    """`function` of each member, which it sees as a lane. The result has batch axes first."""
    batch, tiny = batch_shape(arrays), arrays["values"].shape[-1] <= LONGEST_UNROLLED
    arrays, static = split_static(arrays)
    counts = {name: math.prod(own_batch(name, array)) for name, array in arrays.items()}
    if tiny and not static and set(counts.values()) <= {1, math.prod(batch)}:
        # Only a row of such members fills a vector register.
        lanes = {
            name: jnp.moveaxis(a.reshape(counts[name], *a.shape[len(own_batch(name, a)) :]), 0, -1)
            for name, a in arrays.items()
        }
        result = jnp.moveaxis(function(lanes), -1, 0)
        result = jnp.broadcast_to(result, (math.prod(batch), *result.shape[1:]))
        return result.reshape(batch + result.shape[1:])

    kept, varies = {}, {}
    for name in arrays:
        own = own_batch(name, arrays[name])
        varies[name] = [False] * (len(batch) - len(own)) + [size != 1 for size in own]
        kept[name] = jnp.squeeze(arrays[name], [axis for axis, size in enumerate(own) if size == 1])

    def mapped(member: Arrays) -> Array:
        return function(static | {name: a[..., None] for name, a in member.items()})[..., 0]

    for axis, size in reversed(list(enumerate(batch))):
        axes = {name: 0 if flags[axis] else None for name, flags in varies.items()}
        mapped = jax.vmap(mapped, (axes,), axis_size=size)
    return mapped(kept)


def undiscounted(member: Arrays) -> Block:
    """The member's block at discount 1, which is the same for all who share the model."""
    model = {name: entry for name, entry in member.items() if name != "valid"}
    return block_of(model, jnp.ones(1, member["discount"].dtype))


def action_values(member: Arrays, paid: bool = True) -> Array:
    """`[A, S, L]`, the backup of the member's "values", with its rewards if `paid`.

    Each row is divided by its sum, as the constructors do. That is 1, but its derivative is not 0.
    """
    block, values = undiscounted(member), member["values"]
    mass = _one(block.expect(jnp.ones_like(values)) + block.leak)
    ahead, discount = block.expect(values) / mass, member["discount"]
    for length in reversed(ahead.shape[:2]):
        # Going backward a broadcast is a sum, and a short one is faster written out: see `lanes`.
        discount = jnp.stack([discount] * length) if length <= LONGEST_UNROLLED else discount[None]
    ahead *= discount
    if not paid:
        return ahead
    return ahead + (block.rewards / mass if has_outcome_rewards(member) else block.rewards)


def on_policy(member: Arrays, pairs: Array) -> Array:
    """`[S, L]`, the mean of `pairs` `[A, S, L]` under the member's policy."""
    if "policy" in member:
        return pick(pairs, member["policy"])
    weights = jnp.where(member.get("allowed", True), member["weights"], 0).swapaxes(0, 1)
    return total(weights * pairs) / _one(total(weights))


def step(member: Arrays) -> Array:
    """`discount * P @ values`, for the P of a `System`."""
    return jnp.where(member.get(STOPPED, False), 0, on_policy(member, action_values(member, False)))


@jax.custom_jvp
def _one(sums: Array) -> Array:
    """Sums that are known to be 1, so that only their derivative need be computed."""
    return jnp.ones_like(sums)


_one.defjvp(lambda primals, tangents: (_one(*primals), tangents[0]))
