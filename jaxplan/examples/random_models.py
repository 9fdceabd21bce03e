"""Models drawn at random."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.models.checks import common_batch
from jaxplan.models.keys import typed_keys
from jaxplan.models.mdp import MDP
from jaxplan.models.memory import require_memory
from jaxplan.models.numerics import working_dtype


def random_mdp(
    key: Array,
    num_states: int,
    num_actions: int,
    *,
    num_outcomes: int | None = None,
    termination: ArrayLike | None = None,
) -> MDP:
    """A model with standard normal rewards, and rows of probabilities uniform on the simplex.

    Args:
        key: `[...]`. Each member depends on its own key alone.
        num_states: S.
        num_actions: A.
        num_outcomes: K, for a sparse model whose successors are drawn uniformly with replacement.
            The model is dense if this is None.
        termination: `[...]`, the chance of ending after each step.
    """
    keys = typed_keys(key)
    states = parameters.size("num_states", num_states)
    actions = parameters.size("num_actions", num_actions)
    outcomes = None if num_outcomes is None else parameters.size("num_outcomes", num_outcomes)
    entries = keys.size * states * actions * (outcomes or states)
    require_memory(entries * working_dtype().itemsize, f"a table of {entries:,} probabilities")
    next_states, probabilities, rewards = _draw(keys, states, actions, outcomes)
    ending = None
    if termination is not None:
        chance = parameters.probability("termination", termination)
        common_batch({"key": keys.shape, "termination": chance.shape})
        ending = chance[..., None, None]
        probabilities = probabilities * (1 - ending[..., None])
    if next_states is None:
        return MDP.from_dense(probabilities, rewards, termination=ending)
    return MDP.from_sparse(next_states, probabilities, rewards, termination=ending)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw(
    keys: Array, num_states: int, num_actions: int, num_outcomes: int | None
) -> tuple[Array | None, Array, Array]:
    shape = (num_states, num_actions, num_outcomes or num_states)

    def one_model(key: Array) -> tuple[Array | None, Array, Array]:
        successor_key, weight_key, reward_key = jax.random.split(key, 3)
        # An exponential draw can be exactly 0, which would leave a row of one outcome empty.
        weights = jnp.maximum(jax.random.exponential(weight_key, shape), 1e-30)
        next_states = None
        if num_outcomes is not None:
            next_states = jax.random.randint(successor_key, shape, 0, num_states, jnp.int32)
        rewards = jax.random.normal(reward_key, shape[:2])
        return next_states, weights / weights.sum(-1, keepdims=True), rewards

    draw = one_model
    for _ in keys.shape:
        draw = jax.vmap(draw)
    return draw(keys)
