"""Expectimax to a fixed depth.

Nodes with the same state and the same steps to go have the same value, so the tree is backed up a
level at a time over states. In a large sparse model that is done only near the root.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.decision.records import Decision
from jaxplan.models.checks import as_numbers
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import is_traced
from jaxplan.models.status import Status
from jaxplan.operators.batching import (
    RANKS,
    Arrays,
    batch_shape,
    map_members,
    ranked,
    run_job,
    split_static,
)
from jaxplan.operators.block import Block
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import largest, on_cpu
from jaxplan.operators.layout import Layout, choose_layout, model_sizes
from jaxplan.operators.problem import Problem, blank_invalid

_DEPTH = ranked("depth", 0)
# The numbers of states near a root to make room for, in turn.
_CAPACITIES = (2**6, 2**9, 2**12, 2**15)
# Finding a state near a root costs about as much as this many backups of one.
_COST_OF_FINDING = 64
_ACCELERATOR_ENTRIES = 2**24


def heuristic_search(
    mdp: MDP,
    state: ArrayLike,
    discount: ArrayLike,
    *,
    depth: ArrayLike,
    leaf_values: ArrayLike | Callable[[Array], ArrayLike] | None = None,
) -> Decision:
    """The best action when looking `depth` steps ahead over every outcome. Ties go to the lowest.

    Args:
        mdp: a model or a batch of them.
        state: `[...]`.
        discount: `[...]`.
        depth: `[...]`, at least 1.
        leaf_values: `[..., S]`, estimates of the states reached after `depth` steps, or a function
            of the state, which is tabulated. The default is 0. An episode that has ended gets none.

    Returns:
        A decision whose `visits` are 1 for each allowed action.
    """
    problem = Problem(mdp, discount)
    state = as_numbers("state", state)
    problem.added["start_state"] = problem.checks.indices("state", state, mdp.num_states, ())
    problem.count("depth", depth, 1)
    if callable(leaf_values):
        leaf_values = jnp.asarray(jax.vmap(leaf_values)(jnp.arange(mdp.num_states)))
        if leaf_values.ndim != 1:
            found = list(leaf_values.shape[1:])
            raise ValueError(f"leaf_values must return one number for a state; found shape {found}")
    if leaf_values is not None:
        problem.values("leaf_values", leaf_values)
    return Decision(**run_job(_job, problem.arrays(), None, differentiable=False))


def _expectimax(arrays: Arrays, _: None) -> Arrays:
    """The action values `[S, A, L]` of a search from every state."""
    block = Block.build(arrays, arrays["discount"])
    depth = jnp.where(arrays.get("valid", True), arrays[_DEPTH], 1)

    def back_up(level: tuple[Array, Array]) -> tuple[Array, Array]:
        height, values = level
        best = largest(block.mask(block.rewards + block.expect(values)))
        return height + 1, jnp.where(height < depth, best, values)

    leaves = arrays.get("values", 0 * arrays["discount"])
    leaves = jnp.broadcast_to(jnp.where(arrays.get("terminal", False), 0, leaves), block.shape[1:])
    values = jax.lax.while_loop(lambda c: c[0] < depth.max(), back_up, (jnp.int32(1), leaves))[1]
    scores = block.rewards + block.expect(values)
    # NaN marks an overflow, which would otherwise look like a forbidden action.
    return {"scores": block.mask(jnp.where(jnp.isfinite(scores), scores, jnp.nan)).swapaxes(0, 1)}


def _job(arrays: Arrays, _: None) -> Arrays:
    shared = {name: array for name, array in arrays.items() if name != "start_state"}
    members, searches = math.prod(batch_shape(arrays)), math.prod(batch_shape(shared))
    states, actions, outcomes = model_sizes(arrays)

    def search_everywhere() -> Array:
        layout = choose_layout(shared, searches, True)
        scores = map_members(_expectimax, shared, None, layout)["scores"]
        return _row(scores, arrays["start_state"])

    def search(capacities: list[int]) -> Array:
        if not capacities:
            return search_everywhere()
        entries = capacities[0] * actions * outcomes
        layout = Layout(1 if on_cpu() else max(1, _ACCELERATOR_ENTRIES // entries), entries)
        near = map_members(_search_nearby, arrays, capacities[0], layout)
        if is_traced(near):
            fits = near["fits"].all()
            return jax.lax.cond(fits, lambda: near["scores"], lambda: search(capacities[1:]))
        return near["scores"] if near["fits"].all() else search(capacities[1:])

    affordable = states * searches / max(members * _COST_OF_FINDING, 1)
    # One wide row would bring in more states than there is room for.
    sparse = ("next_states" in arrays or "outcomes" in arrays) and "extra_pairs" not in arrays
    scores = search([size for size in _CAPACITIES if sparse and size <= affordable])
    return _decide(scores, arrays.get("valid", np.True_))


def _search_nearby(arrays: Arrays, capacity: int) -> Arrays:
    """The root's action values `[A, L]`, which are right if the states near it `fits`."""
    arrays, static = split_static(arrays)
    shared = {name: a[..., 0] for name, a in arrays.items() if a.shape[-1] < len(arrays[_DEPTH])}
    own = {name: array for name, array in arrays.items() if name not in shared}
    nearby, fits = jax.vmap(lambda lane: _restrict(shared | static | lane, capacity), -1, -1)(own)
    scores = _expectimax(nearby, None)["scores"]
    return {
        "scores": jnp.take_along_axis(scores, nearby["start_state"][None, None], 0)[0],
        "fits": fits,
    }


