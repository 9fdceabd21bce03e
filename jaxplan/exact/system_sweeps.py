"""Solves a `System` on a dense table by sweeps, if its chain mixes fast."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact.chunks import under_policy
from jaxplan.exact.system import System, stopped_block
from jaxplan.operators.batching import Arrays
from jaxplan.operators.lanes import every, largest, pick, total, where_lanes
from jaxplan.operators.tables import Matrix

Step = Callable[[Array], Array]


class _Sweeps(NamedTuple):
    # The solution is offset + relative, so that its common part meets no rounding in a step.
    offset: Array
    relative: Array
    residual: Array
    size: Array
    met: Array
    active: Array


def by_sweeps(arrays: Arrays, transposed: bool) -> Arrays:
    """Sweeps for as long as they gain fast.

    On a chain that mixes fast, one mode is slow and it need not be waited for: a constant added to
    all states, or in the transpose the total mass, which is known since all that enters must end.
    """
    leak, step = _step(arrays, transposed)
    system = System.build(arrays, leak, transposed)
    rhs, eps = system.rhs, jnp.finfo(system.rhs.dtype).eps
    leak = jnp.broadcast_to(leak, rhs.shape)
    # Sweeps between checks. Larger tables mix faster, and a check costs them less.
    count = 5 if len(rhs) < 256 else 2

    def share(amount: Array, among: Array) -> Array:
        return jnp.where(among > 0, amount / among, 0)

    def advance(state: _Sweeps) -> _Sweeps:
        offset, relative, residual = state[:3]
        change = residual
        if transposed:
            shape = abs(relative) + abs(residual)
            change += shape * share(total(rhs - leak * (relative + change)), total(leak * shape))
        relative += jax.lax.fori_loop(0, count, lambda _, x: residual + step(x), change)
        if not transposed:
            middle = total(relative) / len(rhs)
            offset, relative = offset + middle, relative - middle
        residual = (rhs - leak * offset) + (step(relative) - relative)
        if not transposed:
            shift = share(total(residual), total(leak))
            offset, residual = offset + shift, residual - leak * shift

        beyond, noise = abs(residual) - system.tolerance(offset + relative), eps * abs(relative)
        if transposed:
            # No float does better than its own rounding, which is harmless if it makes no mass.
            met = every(beyond <= 16 * noise) & (total(jnp.maximum(beyond, 0) - 2 * noise) <= 0)
            met &= abs(total(rhs - leak * relative)) <= system.rtol / 2 * total(abs(rhs))
        else:
            met = every(beyond + 4 * noise <= 0)
        size = largest(abs(residual))
        moved = _Sweeps(offset, relative, residual, size, met, ~met & (size < 0.3 * state.size))
        return where_lanes(state.active, moved, state)

    met, zero = every(rhs == 0), 0 * rhs[0]
    start = _Sweeps(zero, 0 * rhs, rhs, zero + jnp.inf, met, ~met)
    state = jax.lax.while_loop(lambda state: state.active.any(), advance, start)
    return {"solution": (state.offset + state.relative) * system.scale, "met": state.met}


def _step(arrays: Arrays, transposed: bool) -> tuple[Array, Step]:
    """The policy's leak, and the product with its chain.

    Lanes that share a table but not a policy take one product over all actions. Along a sweep of a
    parameter they seldom use more than two actions in a state, and then those rows are enough.
    """
    block = stopped_block(arrays)
    policy = arrays["weights" if "weights" in arrays else "policy"]

    def directed(step: Step) -> Step:
        return (lambda x: jax.vjp(step, x)[1](x)[0]) if transposed else step

    if not isinstance(block.table, Matrix) or policy.shape[-1] == 1:
        chain = under_policy(block, arrays)
        return chain.leak[0], directed(lambda x: chain.expect(x)[0])

    def average(pairs: Array) -> Array:
        return total(policy.swapaxes(0, 1) * pairs) if "weights" in arrays else pick(pairs, policy)

    by_all = directed(lambda x: average(block.expect(x)))
    if "weights" in arrays or block.shape[0] <= 2:
        return average(block.leak), by_all

    low, high = policy.min(1, keepdims=True), policy.max(1, keepdims=True)
    first, last = block.table.follow(low), block.table.follow(high)
    by_two = directed(
        lambda x: (block.factor * jnp.where(policy == low, first.expect(x), last.expect(x)))[0]
    )
    few = ((policy == low) | (policy == high)).all()
    return average(block.leak), lambda x: jax.lax.cond(few, by_two, by_all, x)
