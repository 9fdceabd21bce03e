"""How often a policy visits each state."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact.chunks import block_of, layout_of, under_policy
from jaxplan.models.mdp import MDP
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import Block
from jaxplan.operators.computed import Computed
from jaxplan.operators.lanes import every, largest, total
from jaxplan.operators.linear import push, solve_chain
from jaxplan.operators.problem import Problem, blank_invalid
from jaxplan.operators.reach import can_reach, fixed_point

_MOST_SOLVES = 40


def expected_visits(
    mdp: MDP, policy: ArrayLike, discount: ArrayLike, *, start: ArrayLike | None = None
) -> Array:
    """The expected discounted number of visits to each state: `start @ inv(I - discount * P)`.

    The start counts as a visit, and a terminal state is visited once. At discount 1 a state that is
    visited for ever gets inf. A member that rounding keeps from an accurate answer gets NaN.

    Args:
        mdp: a model or a batch of them.
        policy: integer actions `[..., S]`, or floating probabilities `[..., S, A]`.
        discount: `[...]`.
        start: integer states `[...]`, or a floating distribution `[..., S]`. The default is the
            model's own start.

    Returns:
        `[..., S]`.
    """
    problem = Problem(mdp, discount)
    problem.policy("policy", policy)
    problem.start(start)
    return run_job(_job, problem.arrays(), problem.may_be_one, differentiable=False)["visits"]


def _job(arrays: Arrays, may_be_one: bool) -> Arrays:
    return map_members(_visits, arrays, may_be_one, layout_of(arrays))


def _visits(arrays: Arrays, may_be_one: bool) -> Arrays:
    chain = under_policy(block_of(arrays), arrays)
    if "start" in arrays:
        start = jnp.broadcast_to(arrays["start"], chain.shape[1:])
    else:
        states = jnp.arange(chain.shape[1], dtype=jnp.int32)[:, None]
        start = (states == arrays["start_state"]).astype(chain.rewards.dtype)
    if not may_be_one:
        return blank_invalid(arrays, {"visits": _count(chain, start)})

    recurrent = _recurrent_states(chain)
    ending = chain.replace(
        factor=jnp.where(recurrent, 0, chain.factor), leak=jnp.where(recurrent, 1, chain.leak)
    )
    for_ever = recurrent & _reached_from(chain, start > 0, recurrent.any())
    return blank_invalid(arrays, {"visits": jnp.where(for_ever, jnp.inf, _count(ending, start))})


def _count(chain: Block, start: Array) -> Array:
    """Solves for the visits, and again for whatever flow they leave unaccounted for."""
    eps = jnp.finfo(start.dtype).eps
    share = 1e-9 if start.dtype == jnp.float64 else 1e-6

    def tolerance(visits: Array) -> Array:
        even = 1 / len(start)
        weight = abs(visits) / total(abs(visits))
        return share * jnp.where(jnp.isnan(weight), even, weight + eps * even)

    def improve(state: tuple) -> tuple:
        visits, residual, solves, _ = state
        change = solve_chain(chain, residual, tolerance(visits) / 2, guarded=True, transposed=True)
        visits, residual = visits + change, residual - _net_outflow(chain, change)
        return visits, residual, solves + 1, every(abs(residual) <= tolerance(visits))

    first = (jnp.zeros_like(start), start, 0, jnp.zeros(start.shape[1], bool))
    visits, _, _, met = jax.lax.while_loop(
        lambda state: ~state[3].all() & (state[2] < _MOST_SOLVES), improve, first
    )
    return jnp.where(met, jnp.maximum(visits, 0), jnp.nan)


def _net_outflow(chain: Block, visits: Array) -> Array:
    """What leaves each state less what enters it, without making or losing flow by rounding.

    Flow that rounding made would be multiplied by the length of an episode. So each flow is split
    into a whole number of quanta, which add up exactly, and a remainder that is too small to hurt.
    """
    flows = chain.table.scaled(chain.factor[0] * visits)
    exponent = jnp.frexp(largest(abs(visits)))[1] - jnp.finfo(visits.dtype).nmant + 8
    quantum = jnp.ldexp(
        jnp.ones((), visits.dtype), jnp.maximum(exponent, jnp.finfo(visits.dtype).minexp)
    )
    ones = jnp.ones_like(visits)

    def split(flow: Array) -> tuple[Array, Array]:
        exact = jax.lax.reduce_precision(flow, *_bits(visits))
        whole = jnp.round(exact / quantum) * quantum
        return whole, exact - whole

    def net(part: int) -> Array:
        table = flows.rewritten(lambda flow, *_: split(flow)[part], None)
        return table.expect(ones)[0] - push(table)(ones)

    def book(nets: tuple, flow: Array, states: Array, successors: Array) -> tuple:
        parts = zip(nets, split(flow[..., None]), strict=True)
        return tuple(net.at[states].add(part).at[successors].add(-part) for net, part in parts)

    # A function need not round alike twice, so both ends of its flows are booked in one pass.
    once = isinstance(flows, Computed) and flows.accumulate(book, (0 * ones, 0 * ones))
    whole, remainder = once or (net(0), net(1))
    return whole + remainder + chain.leak[0] * visits


def _bits(array: Array) -> tuple[int, int]:
    return jnp.finfo(array.dtype).nexp, jnp.finfo(array.dtype).nmant


def _reached_from(chain: Block, sources: Array, needed: Array) -> Array:
    move, dtype = push(chain), chain.rewards.dtype
    return fixed_point(lambda at: at | (move(at.astype(dtype)) > 0), sources, needed)


def _recurrent_states(chain: Block) -> Array:
    """The states that are sure to be visited again and again once they are reached.

    Label each state with the highest state that it can reach. A state heads a recurrent class if it
    is its own label, and the label of every state that it can reach.
    """
    size = chain.shape[1]
    trapped = ~can_reach(chain, chain.leak[0] > 0)
    states = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32)[:, None], trapped.shape)

    def highest_reachable(labels: Array) -> Array:
        def spread(labels: Array) -> Array:
            ahead = chain.table.fold(
                lambda p, there, _: jnp.where(p > 0, there, 0), labels, combine=jnp.maximum
            )
            return jnp.maximum(labels, ahead[0])

        return fixed_point(spread, labels, trapped.any())

    labels = highest_reachable(states)
    heads = trapped & (labels == states) & (size - highest_reachable(size - labels) == states)
    return _reached_from(chain, heads, heads.any())
