"""How each named method moves the values, given the current greedy policy.

With v the current values and `residual` the greedy policy's backup less v, each returns the change
to v. The loop that they share is in `bracket`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.block import Block
from jaxplan.operators.krylov import sweep
from jaxplan.operators.lanes import LONGEST_UNROLLED, in_one_pass, largest, pick, where_lanes
from jaxplan.operators.linear import ROUNDS, is_direct, solve_chain
from jaxplan.operators.tables import Matrix


class Progress(NamedTuple):
    """What a method may know of the iteration so far. Each field is `[L]` or `[S, L]`.

    Attributes:
        policy: greedy.
        residual: the backup under `policy`, less the values.
        gain: the part of the residual that comes from having changed the policy.
        active: the lanes that still need a step.
        iterations: steps taken.
        bound: the error bound now.
        last_bound: the error bound before the last step.
        tolerance: the error bound that would do.
        sweeps: the user's choice for modified policy iteration.
    """

    policy: Array
    residual: Array
    gain: Array
    active: Array
    iterations: Array
    bound: Array
    last_bound: Array
    tolerance: Array
    sweeps: Array


# Also takes and returns, for each lane, whether backups have proved slow.
Method = Callable[[Block, Progress, Array], tuple[Array, Array]]


def value_iteration(block: Block, now: Progress, slow: Array) -> tuple[Array, Array]:
    """One backup."""
    return now.residual, slow


def modified_policy_iteration(block: Block, now: Progress, slow: Array) -> tuple[Array, Array]:
    """`sweeps` backups under the greedy policy."""
    chain = block.follow(now.policy)
    return sweep(lambda change: chain.expect(change)[0], now.residual, now.sweeps), slow


def policy_iteration(block: Block, now: Progress, slow: Array) -> tuple[Array, Array]:
    """The greedy policy's own values."""
    chain = block.follow(now.policy)
    enough = _enough(chain, now, 1e-9 * largest(abs(now.residual)))
    return solve_chain(chain, now.residual, enough), slow


def fastest(block: Block, now: Progress, slow: Array) -> tuple[Array, Array]:
    """Backups while they are cheaper than evaluating the policy, and evaluation after that."""
    actions, states, lanes = block.shape
    if not is_direct(block):
        return _sweep_then_accelerate(block, now), slow
    if states <= LONGEST_UNROLLED:
        return policy_iteration(block, now, slow)

    # A few evaluations cost about this many backups. Sharing a product makes backups cheaper.
    affordable = 20 + min(lanes, 32) * states // (8 * actions) * (lanes > 1)
    too_slow = (now.bound / now.last_bound) ** affordable * now.bound > now.tolerance
    slow = slow | too_slow
    needed = slow & now.active

    def evaluate() -> Array:
        if lanes > 1 and isinstance(block.table, Matrix):
            return _evaluate_one_by_one(block, now, needed)
        return where_lanes(slow, policy_iteration(block, now, slow)[0], now.residual)

    return jax.lax.cond(needed.any(), evaluate, lambda: _sweep_briefly(block, now)), slow


def _enough(chain: Block, now: Progress, at_least: Array) -> Array:
    """The residual at which an iterative evaluation may stop. Finished lanes stop at once."""
    enough = jnp.maximum(chain.leak[0] * now.tolerance / 2, at_least)
    return jnp.where(now.active, enough + jnp.finfo(enough.dtype).tiny, jnp.inf)


def _sweep_briefly(block: Block, now: Progress) -> Array:
    """A few sweeps under the policy, which read one row in A of a dense table.

    Lanes that share a table can only share one choice of rows, so they borrow the first lane's if
    their policies nearly agree. The next backup mends the rest.
    """
    borrows = block.shape[-1] > 1 and isinstance(block.table, Matrix)

    def swept() -> Array:
        table = block.table.follow(now.policy[:, :1] if borrows else now.policy)
        factor = pick(block.factor, now.policy)
        return sweep(lambda x: factor * table.expect(x)[0], now.residual, 3 if borrows else 6)

    if not borrows:
        return swept()
    alike = (now.policy == now.policy[:, :1]).mean(dtype=jnp.float32) > 0.9
    return jax.lax.cond(alike, swept, lambda: now.residual)


def _sweep_then_accelerate(block: Block, now: Progress) -> Array:
    """Cheap sweeps while the policy is on the move, and Krylov steps once it is nearly settled."""
    chain = block.follow(now.policy)
    size, gain = in_one_pass([abs(now.residual), now.gain])
    settled = (gain < 0.5 * size) & (now.bound > 0.3 * now.last_bound)
    # Sweeps round a cycle can keep a policy changing for ever.
    settled |= now.iterations % 32 == 31
    rounds = jnp.where((settled & now.active).any(), ROUNDS, 0)
    return solve_chain(chain, now.residual, _enough(chain, now, 0.02 * size), rounds=rounds)


def _evaluate_one_by_one(block: Block, now: Progress, needed: Array) -> Array:
    """Evaluates in the `needed` lanes of a shared table, whose policies each pick other rows."""
    order = jnp.flatnonzero(needed, size=len(needed))

    def evaluate(index: Array, changes: Array) -> Array:
        def alone(array: Array) -> Array:
            if jnp.shape(array)[-1:] != needed.shape:
                return array
            return jax.lax.dynamic_slice_in_dim(array, order[index], 1, array.ndim - 1)

        lane = jax.tree.map(alone, block.replace(table=None)).replace(table=block.table)
        change, _ = policy_iteration(lane, jax.tree.map(alone, now), needed)
        return jax.lax.dynamic_update_slice_in_dim(changes, change, order[index], 1)

    return jax.lax.fori_loop(0, needed.sum(), evaluate, now.residual)
