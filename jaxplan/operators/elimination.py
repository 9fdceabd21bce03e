"""Direct solution of `x = rhs + moves @ x`, where each row of `moves` sums to `1 - leak`.

The diagonal of `moves` is never read. It follows from `leak` and the rest of the row, by sums
alone, so that a leak far below the rounding of 1 still counts in full.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.lanes import LONGEST_UNROLLED, total

_LONGEST_UNROLLED_ELIMINATION = 4


def solve_directly(moves: Array, leak: Array, rhs: Array, transposed: bool = False) -> Array:
    """`x` `[S, L]`, given `moves` `[S, S, L]` and `leak` and `rhs` `[S, L]`."""
    size, lanes = rhs.shape
    moves, leak = jnp.broadcast_to(moves, (size, size, lanes)), jnp.broadcast_to(leak, rhs.shape)

    def eliminate() -> Array:
        return (_eliminate_transposed if transposed else _eliminate)(moves, leak, rhs)

    if size <= LONGEST_UNROLLED:
        return eliminate()
    factored = functools.partial(_factor_and_solve, transposed=transposed)
    solution, sound = jax.vmap(factored, -1, -1)(moves, leak, rhs)
    return jax.lax.cond(sound.all(), lambda: solution, eliminate)


def _eliminate(moves: Array, leak: Array, rhs: Array) -> Array:
    """Gauss-Jordan elimination without a subtraction, after Grassmann, Taksar and Heyman (1985).

    It is accurate however slowly the chain leaks.
    """
    size = len(rhs)
    columns = jnp.arange(size + 2)[:, None]

    def remove(state: Array, system: Array) -> Array:
        row = jnp.where(columns == state, 0, system[state])
        row = row * (1 / total(row[:-1]))
        others = jnp.where(columns == state, 0, system) + system[:, state, None] * row
        return jnp.where(columns[:size, None] == state, row, others)

    system = jnp.concatenate([moves, leak[:, None], rhs[:, None]], axis=1)
    unroll = size <= _LONGEST_UNROLLED_ELIMINATION
    return jax.lax.fori_loop(0, size, remove, system, unroll=unroll)[:, -1]


def _eliminate_transposed(moves: Array, leak: Array, rhs: Array) -> Array:
    """The same for the transpose, with `rhs` as one more row of moves.

    The column of a state that has been removed counts the visits to it on the way to the others.
    """
    size = len(rhs)
    columns = jnp.arange(size + 1)[:, None]

    def remove(state: Array, system: Array) -> Array:
        row = jnp.where(columns == state, 1, system[state])
        row = row * (1 / total(jnp.where(columns > state, row, 0)))
        others = jnp.where(columns == state, 0, system) + system[:, state, None] * row
        return jnp.where(columns[:, None] == state, row, others)

    ends = jnp.concatenate([leak, 0 * leak[:1]])
    system = jnp.concatenate([jnp.concatenate([moves, rhs[None]]), ends[:, None]], axis=1)
    unroll = size <= _LONGEST_UNROLLED_ELIMINATION
    return jax.lax.fori_loop(0, size, remove, system, unroll=unroll)[-1, :-1]


def _factor_and_solve(
    moves: Array, leak: Array, rhs: Array, transposed: bool
) -> tuple[Array, Array]:
    """One member's solution by LU, and whether it can be trusted to a digit at least.

    Exchanging rows would carry the rounding of a huge value into states that cannot reach it.
    The transpose needs no exchange, as its columns are dominated by the diagonal, and a slight
    grading of its rows keeps rounding from deciding a tie the other way.
    """
    states = jnp.arange(len(rhs), dtype=jnp.int32)
    diagonal = states[:, None] == states
    elsewhere = jnp.where(diagonal, 0, moves)
    grading = jnp.exp(-1e-4 * states.astype(rhs.dtype))
    matrix = jnp.where(diagonal, (leak + elsewhere.sum(1))[:, None], -elsewhere) * grading
    factors, pivots, _ = jax.lax.linalg.lu(matrix.T)

    def solve(rows: Array) -> Array:
        rows = jax.lax.linalg.triangular_solve(factors, rows, lower=False)
        return (
            jax.lax.linalg.triangular_solve(factors, rows, lower=True, unit_diagonal=True) * grading
        )

    # The right-hand side `leak` has the solution 1, which tests the factors.
    both = jnp.stack([rhs, leak])
    solution, ones = solve(both)
    if transposed:
        solution = jax.vjp(solve, both)[1](both)[0][0]
    return solution, ((pivots == states) & (abs(ones - 1) < 0.05)).all()
