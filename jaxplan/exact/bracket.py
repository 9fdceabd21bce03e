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
from jaxplan.operators.computed import Computed
from jaxplan.operators.greedy import action_gap, greedy
from jaxplan.operators.lanes import (
    chosen,
    every,
    in_one_pass,
    largest,
    pick,
    smallest,
    some,
    where_lanes,
)
from jaxplan.operators.tables import Matrix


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
    """What one backup shows of an iterate."""

    advantages: Array
    policy: Array
    noise: Array
    lower: Array
    shift: Array
    bound: Array
    converged: Array


class _State(NamedTuple):
    iterate: _Iterate
    view: _View
    iterations: Array
    record: Array
    idle: Array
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
    actions, states, lanes = block.shape
    horizon = 1 / block.leak
    least_leak = smallest(smallest(jnp.where(block.allowed, block.leak, 1)))
    uniform = least_leak == largest(largest(jnp.where(block.allowed, block.leak, 0)))
    # Policy iteration that is cut short should show the values of its last policy.
    centres = method is not methods.policy_iteration
    inert = _inert_states(block)
    underflow = jnp.finfo(values.dtype).tiny / block.unit
    # Unless rounding is in the way, the bound halves in fewer steps than this.
    patience = 20 + 4 / least_leak
    if method in (methods.policy_iteration, methods.fastest):
        patience = jnp.minimum(patience, 50 + states)

    def body(state: _State) -> _State:
        offset, relative, radius = state.iterate
        ahead = _expect_unless_flat(block, relative, radius)
        advantages = block.mask((block.rewards - block.leak * offset) + (ahead - relative))
        noise = 4 * block.unit * (radius + least_leak * abs(offset))
        incumbent = state.view.policy
        policy = greedy(advantages, noise, incumbent)
        if first_policy is not None:
            policy = jnp.where(state.iterations == 0, first_policy, policy)

        own, size, leak, steps = (
            pick(array, policy) for array in (advantages, block.size, block.leak, horizon)
        )
        blur = block.backup_error(size, radius) + noise + underflow
        highest = largest((advantages + block.backup_error(block.size, radius)) * horizon)
        upper, below, minus_least = in_one_pass([highest, (blur - own) * steps, -size * steps])
        shift = jnp.where(uniform & centres, (upper - below) / 2, jnp.clip(0, -below, upper))
        reach = abs(offset) + jnp.maximum(abs(upper), abs(below))
        slop = block.unit * (block.pair_roundings * reach + 2 * radius)
        bound = jnp.maximum(upper - shift, shift + below) + slop

        # With one leak for all, a common shift changes no choice, so it can be taken at once.
        lift = jnp.where(uniform, shift, 0)
        residual = own - lift * leak
        scale = jnp.maximum(abs(offset + shift + relative) - bound, size - (1 - leak) * minus_least)
        minus_scale, beyond_rounding = in_one_pass(
            [jnp.where(inert, -jnp.inf, -scale), abs(residual) - blur - slop * leak]
        )
        tolerance = atol - rtol * jnp.maximum(minus_scale, jnp.finfo(scale.dtype).min)
        view = _View(advantages, policy, noise, -below, shift, bound, bound <= tolerance)

        halved = bound < state.record / 2
        record, idle = jnp.where(halved, bound, state.record), jnp.where(halved, 0, state.idle + 1)
        hopeful = (beyond_rounding > 0) & (bound < jnp.inf) & (idle < patience)
        active = state.active & ~view.converged & hopeful & (state.iterations < max_iterations)
        now = Progress(
            policy=policy,
            residual=residual,
            gain=own - pick(advantages, incumbent),
            active=active,
            iterations=state.iterations,
            bound=bound,
            last_bound=state.view.bound,
            tolerance=jnp.maximum(tolerance, 2 * noise / least_leak + slop),
            sweeps=sweeps,
        )

        def step() -> tuple[_Iterate, Array]:
            change, slow = method(block, now, state.slow)
            moved = _centre(offset + lift, relative + change)
            return where_lanes(active, moved, state.iterate), slow

        iterate, slow = jax.lax.cond(active.any(), step, lambda: (state.iterate, state.slow))
        return _State(iterate, view, state.iterations + active, record, idle, slow, active)

    unknown, no = jnp.full(lanes, jnp.inf, values.dtype), jnp.zeros(lanes, bool)
    count, no_policy = jnp.zeros(lanes, jnp.int32), jnp.zeros(values.shape, jnp.int32)
    blank = jnp.zeros(block.shape, values.dtype)
    view = _View(blank, no_policy, unknown, unknown, unknown, unknown, no)
    state = _State(_centre(jnp.zeros_like(unknown), values), view, count, unknown, count, no, ~no)
    (offset, relative, radius), view, iterations, *_ = jax.lax.while_loop(
        lambda state: state.active.any(), body, state
    )

    policy = view.policy
    if method is not methods.policy_iteration:
        # Keeping tied actions stops the loop from dithering, but the answer has the first of them.
        covered = (view.advantages - block.backup_error(block.size, radius)) * horizon >= view.lower
        scores = jnp.where(covered | chosen(policy, actions), view.advantages, -jnp.inf)
        policy = greedy(scores, view.noise)
    values = jnp.where(inert, 0, offset + view.shift + relative)
    # The middle of a wide bracket can lie beyond what any policy could earn or lose.
    at_most = largest(largest(block.mask(block.rewards * horizon)))
    at_least = smallest(largest(block.mask(block.rewards * horizon)))
    room = (
        4 * block.unit * block.pair_roundings * largest(largest(block.mask(block.size * horizon)))
    )
    values = jnp.where(view.converged, values, jnp.clip(values, at_least - room, at_most + room))
    gap = action_gap(view.advantages)
    return Bracket(values, policy, gap, view.bound, iterations, view.converged)


def _expect_unless_flat(block: Block, relative: Array, radius: Array) -> Array:
    """`block.expect`, sparing a large product at the usual start, where all values are equal."""
    if not isinstance(block.table, Matrix | Computed):
        return block.expect(relative)
    flat = jnp.zeros(block.shape, relative.dtype)
    return jax.lax.cond((radius == 0).all(), lambda: flat, lambda: block.expect(relative))


def _centre(offset: Array, relative: Array) -> _Iterate:
    high, below = in_one_pass([relative, -relative])
    middle = high / 2 - below / 2
    return _Iterate(offset + middle, relative - middle, jnp.maximum(high - middle, middle + below))


def _inert_states(block: Block) -> Array:
    """The states that pay nothing and lead to no other. They are worth exactly 0."""
    unpaid = every(~block.allowed | (block.size == 0))
    unpaid = jnp.broadcast_to(unpaid, block.shape[1:])

    def staying() -> Array:
        states = jnp.arange(block.shape[1], dtype=jnp.int32)[:, None]
        elsewhere = block.table.fold(lambda p, there, here: p * (there != here), states, states)
        return unpaid & ~some(block.allowed & (block.factor * elsewhere > 0))

    return jax.lax.cond(unpaid.any(), staying, lambda: unpaid)