def _restrict(arrays: Arrays, capacity: int) -> tuple[Arrays, Array]:
    """One member's model on the states within its depth of the root, and whether they all fit.

    The farthest states' successors come out wrong, but the search does not look that far.
    """
    root, none = arrays["start_state"], model_sizes(arrays)[0]

    def rows(states: Array) -> Arrays:
        states = jnp.minimum(states, none - 1)
        found = {name: array[states] for name, array in arrays.items() if RANKS.get(name)}
        if outcomes := arrays.get("outcomes"):
            found |= outcomes.table(functools.partial(outcomes.row, arrays), states)._asdict()
        return found

    def spread(found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        distance, states, _ = found
        near = rows(states)
        possible = (near["probabilities"] > 0) & (states < none)[:, None, None]
        reached = jnp.append(jnp.where(possible, near["next_states"], root), states)
        reached = jnp.sort(reached, stable=False)
        places = jnp.cumsum(jnp.diff(reached, prepend=reached[0]) > 0)
        more = jnp.full(capacity + 1, none, states.dtype).at[places].set(reached, mode="drop")
        settled = (more[:-1] == states).all()
        return jnp.where(settled, arrays[_DEPTH], distance + 1), more[:-1], more[-1] == none

    start = jnp.int32(0), jnp.full(capacity, none, jnp.int32).at[0].set(root), jnp.asarray(True)
    _, states, fits = jax.lax.while_loop(lambda c: (c[0] < arrays[_DEPTH]) & c[2], spread, start)
    nearby = {name: array for name, array in arrays.items() if name in RANKS} | rows(states)
    for name in ("next_states", "start_state"):
        nearby[name] = jnp.minimum(jnp.searchsorted(states, nearby[name]), capacity - 1)
    return nearby | {_DEPTH: jnp.where(fits, arrays[_DEPTH], 1)}, fits


@jax.jit
def _row(scores: Array, state: Array) -> Array:
    return jnp.vectorize(lambda table, row: table[row], signature="(s,a),()->(a)")(scores, state)


@jax.jit
def _decide(scores: Array, valid: Array) -> Arrays:
    scores = jnp.moveaxis(scores, -1, 0)
    overflowed = jnp.isnan(scores).any(0)
    status = jnp.where(overflowed, int(Status.PRECISION_LIMIT), int(Status.CONVERGED))
    results = {
        "action": jnp.where(overflowed, -1, greedy(scores)),
        "q_values": scores,
        "visits": (scores != -jnp.inf).astype(jnp.int32),
        "status": status.astype(jnp.int32),
    }
    results = blank_invalid({"valid": valid}, results)
    return results | {name: jnp.moveaxis(results[name], 0, -1) for name in ("q_values", "visits")}
