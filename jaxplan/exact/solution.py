"""What the exact solvers return."""

import dataclasses

import jax
from jax import Array

from jaxplan.models.status import Checked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution(Checked):
    """Values and a policy, with a guarantee.

    Attributes:
        values: `[..., S]`.
        policy: `[..., S]`. From `evaluate_policy`, the policy that was given.
        action_gap: `[..., S]`, the best action value less the second best. It is infinite where
            one action is allowed, and NaN where the value is not finite.
        error_bound: `[...]`. No finite value is further than this from the truth, or from what
            `policy` earns.
        iterations: `[...]`, how many times the values were updated.
        status: `[...]`, codes of `Status`.
        history: `[..., n, S]`, the textbook iterates if `record=n` asked for them.
        policy_history: `[..., n, S]`, the policy behind each of those iterates.
    """

    values: Array
    policy: Array
    action_gap: Array
    error_bound: Array
    iterations: Array
    status: Array
    history: Array | None = None
    policy_history: Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FiniteHorizonSolution(Checked):
    """Values and actions for each step of a finite horizon.

    Attributes:
        values: `[..., T + 1, S]`. Row t has T - t steps to go.
        policy: `[..., T, S]`, or `[..., T, S, A]` if a stochastic policy was given.
        action_gap: `[..., T, S]`, as in `Solution`.
        error_bound: `[...]`, the most that rounding can have moved a finite value.
        status: `[...]`, codes of `Status`.
    """

    values: Array
    policy: Array
    action_gap: Array
    error_bound: Array
    status: Array
