"""Iterative solution of `x = rhs + step(x)`, where `step` is a discounted expectation.

Plain sweeps carry values along paths, which Krylov methods do badly. BiCGStab removes the few
slow modes that are left, which sweeps do badly. So BiCGStab runs on top of batches of sweeps, and
its result is kept only where it beats the sweeps alone. Arrays are `[S, L]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.operators.lanes import in_one_pass, largest, total, where_lanes

Step = Callable[[Array], Array]

_PATIENCE = 4
_ROUNDS_BEFORE_SHORTCUT = 3


def sweep(step: Step, rhs: Array, count: ArrayLike) -> Array:
    """`count` sweeps from zero, of which the first gives `rhs`. Lanes may differ in count."""
    if jnp.size(count) == 1:
        return jax.lax.fori_loop(1, jnp.max(count), lambda _, x: rhs + step(x), rhs)
    return jax.lax.fori_loop(
        1, jnp.max(count), lambda done, x: jnp.where(done < count, rhs + step(x), x), rhs
    )


def solve_iteratively(
    step: Step,
    rhs: Array,
    tolerance: Array,
    sweeps: ArrayLike,
    rounds: ArrayLike,
    shortcut: Callable[[], tuple[Array, Array]] | None = None,
) -> tuple[Array, Array]:
    """Sweeps, then works until each state's residual is within `tolerance` or rounding.

    Args:
        step: linear.
        rhs: the right-hand side.
        tolerance: positive.
        sweeps: how many plain sweeps to start with.
        rounds: the most runs of BiCGStab. Each takes twice the sweeps per step of the one before.
        shortcut: tried once if the first rounds fail. It gives a solution and whether to take it.

    Returns:
        The solution, and whether every lane is known to have met the tolerance.
    """
    eps = jnp.finfo(rhs.dtype).eps

    def improve(state: tuple) -> tuple:
        x, residual, index, _ = state
        count = jnp.asarray(sweeps, jnp.int32) << index
        x = x + sweep(step, residual, count)

        def accelerate() -> tuple:
            residual = rhs + step(x) - x
            weights = 1 / (tolerance + 8 * eps * abs(x))
            change, residual, excess = _bicgstab(step, residual, weights, count, _PATIENCE + index)
            return x + change, residual, index + 1, ~(excess > 1).any()

        new = jax.lax.cond(index < rounds, accelerate, lambda: (x, residual, index + 1, False))
        if shortcut is None:
            return new
        due = ~new[3] & (new[2] == _ROUNDS_BEFORE_SHORTCUT)
        solution, taken = jax.lax.cond(due, shortcut, lambda: (x, False))
        return jnp.where(taken, solution, new[0]), *new[1:3], new[3] | taken

    def unfinished(state: tuple) -> Array:
        return ~state[3] & (state[2] < jnp.maximum(rounds, 1))

    start = (jnp.zeros_like(rhs), rhs, jnp.int32(0), jnp.asarray(False))
    x, _, _, met = jax.lax.while_loop(unfinished, improve, start)
    return x, met


class _Best(NamedTuple):
    x: Array
    residual: Array
    excess: Array


class _Search(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    overlap: Array
    idle: Array
    best: _Best


def _bicgstab(step: Step, rhs: Array, weights: Array, sweeps: Array, patience: Array) -> _Best:
    """The iterate with the least weighted residual, of those before `patience` ran out."""
    first = largest(abs(rhs) * weights)
    # Values have still to arrive in some state, and only sweeps can bring them.
    arriving = first > jnp.finfo(rhs.dtype).eps ** -2
    scale = weights / first

    def weigh(a: Array, b: Array) -> Array:
        return (a * scale) * (b * scale)

    def apply(vector: Array) -> tuple[Array, Array]:
        swept = sweep(step, vector, sweeps)
        return swept, swept - step(swept)

    def advance(state: _Search) -> _Search:
        along, image = apply(state.direction)
        projection = total(weigh(rhs, image))
        length = state.overlap / projection
        halfway = state.residual - length * image
        across, turned = apply(halfway)
        norm, along_turned = in_one_pass(total_of=[weigh(turned, turned), weigh(turned, halfway)])
        turn = jnp.where(norm > 0, along_turned / norm, 0)
        x = state.x + length * along + turn * across
        residual = halfway - turn * turned
        excess, overlap = in_one_pass([abs(residual) * weights], [weigh(rhs, residual)])
        direction = residual + overlap / (projection * turn) * (state.direction - turn * image)
        better = working(state) & (excess < state.best.excess) & jnp.isfinite(overlap)
        idle = jnp.where(better & (excess < 0.9 * state.best.excess), 0, state.idle + 1)
        best = where_lanes(better, _Best(x, residual, excess), state.best)
        return _Search(x, residual, direction, overlap, idle, best)

    def working(state: _Search) -> Array:
        return (state.best.excess > 1) & (state.idle < patience) & ~arriving

    zeros = jnp.zeros_like(rhs)
    idle = jnp.zeros(first.shape, jnp.int32)
    start = _Search(zeros, rhs, rhs, total(weigh(rhs, rhs)), idle, _Best(zeros, rhs, first))
    return jax.lax.while_loop(lambda state: working(state).any(), advance, start).best
