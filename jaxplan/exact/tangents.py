"""The linear systems behind derivatives: `x = rhs + discount * P @ x` and its transpose.

P is the chain of the job's policy. A solution is accepted only once each state's residual is within
`rtol` of that state's own stake, and is NaN otherwise. Small models try one elimination first, and
dense tables try sweeps. All else is solved, and solved again for the residual that is left.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.exact.chunks import block_of, layout_of, under_policy
from jaxplan.exact.visits import _net_outflow, _recurrent_states
from jaxplan.models.numerics import is_traced
from jaxplan.operators.batching import Arrays, batch_shape, map_members, ranked
from jaxplan.operators.block import Block
from jaxplan.operators.lanes import LONGEST_UNROLLED, every, largest, pick, total, where_lanes
from jaxplan.operators.linear import push, solve_chain
from jaxplan.operators.tables import Matrix

RHS = ranked("rhs", 1)
# The states whose rows are left out of P.
STOPPED = ranked("stopped", 1)

_MOST_SOLVES = 40
# A state whose stake is below this share of the largest is solved only as well as one that has it.
_LEAST_STAKE = 1e-11


def system_job(arrays: Arrays, transposed: bool) -> Arrays:
    """The "solution" `[..., S]` for `RHS`."""
    if arrays[RHS].shape[-1] <= LONGEST_UNROLLED:
        first = map_members(_by_elimination, arrays, transposed, layout_of(arrays))
    elif "probabilities" in arrays and "next_states" not in arrays:
        model = {name: a for name, a in arrays.items() if name not in ("policy", "weights")}
        first = map_members(_by_sweeps, arrays, transposed, layout_of(model, products=True))
    else:
        return map_members(_by_refinement, arrays, transposed, layout_of(arrays))

    wanted = ~first.pop("met")
    if not is_traced(wanted) and not wanted.any():
        return first
    second = map_members(_by_refinement, arrays, transposed, layout_of(arrays), wanted)
    xp: Any = np if isinstance(wanted, np.ndarray | np.bool_) else jnp
    return {"solution": xp.where(wanted[..., None], second["solution"], first["solution"])}


def recurrence_job(arrays: Arrays, _: None) -> Arrays:
    """The "recurrent" states `[..., S]`: those that the policy never stops coming back to."""
    wanted = jnp.broadcast_to(arrays["discount"] == 1, batch_shape(arrays))
    if not is_traced(wanted):
        wanted = np.asarray(wanted)
        if not wanted.any():
            return {"recurrent": np.zeros((*wanted.shape, arrays[STOPPED].shape[-1]), bool)}
    found = map_members(_recurrent, arrays, None, layout_of(arrays), wanted)
    return {"recurrent": found["recurrent"] & wanted[..., None]}


def _recurrent(arrays: Arrays, _: None) -> Arrays:
    return {"recurrent": _recurrent_states(under_policy(_block(arrays), arrays))}


def _block(arrays: Arrays) -> Block:
    block = block_of(arrays)
    if STOPPED not in arrays:
        return block
    stopped = arrays[STOPPED]
    return block.replace(
        factor=jnp.where(stopped, 0, block.factor), leak=jnp.where(stopped, 1, block.leak)
    )


class _System(NamedTuple):
    """A right-hand side scaled to about 1. `scale` is NaN if it was not finite."""

    rhs: Array
    scale: Array
    leak: Array
    rtol: Array
    transposed: bool

    @classmethod
    def build(cls, arrays: Arrays, leak: Array, transposed: bool) -> "_System":
        rhs, limits = arrays[RHS], jnp.finfo(arrays[RHS].dtype)
        finite = every(jnp.isfinite(rhs))
        scale = jnp.clip(largest(abs(rhs)), limits.tiny, 1 / limits.tiny)
        rtol = jnp.clip(arrays["rtol"], 64 * limits.eps, 0.01)
        rhs = jnp.where(finite, rhs / scale, 0)
        return cls(rhs, jnp.where(finite, scale, jnp.nan), leak, rtol, transposed)

    def tolerance(self, solution: Array) -> Array:
        """The residual that is enough in each state."""
        size = abs(solution)
        if self.transposed:
            # What ends in all states together is at most what was put in.
            size *= total(abs(self.rhs)) / (total(size) + _LEAST_STAKE)
        else:
            size *= self.leak
        return self.rtol / 2 * (abs(self.rhs) + size + _LEAST_STAKE)


def _by_elimination(arrays: Arrays, transposed: bool) -> Arrays:
    """For a few states. That elimination never subtracts, so a residual of rounding is harmless."""
    chain = under_policy(_block(arrays), arrays)
    system = _System.build(arrays, chain.leak[0], transposed)
    solution = solve_chain(chain, system.rhs, system.rtol, transposed=transposed)
    step = push(chain) if transposed else lambda x: chain.expect(x)[0]
    residual = system.rhs + step(solution) - solution
    allowed = system.rtol * abs(system.rhs) + 64 * chain.unit * abs(solution)
    return {"solution": solution * system.scale, "met": every(abs(residual) <= allowed)}


def _by_refinement(arrays: Arrays, transposed: bool) -> Arrays:
    chain = under_policy(_block(arrays), arrays)
    system = _System.build(arrays, chain.leak[0], transposed)
    unpaid = chain.replace(rewards=0 * chain.leak, size=0 * chain.leak)

    def apply(change: Array) -> Array:
        if transposed:
            return _net_outflow(chain, change)
        return -unpaid.advantages((change, 0 * change))[0][0]

    def improve(state: tuple) -> tuple:
        solution, residual, solves, met = state
        # The first solve does not know yet how much is at stake in each state.
        enough = jnp.where(solves == 0, system.rtol / 8, system.tolerance(solution) / 2)
        enough = jnp.where(met, jnp.inf, enough)
        change = solve_chain(chain, residual, enough, guarded=True, transposed=transposed)
        moved = solution + change, residual - apply(change)
        solution, residual = where_lanes(met, (solution, residual), moved)
        return solution, residual, solves + 1, every(abs(residual) <= system.tolerance(solution))

    def unfinished(state: tuple) -> Array:
        _, residual, solves, met = state
        return (~met & every(jnp.isfinite(residual))).any() & (solves < _MOST_SOLVES)

    start = (0 * system.rhs, system.rhs, jnp.int32(0), every(system.rhs == 0))
    solution, _, _, met = jax.lax.while_loop(unfinished, improve, start)
    return {"solution": jnp.where(met, solution * system.scale, jnp.nan)}


class _Sweeps(NamedTuple):
    # The solution is offset + relative, so that its common part meets no rounding in a step.
    offset: Array
    relative: Array
    residual: Array
    size: Array
    met: Array
    active: Array


def _by_sweeps(arrays: Arrays, transposed: bool) -> Arrays:
    """Sweeps for as long as they gain fast.

    On a chain that mixes fast, one mode is slow and it need not be waited for: a constant added to
    all states, or in the transpose the total mass, which is known since all that enters must end.
    """
    leak, step, rough_step, rough_count = _steps(arrays, transposed)
    system = _System.build(arrays, leak, transposed)
    rhs, eps = system.rhs, jnp.finfo(system.rhs.dtype).eps
    leak = jnp.broadcast_to(leak, rhs.shape)

    def share(amount: Array, among: Array) -> Array:
        return jnp.where(among > 0, amount / among, 0)

    def advance(state: _Sweeps) -> _Sweeps:
        offset, relative, residual = state[:3]
        change = residual
        if transposed:
            shape = abs(relative) + abs(residual)
            change += shape * share(total(rhs - leak * (relative + change)), total(leak * shape))
        relative += jax.lax.fori_loop(0, rough_count, lambda _, x: residual + rough_step(x), change)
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


def _steps(arrays: Arrays, transposed: bool) -> tuple[Array, Callable, Callable, Any]:
    """The policy's leak and step, a step that may be cheaper, and how many of those to take.

    Lanes that share a table but not a policy take one product over all actions. If their policies
    nearly agree, the first lane's rows serve them all for the rough steps.
    """
    block = _block(arrays)
    name = "weights" if "weights" in arrays else "policy"
    policy = arrays[name]

    def directed(step: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return (lambda x: jax.vjp(step, x)[1](x)[0]) if transposed else step

    if not isinstance(block.table, Matrix) or policy.shape[-1] == 1:
        chain = under_policy(block, arrays)
        step = directed(lambda x: chain.expect(x)[0])
        return chain.leak[0], step, step, 5

    def average(pairs: Array) -> Array:
        return pick(pairs, policy) if name == "policy" else total(policy.swapaxes(0, 1) * pairs)

    borrowed = under_policy(block, {name: policy[..., :1]})
    differing = abs(policy - policy[..., :1]).clip(max=1).sum(dtype=jnp.float32)
    alike = differing < 0.1 * len(policy) * policy.shape[-1]
    return (
        average(block.leak),
        directed(lambda x: average(block.expect(x))),
        directed(lambda x: borrowed.expect(x)[0]),
        jnp.where(alike, 2, 0),
    )
