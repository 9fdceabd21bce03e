"""What rollouts and decision-time planners return."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxplan.models.status import Checked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Trajectory(Checked):
    """One episode. After it ends, the state stays, the action is -1 and the reward is 0.

    Attributes:
        states: `[..., T + 1]`, from the start state on. For a `Simulator`, a pytree of such.
        actions: `[..., T]`.
        rewards: `[..., T]`.
        done: `[..., T]`, whether the episode has ended after each step.
        status: `[...]`, codes of `Status`.
    """

    states: Any
    actions: Array
    rewards: Array
    done: Array
    status: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Estimate(Checked):
    """The mean return of many episodes. For action values, arrays have a last axis of A.

    Attributes:
        mean: `[...]`. It is -inf for a forbidden action.
        standard_error: `[...]`, of the mean. It is NaN for a single rollout.
        truncated: `[...]`, the share of episodes cut off at `horizon` or at the cap.
        status: `[...]`, codes of `Status`, with no axis of actions.
        difference_error: `[..., A, A]`, the standard error of one action's mean less another's.
    """

    mean: Array
    standard_error: Array
    truncated: Array
    status: Array
    difference_error: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Decision(Checked):
    """The action chosen in one state, and the evidence for it.

    Attributes:
        action: `[...]`.
        q_values: `[..., A]`, estimates. They are -inf for an action that is forbidden or untried.
        visits: `[..., A]`, how much work went into each action.
        status: `[...]`, codes of `Status`.
    """

    action: Array
    q_values: Array
    visits: Array
    status: Array
