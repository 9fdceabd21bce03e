"""The linear solve behind policy evaluation: `x = rhs + discount * P @ x` for one-action blocks."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.operators.banded import may_be_banded, solve_banded
from jaxplan.operators.block import Block
from jaxplan.operators.computed import Computed
from jaxplan.operators.doubling import solve_by_doubling
from jaxplan.operators.elimination import solve_directly
from jaxplan.operators.krylov import solve_iteratively
from jaxplan.operators.lanes import LONGEST_UNROLLED, largest
from jaxplan.operators.tables import Lists, Matrix, Table

ROUNDS = 11

_LARGEST_GUARDED_DIRECT = 64
_MOST_FALLBACK_ENTRIES = 2048**2
_ROUNDS_BEFORE_FALLBACK = 5


def is_direct(block: Block, guarded: bool = False) -> bool:
    """Whether `solve_chain` eliminates, and so ignores its limits on effort."""
    table = block.table
    dense = isinstance(table, Matrix) or (isinstance(table, Lists) and table.successors is None)
    return dense or block.shape[1] <= (_LARGEST_GUARDED_DIRECT if guarded else LONGEST_UNROLLED)


def solve_chain(
    chain: Block,
    rhs: Array,
    tolerance: Array,
    *,
    rounds: ArrayLike = ROUNDS,
    guarded: bool = False,
    transposed: bool = False,
) -> Array:
    """An approximate solution `[S, L]`. Callers check the true residual, and solve again for it.

    Args:
        chain: a block with one action.
        rhs: `[S, L]`.
        tolerance: the residual that is enough in each state.
        rounds: the most rounds of Krylov steps, after the plain sweeps on a large sparse chain.
        guarded: whether to guard against very slow chains too, which costs time on others.
        transposed: whether to solve with the transpose of P.
    """

    def eliminate() -> Array:
        moves = chain.table.scaled(chain.factor[0]).square()
        return solve_directly(moves, chain.leak[0], rhs, transposed)

    if is_direct(chain, guarded):
        return eliminate()

    table, leaving = chain.table.scaled(chain.factor[0]), jnp.ones((), rhs.dtype)
    outcomes = table.probabilities.shape[1] if isinstance(table, Lists) else 0
    if isinstance(table, Lists) and outcomes == 1 and not transposed:
        return solve_by_doubling(table, chain.leak[0], rhs, jnp.asarray(rounds) > 0)
    if guarded:
        table, leaving = _without_long_stays(table, chain.leak[0])

    def shortcut() -> tuple[Array, Array]:
        solution, thin = solve_thin_chain(chain, rhs, transposed)
        return solution * leaving if transposed else solution, thin

    large = len(rhs) * rhs.size > _MOST_FALLBACK_ENTRIES
    banded, guarded = guarded and large and may_be_banded(rhs), guarded and not large
    scale = 1 if transposed else leaving
    step = push(table) if transposed else lambda vector: table.expect(vector)[0]
    solution, met = solve_iteratively(
        step,
        rhs / scale,
        tolerance / scale,
        sweeps_for(len(rhs), outcomes),
        jnp.minimum(rounds, _ROUNDS_BEFORE_FALLBACK) if guarded else rounds,
        shortcut if banded else None,
    )
    left = largest(abs(rhs / scale + step(solution) - solution))
    progressed = met | (jnp.asarray(rounds) == 0) | (left <= 0.1 * largest(abs(rhs / scale))).all()
    solution = solution / leaving if transposed else solution
    if not guarded:
        return solution
    return jax.lax.cond(progressed, lambda: solution, eliminate)


def sweeps_for(states: int, outcomes: int) -> int:
    """How many plain sweeps to start with. Values travel far in a large model of short moves."""
    return 6 if outcomes > LONGEST_UNROLLED else min(max(16, math.isqrt(states) // 5), 64)


def solve_thin_chain(chain: Block, rhs: Array, transposed: bool) -> tuple[Array, Array]:
    """The solution by `solve_banded`, and whether the chain is thin enough for that."""
    table = chain.table.scaled(chain.factor[0])
    solution, thin = solve_banded(table, push(table), chain.leak[0], rhs, transposed)
    return solution, thin & jnp.isfinite(solution).all()


def push(table: Table | Block) -> Callable[[Array], Array]:
    """The transpose of one action's expectation: it moves mass from states to their successors."""
    if isinstance(table, Computed):
        return table.push
    if isinstance(table, Block) and isinstance(computed := table.table, Computed):
        return lambda mass: computed.push(table.factor[0] * mass)
    return lambda mass: jax.vjp(lambda values: table.expect(values)[0], mass)[1](mass)[0]


def _without_long_stays(table: Table, leak: Array) -> tuple[Table, Array]:
    """The discounted table with each long stay in a state made one step, and the exit rate."""
    states = jnp.arange(table.shape[1], dtype=jnp.int32)[:, None]
    leaving = leak + table.fold(lambda p, there, here: p * (there != here), states, states)[0]
    sticky = leaving < 0.02
    leaving = jnp.where(sticky, leaving, 1)
    return table.rewritten(_skip_stay, (sticky, leaving)), leaving


def _skip_stay(probability: Array, stays: Array, own: tuple[Array, Array]) -> Array:
    return jnp.where(stays & own[0], 0, probability) / own[1]
