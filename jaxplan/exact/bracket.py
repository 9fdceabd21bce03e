"""Iterates until the true values are bracketed closely enough. Most problems end here.

Write the advantage of a pair as its action value less its state's value v, and its leak as
`1 - discount * (chance of going on)`. Then, in every state,

    v + min(advantage / leak over the policy's pairs)  <=  what the policy earns
      <=  the optimal value  <=  v + max(advantage / leak over all pairs).

This bracket is equally wide everywhere. So it settles a problem only if that width is within the
tolerance of the state with the least at stake, and `certify` takes over where it is not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.exact import methods
from jaxplan.exact.methods import Method, Progress
from jaxplan.operators.block import Block
from jaxplan.operators.greedy import action_gap, greedy
from jaxplan.operators.lanes import every, largest, pick, smallest, some, where_lanes


class Bracket(NamedTuple):
    """Where the iteration ended. Arrays are `[S, L]` or `[L]`."""

    values: Array
    policy: Array
    action_gap: Array
    error_bound: Array
    iterations: Array
    converged: Array


class _Iterate(NamedTuple):
    # The values are offset + relative, so that their common part meets no rounding in a backup.
    offset: Array
    relative: Array
    radius: Array


class _View(NamedTuple):
    advantages: Array
    policy: Array
    shift: Array
    bound: Array
    converged: Array


class _State(NamedTuple):
    iterate: _Iterate
    view: _View
    iterations: Array
    slow: Array
    active: Array


def bracket(
    block: Block,
    method: Method,
    values: Array,
    first_policy: Array | None,
    *,
    rtol: Array,
    atol: Array,
    max_iterations: Array,
    sweeps: Array,
) -> Bracket:
    """Runs `method` from `values`, in lanes whose allowed pairs all have a positive leak."""
    lanes = block.shape[-1]
    rounding = block.unit * (block.roundings + block.table.product_depth)
    horizon = 1 / block.leak
    least_leak = smallest(smallest(jnp.where(block.allowed, block.leak, 1)))
    uniform = least_leak == largest(largest(jnp.where(block.allowed, block.leak, 0)))
    inert = _inert_states(block)
    keeps_actions = method is methods.policy_iteration
    # Backups alone reach any tolerance in this many steps, so more would show that we are stuck.
    patience = 100 + 80 / least_leak
    if keeps_actions or method is methods.fastest:
        patience = jnp.minimum(patience, 1000 + 4 * block.shape[1])

    def body(state: _State) -> _State:
        offset, relative, radius = state.iterate
        advantages = block.mask(
            (block.rewards - block.leak * offset) + (block.expect(relative) - relative)
        )
        noise = 4 * block.unit * (radius + least_leak * abs(offset))
        incumbent = state.view.policy
        first = state.iterations == 0
        policy = greedy(advantages, noise, incumbent if keeps_actions else None)
        if first_policy is not None:
            policy = jnp.where(first, first_policy, policy)

        own, size, steps = (pick(a, policy) for a in (advantages, block.size, horizon))
        blur = rounding * (size + radius)
        upper = largest(largest((advantages + rounding * (block.size + radius)) * horizon))
        lower = smallest((own - blur) * steps)
        shift = jnp.where(uniform, (upper + lower) / 2, jnp.clip(0, lower, upper))
        slop = 2 * rounding * (abs(offset) + jnp.maximum(abs(upper), abs(lower)))
        bound = jnp.maximum(upper - shift, shift - lower) + slop

        least = smallest(size * steps)
        scale = jnp.maximum(abs(offset + shift + relative) - bound, size + least - least / steps)
        tolerance = atol + rtol * smallest(jnp.where(inert, jnp.inf, scale))
        converged = bound <= tolerance
        lift = jnp.where(uniform, shift, 0)
        residual = own - lift / steps
        hopeful = some(abs(residual) > blur + slop / steps) & (bound < jnp.inf)
        within_limits = (state.iterations < max_iterations) & (state.iterations < patience)
        active = state.active & ~converged & hopeful & within_limits

        now = Progress(
            policy,
            residual,
            own - pick(advantages, incumbent),
            active,
            state.iterations,
            bound,
            state.view.bound,
            jnp.maximum(tolerance, rounding * radius / least_leak + slop),
            sweeps,
        )

        def step() -> tuple[_Iterate, Array]:
            change, slow = method(block, now, state.slow)
            moved = _centre(offset + lift, relative + change)
            return where_lanes(active, moved, state.iterate), slow

        iterate, slow = jax.lax.cond(active.any(), step, lambda: (state.iterate, state.slow))
        view = _View(advantages, policy, shift, bound, converged)
        return _State(iterate, view, state.iterations + active, slow, active)

    unknown, no = jnp.full(lanes, jnp.inf, values.dtype), jnp.zeros(lanes, bool)
    no_policy = jnp.zeros(values.shape, jnp.int32)
    view = _View(jnp.zeros(block.shape, values.dtype), no_policy, unknown, unknown, no)
    start = _centre(jnp.zeros(lanes, values.dtype), values)
    state = _State(start, view, jnp.zeros(lanes, jnp.int32), no, ~no)
    (offset, relative, _), view, iterations, *_ = jax.lax.while_loop(
        lambda state: state.active.any(), body, state
    )
    return Bracket(
        jnp.where(inert, 0, offset + view.shift + relative),
        view.policy,
        action_gap(view.advantages),
        view.bound,
        iterations,
        view.converged,
    )


def _centre(offset: Array, relative: Array) -> _Iterate:
    high, low = largest(relative), smallest(relative)
    middle = high / 2 + low / 2
    return _Iterate(offset + middle, relative - middle, jnp.maximum(high - middle, middle - low))


def _inert_states(block: Block) -> Array:
    """The states that pay nothing and lead to no other. They are worth exactly 0."""
    unpaid = every(~block.allowed | (block.size == 0))
    unpaid = jnp.broadcast_to(unpaid, block.shape[1:])

    def staying() -> Array:
        states = jnp.arange(block.shape[1], dtype=jnp.int32)[:, None]
        elsewhere = block.table.fold(lambda p, there, here: p * (there != here), states, states)
        return unpaid & ~some(block.allowed & (block.factor * elsewhere > 0))

    return jax.lax.cond(unpaid.any(), staying, lambda: unpaid)
