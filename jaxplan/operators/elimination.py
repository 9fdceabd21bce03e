"""Direct solution of `x = rhs + moves @ x`, where each row of `moves` sums to `1 - leak`.

The diagonal of `moves` is never read. It follows from `leak` and the rest of the row, by sums
alone, so that a leak far below the rounding of 1 still counts in full.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.lanes import LONGEST_UNROLLED, total

_LONGEST_UNROLLED_ELIMINATION = 4


def solve_directly(moves: Array, leak: Array, rhs: Array, transposed: bool = False) -> Array:
    """`x` `[S, L]`, given `moves` `[S, S, L]` and `leak` and `rhs` `[S, L]`."""
    moves, leak = _in_every_lane(moves, leak, rhs)
    by_sums = functools.partial(eliminate, moves, leak, rhs, transposed)
    if len(rhs) <= LONGEST_UNROLLED:
        return by_sums()
    factored = functools.partial(_factor_and_solve, transposed=transposed)
    solution, sound = jax.vmap(factored, -1, -1)(moves, leak, rhs)
    return jax.lax.cond(sound.all(), lambda: solution, by_sums)


def eliminate(moves: Array, leak: Array, rhs: Array, transposed: bool = False) -> Array:
    """Like `solve_directly`, but accurate in every state however slowly the chain leaks."""
    size = len(rhs)
    moves, leak = _in_every_lane(moves, leak, rhs)
    if not transposed:
        return _gauss_jordan(moves, leak, rhs[:, None])[0][:, 0]
    states = jnp.arange(size)[:, None]

    def put_back(visits: Array, step: tuple) -> tuple[Array, None]:
        state, calls, stay = step
        arrivals = total(jnp.where(states == state, 1, calls) * visits)
        return jnp.where(states == state, arrivals * stay, visits), None

    steps = _gauss_jordan(moves, leak, rhs[:, None][:, :0])[1]
    return _scan(put_back, rhs, jax.tree.map(lambda array: array[::-1], steps))[0]


def invert(moves: Array, leak: Array) -> Array:
    """`[S, S, L]`, the expected visits from each state to each, as accurate as `eliminate`."""
    identity = jnp.eye(len(moves), dtype=moves.dtype)[..., None]
    return _gauss_jordan(moves, leak, jnp.broadcast_to(identity, moves.shape))[0]


def _in_every_lane(moves: Array, leak: Array, rhs: Array) -> tuple[Array, Array]:
    return jnp.broadcast_to(moves, (len(rhs), *rhs.shape)), jnp.broadcast_to(leak, rhs.shape)


def _gauss_jordan(moves: Array, leak: Array, sides: Array) -> tuple[Array, tuple]:
    """Elimination without a subtraction, after Grassmann, Taksar and Heyman (1985).

    Returns:
        The solutions for `sides` `[S, R, L]`, and the steps: the state that was removed, each
        state's chance of moving to it at that point, and the length of a stay in it.
    """
    size = len(moves)
    columns = np.arange(size + 1 + sides.shape[1])[:, None]

    def remove(system: Array, state: Array) -> tuple[Array, tuple]:
        row, calls = jnp.where(columns == state, 0, system[state]), system[:, state]
        stay = 1 / total(row[: size + 1])
        row = row * stay
        others = jnp.where(columns == state, 0, system) + calls[:, None] * row
        return jnp.where(columns[:size, None] == state, row, others), (state, calls, stay)

    system = jnp.concatenate([moves, leak[:, None], sides], axis=1)
    system, steps = _scan(remove, system, np.arange(size))
    return system[:, size + 1 :], steps


def _scan(step: Callable, carry: Array, items: Any) -> tuple[Array, Any]:
    """`jax.lax.scan`, written out if short, so that the compiler sees which state each step has."""
    length = len(jax.tree.leaves(items)[0])
    if length > _LONGEST_UNROLLED_ELIMINATION:
        return jax.lax.scan(step, carry, items)
    outputs = []
    for index in range(length):
        carry, output = step(carry, jax.tree.map(operator.itemgetter(index), items))
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)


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
