"""Direct solution of a large sparse chain that is long and thin, such as a queue or a ring.

These are the chains that iteration solves worst, since values must diffuse from end to end. The
states are lined up and cut into groups, so that each group moves only to itself and its two
neighbours. The groups are then eliminated in turn, without a subtraction.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.elimination import invert
from jaxplan.operators.lanes import some, total
from jaxplan.operators.tables import Table

_MOST_STATES = 2**17
_MOST_ENTRIES = 2**22
_LARGEST_GROUP = 32
# The search for a better order can take a sweep for each state.
_MOST_REORDERED_STATES = 2**14


def may_be_banded(rhs: Array) -> bool:
    """Whether a system with this right-hand side is small enough for `solve_banded`."""
    return rhs.size <= _MOST_STATES


def solve_banded(
    table: Table, move: Callable[[Array], Array], leak: Array, rhs: Array, transposed: bool
) -> tuple[Array, Array]:
    """The solution `[S, L]`, and whether every lane was thin enough to have one.

    Args:
        table: one action's discounted moves.
        move: the transpose of its expectation.
        leak: `[S, L]`, what each row lacks of 1.
        rhs: `[S, L]`.
        transposed: whether to solve with the transpose of `table`.
    """
    size, lanes = rhs.shape
    group = min(_LARGEST_GROUP, _MOST_ENTRIES // (3 * rhs.size))
    states = jax.lax.broadcasted_iota(jnp.int32, rhs.shape, 0)

    def fits(places: Array) -> Array:
        groups = places // group
        far = table.fold(lambda p, there, here: p * (abs(there - here) > 1), groups, groups)
        return ~(far > 0).any()

    def inverse(order: Array) -> Array:
        return states.at[order, jnp.arange(lanes)].set(states)

    order = states
    if size <= _MOST_REORDERED_STATES:
        order = jax.lax.cond(
            fits(states), lambda: states, lambda: _breadth_first(table, move, rhs, group)
        )
    places = inverse(order)

    def grouped(array: Array, filler: int) -> Array:
        """From `[S, ..., L]` to `[groups, group, ..., L]`."""
        array = jnp.take_along_axis(array, jnp.expand_dims(order, range(1, array.ndim - 1)), 0)
        spare = [(0, -size % group)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, spare, constant_values=filler).reshape(-1, group, *array.shape[1:])

    def column(index: Array) -> Array:
        target = (places // group - 1) * group + index
        return table.fold(lambda p, there, here: p * (there == here), places, target)[0]

    def solve() -> Array:
        band = jax.lax.map(column, jnp.arange(3 * group, dtype=jnp.int32)).swapaxes(0, 1)
        solver = _factor(grouped(band, 0), grouped(jnp.broadcast_to(leak, rhs.shape), 1))
        sides = grouped(rhs, 0)
        solution = jax.vjp(solver, sides)[1](sides)[0] if transposed else solver(sides)
        return jnp.take_along_axis(solution.reshape(-1, lanes), places, 0)

    thin = fits(places)
    return jax.lax.cond(thin, solve, lambda: rhs), thin


def _breadth_first(table: Table, move: Callable[[Array], Array], like: Array, group: int) -> Array:
    """The states in the order that a search along moves in either direction finds them.

    It gives up at a level that is wider than `group`.
    """
    size = len(like)
    states = jnp.arange(size, dtype=jnp.int32)[:, None]

    def advance(state: tuple) -> tuple:
        levels, level, _ = state
        front, unseen = (levels == level - 1).astype(like.dtype), levels == size
        found = unseen & (table.expect(front)[0] + move(front) > 0)
        found = jnp.where(some(found), found, unseen & (states == jnp.argmax(unseen, 0)))
        going = found.any() & (total(found.astype(jnp.int32)) <= group).all()
        return jnp.where(found, level, levels), level + 1, going

    start = (jnp.full(like.shape, size, jnp.int32), jnp.int32(0), True)
    levels = jax.lax.while_loop(lambda state: state[2], advance, start)[0]
    return jnp.argsort(levels, 0).astype(jnp.int32)


def _factor(band: Array, leak: Array) -> Callable[[Array], Array]:
    """The linear solver for `band` `[groups, group, 3 * group, L]`, whose rows lack `leak`."""
    back, within, on = jnp.split(band, 3, 2)

    def times(matrix: Array, other: Array) -> Array:
        return jnp.einsum("ijl,j...l->i...l", matrix, other, precision=jax.lax.Precision.HIGHEST)

    def cut_out(earlier: tuple, rows: tuple) -> tuple[tuple, tuple[Array, Array]]:
        # Whatever moves back to the earlier groups either returns from them or leaks there.
        (returns, lost), (back, within, on, leak) = earlier, rows
        leak = leak + times(back, lost)
        visits = invert(within + times(back, returns), leak + on.sum(1))
        exits = times(visits, on)
        return (exits, times(visits, leak)), (visits, exits)

    first = (jnp.zeros_like(on[0]), jnp.zeros_like(leak[0]))
    visits, exits = jax.lax.scan(cut_out, first, (back, within, on, leak))[1]

    def gather(earlier: Array, rows: tuple) -> tuple[Array, Array]:
        visits, back, sides = rows
        return (times(visits, sides + times(back, earlier)),) * 2

    def put_back(later: Array, rows: tuple) -> tuple[Array, Array]:
        exits, gathered = rows
        return (gathered + times(exits, later),) * 2

    def solver(sides: Array) -> Array:
        gathered = jax.lax.scan(gather, first[1], (visits, back, sides))[1]
        return jax.lax.scan(put_back, first[1], (exits, gathered), reverse=True)[1]

    return solver
