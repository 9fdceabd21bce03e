"""The balance of flow through each state of a chain, which is the residual of a count of visits."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.block import Block
from jaxplan.operators.computed import Computed
from jaxplan.operators.lanes import largest
from jaxplan.operators.linear import push


def net_outflow(chain: Block, visits: Array) -> Array:
    """What leaves each state less what enters it, without making or losing flow by rounding.

    Flow that rounding made would be multiplied by the length of an episode. So each flow is split
    into a whole number of quanta, which add up exactly, and a remainder that is too small to hurt.
    """
    flows = chain.table.scaled(chain.factor[0] * visits)
    exponent = jnp.frexp(largest(abs(visits)))[1] - jnp.finfo(visits.dtype).nmant + 8
    quantum = jnp.ldexp(
        jnp.ones((), visits.dtype), jnp.maximum(exponent, jnp.finfo(visits.dtype).minexp)
    )
    ones = jnp.ones_like(visits)

    def split(flow: Array) -> tuple[Array, Array]:
        exact = jax.lax.reduce_precision(flow, *_bits(visits))
        whole = jnp.round(exact / quantum) * quantum
        return whole, exact - whole

    def net(part: int) -> Array:
        table = flows.rewritten(lambda flow, *_: split(flow)[part], None)
        return table.expect(ones)[0] - push(table)(ones)

    def book(nets: tuple, flow: Array, states: Array, successors: Array) -> tuple:
        parts = zip(nets, split(flow[..., None]), strict=True)
        return tuple(net.at[states].add(part).at[successors].add(-part) for net, part in parts)

    # A function need not round alike twice, so both ends of its flows are booked in one pass.
    once = isinstance(flows, Computed) and flows.accumulate(book, (0 * ones, 0 * ones))
    whole, remainder = once or (net(0), net(1))
    return whole + remainder + chain.leak[0] * visits


def _bits(array: Array) -> tuple[int, int]:
    return jnp.finfo(array.dtype).nexp, jnp.finfo(array.dtype).nmant
