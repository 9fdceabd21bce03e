"""The jobs behind derivatives. The main one solves a `System`.

A solution is accepted only once its residual has been checked in each state, and is NaN otherwise.
Most models try a quick method first. The members left over get guarded solves, over and over.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.exact.chunks import layout_of, under_policy
from jaxplan.exact.second_stage import redo
from jaxplan.exact.system import STOPPED, System, stopped_block
from jaxplan.exact.system_sweeps import by_sweeps
from jaxplan.models.numerics import is_traced
from jaxplan.operators.batching import Arrays, batch_shape, map_members
from jaxplan.operators.block import Block
from jaxplan.operators.flows import net_outflow
from jaxplan.operators.krylov import solve_iteratively
from jaxplan.operators.lanes import LONGEST_UNROLLED, every, on_cpu, total, where_lanes
from jaxplan.operators.layout import model_sizes
from jaxplan.operators.linear import solve_chain, sweeps_for
from jaxplan.operators.recurrence import recurrent_states
from jaxplan.operators.tables import Lists, Table

_MOST_SOLVES, _MOST_QUICK_SOLVES = 40, 4
# Below this many states a sparse chain is eliminated, and above this many outcomes it mixes fast.
_LEAST_GATHERED_STATES, _MOST_GATHERED_OUTCOMES = 65, 16


def system_job(arrays: Arrays, transposed: bool) -> Arrays:
    """The "solution" `[..., S]` for `RHS`."""
    states, actions, outcomes = model_sizes(arrays)
    outcomes *= actions if "weights" in arrays else 1
    lattice = states >= _LEAST_GATHERED_STATES and outcomes <= _MOST_GATHERED_OUTCOMES
    lattice &= "extra_pairs" not in arrays
    if states <= LONGEST_UNROLLED:
        first = map_members(_by_elimination, arrays, transposed, layout_of(arrays))
    elif "probabilities" in arrays and "next_states" not in arrays:
        model = {name: a for name, a in arrays.items() if name not in ("policy", "weights")}
        first = map_members(by_sweeps, arrays, transposed, layout_of(model, products=True))
    elif "next_states" in arrays and lattice and transposed and on_cpu():
        first = map_members(_by_gathering, arrays, None, layout_of(arrays))
    else:
        return map_members(_by_guarded_solves, arrays, transposed, layout_of(arrays))

    wanted = ~first.pop("met")
    return redo(_by_guarded_solves, arrays, transposed, first, wanted)


def recurrence_job(arrays: Arrays, _: None) -> Arrays:
    """The "recurrent" states `[..., S]`: those that the policy never stops coming back to."""
    wanted: Any = jnp.broadcast_to(arrays["discount"] == 1, batch_shape(arrays))
    if not is_traced(wanted):
        wanted = np.asarray(wanted)
        if not wanted.any():
            return {"recurrent": np.zeros((*wanted.shape, arrays[STOPPED].shape[-1]), bool)}
    found = map_members(_recurrent, arrays, None, layout_of(arrays), wanted)
    return {"recurrent": found["recurrent"] & wanted[..., None]}


def _recurrent(arrays: Arrays, _: None) -> Arrays:
    return {"recurrent": recurrent_states(under_policy(stopped_block(arrays), arrays))}


def _by_elimination(arrays: Arrays, transposed: bool) -> Arrays:
    """For a few states. That elimination never subtracts, so a residual of rounding is harmless."""
    chain = under_policy(stopped_block(arrays), arrays)
    system = System.build(arrays, chain.leak[0], transposed)
    solution = solve_chain(chain, system.rhs, system.rtol, transposed=transposed)
    moves = chain.table.scaled(chain.factor[0]).square()
    ahead = total((moves if transposed else moves.swapaxes(0, 1)) * solution[:, None])
    residual = system.rhs + ahead - solution
    allowed = system.rtol * abs(system.rhs) + 64 * chain.unit * abs(solution)
    return {"solution": solution * system.scale, "met": every(abs(residual) <= allowed)}


def _by_gathering(arrays: Arrays, _: None) -> Arrays:
    """The transpose of a sparse chain in which no state has many more sources than successors."""
    chain = under_policy(stopped_block(arrays), arrays)
    sources, fits = _reversed(chain.table.scaled(chain.factor[0]))
    sweeps = sweeps_for(chain.shape[1], 1)

    def solve(residual: Array, enough: Array) -> Array:
        return solve_iteratively(lambda x: sources.expect(x)[0], residual, enough, sweeps, 5)[0]

    return _refine(chain, arrays, True, solve, jnp.where(fits, _MOST_QUICK_SOLVES, 0))


def _reversed(table: Table) -> tuple[Lists, Array]:
    """One lane's moves listed by where they lead, and whether one more column held them all.

    A CPU gathers along this table several times as fast as it scatters along the other.
    """
    assert isinstance(table, Lists) and table.successors is not None
    width, states = table.probabilities.shape[1:3]
    chances, ends = table.probabilities.ravel(), table.successors.ravel()
    moves = jnp.arange(len(ends), dtype=jnp.int32)

    def take_last(waiting: Array, _: None) -> tuple[Array, Array]:
        column = jnp.full(states, -1, jnp.int32).at[ends].max(jnp.where(waiting, moves, -1))
        return waiting & (column[ends] != moves), column

    left, columns = jax.lax.scan(take_last, chances > 0, length=width + 1)
    columns = columns[None, ..., None]
    return Lists(jnp.where(columns < 0, 0, chances[columns]), columns % states), ~left.any()


def _by_guarded_solves(arrays: Arrays, transposed: bool) -> Arrays:
    chain = under_policy(stopped_block(arrays), arrays)
    solve = functools.partial(solve_chain, chain, guarded=True, transposed=transposed)
    found = _refine(chain, arrays, transposed, solve, _MOST_SOLVES)
    return {"solution": jnp.where(found["met"], found["solution"], jnp.nan)}


def _refine(chain: Block, arrays: Arrays, transposed: bool, solve: Callable, limit: Any) -> Arrays:
    """Solves again for each residual, which is kept free of the rounding of the solution."""
    system = System.build(arrays, chain.leak[0], transposed)
    unpaid = chain.replace(rewards=0 * chain.leak, size=0 * chain.leak)

    def apply(change: Array) -> Array:
        if transposed:
            return net_outflow(chain, change)
        return -unpaid.advantages((change, 0 * change))[0][0]

    def improve(state: tuple) -> tuple:
        solution, residual, solves, met = state
        # The first solve does not know yet how much is at stake in each state.
        enough = jnp.where(solves == 0, system.rtol / 4, system.tolerance(solution) / 2)
        enough = jnp.where(met, jnp.inf, enough)
        change = solve(residual, enough)
        moved = solution + change, residual - apply(change)
        solution, residual = where_lanes(met, (solution, residual), moved)
        return solution, residual, solves + 1, every(abs(residual) <= system.tolerance(solution))

    def unfinished(state: tuple) -> Array:
        _, residual, solves, met = state
        return (~met & every(jnp.isfinite(residual))).any() & (solves < limit)

    start = (0 * system.rhs, system.rhs, jnp.int32(0), every(system.rhs == 0))
    solution, _, _, met = jax.lax.while_loop(unfinished, improve, start)
    return {"solution": solution * system.scale, "met": met}
