"""What the background planners carry along, and what they return."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.background.learned_model import LearnedModel
from jaxplan.background.priority_queue import Queue
from jaxplan.background.values import Values
from jaxplan.models.status import Checked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Walk:
    """Where an agent is. Sums are pairs of floats to be added, so that they never stall.

    Attributes:
        position: the state, or -1 between episodes.
        episode_steps: the length of the episode so far.
        episode_return: its undiscounted reward so far.
        total_reward: the reward over all episodes.
    """

    position: Array
    episode_steps: Array
    episode_return: tuple[Array, Array]
    total_reward: tuple[Array, Array]

    @classmethod
    def start(cls, dtype: np.dtype) -> "Walk":
        """Before the first episode."""
        zero = jnp.zeros((), dtype)
        return cls(jnp.int32(-1), jnp.int32(0), (zero, zero), (zero, zero))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RunState:
    """All that a run needs to go on. Every array has the batch axes in front.

    Attributes:
        steps: the real steps taken, which is what random numbers and schedules go by.
        values: the action values.
        walk: the episode under way.
        model: what has been seen, for the Dyna family.
        last_tried: `[S, A]`, the number of steps when each pair was last taken, for Dyna-Q+.
        queue: the pairs that wait for an update, for prioritized sweeping.
        links: the lists of predecessors, for prioritized sweeping.
    """

    steps: Array
    values: Values
    walk: Walk
    model: LearnedModel | None = None
    last_tried: Array | None = None
    queue: Queue | None = None
    links: Array | None = None

    def replace(self, **fields: Any) -> "RunState":
        """The same state with other `fields`."""
        return dataclasses.replace(self, **fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Run(Checked):
    """What an agent has learned, and how it fared. Totals count on from those in `init`.

    Attributes:
        q_values: `[..., S, A]`, with -inf where the action is not allowed.
        num_updates: `[...]`, of action values, real and planned. It stops at 2^31 - 1.
        update_counts: `[..., S, A]`.
        status: `[...]`, codes of `Status`. `CONVERGED` says that the run was completed, and
            promises nothing of `q_values`.
        state: to pass as `init`.
        cumulative_reward: `[..., T]`, after each step of a run counted in steps.
        episode_lengths: `[..., E]`, in a run counted in episodes.
        episode_returns: `[..., E]`, undiscounted.
        episode_truncated: `[..., E]`, whether the limit on its steps ended the episode.
    """

    q_values: Array
    num_updates: Array
    update_counts: Array
    status: Array
    state: RunState = dataclasses.field(metadata={"carry": True})
    cumulative_reward: Array | None = None
    episode_lengths: Array | None = None
    episode_returns: Array | None = None
    episode_truncated: Array | None = None
