"""What the exact planners' kernels make of a job's arrays."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxplan.operators.batching import Arrays, batch_shape
from jaxplan.operators.block import Block
from jaxplan.operators.lanes import some
from jaxplan.operators.layout import Layout, choose_layout


def layout_of(arrays: Arrays, products: bool = False) -> Layout:
    """The layout for a job. `products` says that its kernel needs only `Block.expect`."""
    layout = choose_layout(arrays, math.prod(batch_shape(arrays)), products)
    policies = tuple(name for name in ("policy", "weights") if name in arrays)
    return dataclasses.replace(layout, shared=layout.shared + policies) if layout.shared else layout


def block_of(arrays: Arrays, discount: Array | None = None) -> Block:
    """The block of a chunk's model. At discount 0, an invalid member's work is trivial."""
    discount = arrays["discount"] if discount is None else discount
    return Block.build(arrays, jnp.where(arrays.get("valid", True), discount, 0))


def under_policy(block: Block, arrays: Arrays) -> Block:
    """`block` with the job's policy as its only action, if the job has one."""
    if "weights" in arrays:
        weights = arrays["weights"].swapaxes(0, 1)
        # The checks empty a bad row that they let pass, as in a terminal state.
        return block.mix(jnp.where(some(weights > 0), weights, 1 / len(weights)))
    return block.follow(arrays["policy"]) if "policy" in arrays else block


def start_values(block: Block, arrays: Arrays) -> Array:
    """The job's values `[S, L]`, or zeros. A terminal state is worth 0 whatever they say."""
    # The compiler would take seconds to work through a million zeros that it knew in advance.
    values = arrays.get("values", 0 * arrays["discount"])
    return jnp.broadcast_to(jnp.where(arrays.get("terminal", False), 0, values), block.shape[1:])
