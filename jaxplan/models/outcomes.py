"""A model's rows, computed on demand from a user's function."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.carried import Carried
from jaxplan.models.numerics import long_sum

# A chunk has to outweigh the cost of dispatching it, and on a CPU to stay in cache.
_CPU_CHUNK_ENTRIES = 2**18
_ACCELERATOR_CHUNK_ENTRIES = 2**24
# Sums over long rows are vectorised across states.
_FEWEST_STATES = 16


class Row(NamedTuple):
    """The K outcomes of a pair."""

    next_states: Array
    probabilities: Array
    transition_rewards: Array
    done: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What a function model holds besides arrays. Planners compile once for equal ones.

    It travels among a job's arrays, as a pytree without leaves.

    Attributes:
        function: the user's.
        structure: of the function's constants and its params.
        names: what the leaves of that structure are called among the arrays.
        sizes: S, A and K.
        precision: the dtype of probabilities and rewards.
        ends: whether the function returns `done`.
        pays: false to ignore its rewards.
    """

    function: Carried
    structure: Any
    names: tuple[str, ...]
    sizes: tuple[int, int, int]
    precision: np.dtype
    ends: bool
    pays: bool = True

    def raw(self, arrays: dict[str, Array], state: Array, action: Array) -> Row:
        """What the function returns for one member, whose params are among `arrays`."""
        constants, params = self.structure.unflatten(arrays[name] for name in self.names)
        successors, probabilities, rewards, *done = self.function(constants, params, state, action)
        parts = (
            jnp.asarray(successors),
            jnp.asarray(probabilities).astype(self.precision),
            jnp.asarray(rewards).astype(self.precision),
            jnp.asarray(done[0] if done else False),
        )
        return Row(*(jnp.broadcast_to(part, self.sizes[-1:]) for part in parts))

    def row(self, arrays: dict[str, Array], state: Array, action: Array) -> Row:
        """The row as a table would store it. That of a forbidden action is merely harmless."""
        successors, probabilities, rewards, done = self.raw(arrays, state, action)
        probabilities = jnp.where((probabilities >= 0) & (probabilities <= 2), probabilities, 0)
        total = long_sum(probabilities)
        return Row(
            jnp.clip(successors.astype(jnp.int32), 0, self.sizes[0] - 1),
            probabilities * (1 / jnp.where(total > 0.5, total, 1)),
            jnp.where(jnp.isfinite(rewards) & self.pays, rewards, 0),
            done.astype(bool),
        )

    def table(self, row: Callable[[Array, Array], Any], states: Array) -> Any:
        """`row(state, action)` for each of `states` and every action: `[states, A, ...]`."""
        actions = jnp.arange(self.sizes[1], dtype=jnp.int32)
        return jax.vmap(jax.vmap(row, (None, 0)), (0, None))(states, actions)


def is_idle(rows: dict[str, Array], states: Array) -> Array:
    """Whether each outcome of `states` is impossible, or stays there and pays nothing."""
    successors = rows.get("next_states", jnp.arange(rows["probabilities"].shape[-1]))
    eventful = (successors != states) | (rows.get("transition_rewards", 0) != 0)
    return ~(eventful & (rows["probabilities"] > 0))


def fold_chunks(
    step: Callable[[Any, Array, Array], Any], start: Any, num_states: int, entries: int
) -> Any:
    """Carries `start` through `step(carry, states, fresh)` for each chunk of the states.

    The last chunk overlaps the one before, and `fresh` marks the states not met yet. Each state
    has `entries` outcomes.
    """
    length = _chunk_length(num_states, entries)

    def advance(index: Array, carry: Any) -> Any:
        first = jnp.asarray(index, jnp.int32) * length
        states = jnp.minimum(first, num_states - length) + jnp.arange(length, dtype=jnp.int32)
        return step(carry, states, states >= first)

    return jax.lax.fori_loop(0, -(-num_states // length), advance, start)


def map_chunks(
    function: Callable[[Array], Any],
    num_states: int,
    entries: int,
    axis: int = 0,
    after: Any = None,
) -> Any:
    """`function(states)` for all the states, which lie along `axis` of each result.

    The results are not allocated until the arrays in `after` are ready. XLA would otherwise fill
    them with zeros as early as it can, and hold them through whatever comes between.
    """
    length = _chunk_length(num_states, entries)
    # A derivative evaluates each chunk again, since keeping them all would tabulate the model.
    function = jax.checkpoint(function, prevent_cse=False)

    def blank(part: Any) -> Array:
        shape = (*part.shape[:axis], num_states, *part.shape[axis + 1 :])
        filler = sum(leaf.ravel()[0] > 0 for leaf in jax.tree.leaves(after))
        return jnp.full(shape, filler, part.dtype)

    def store(results: Any, states: Array, _: Array) -> Any:
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, states[0], axis),
            results,
            function(states),
        )

    shapes = jax.eval_shape(function, jax.ShapeDtypeStruct((length,), jnp.int32))
    return fold_chunks(store, jax.tree.map(blank, shapes), num_states, entries)


def _chunk_length(num_states: int, entries: int) -> int:
    most = _CPU_CHUNK_ENTRIES if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_ENTRIES
    length = max(most // entries, min(_FEWEST_STATES, _ACCELERATOR_CHUNK_ENTRIES // entries), 1)
    chunks = -(-num_states // length)
    return -(-num_states // chunks)
