"""Optimal values and policies over an infinite horizon, and the values of a given policy.

The optimal values v are the solution of the Bellman equation

    v(s) = max over a of  r(s, a) + discount * sum over s' of p(s' | s, a) v(s').

Every solver here stops on the same proof, not on the size of its last step: each state's error is
at most `atol + rtol * scale`, where its scale is the expected discounted sum of |reward| from it.
Their values can be differentiated, by the rule in `derivatives`.
"""

import copy
import dataclasses
from collections.abc import Callable

from jax.typing import ArrayLike

from jaxplan.exact import methods
from jaxplan.exact.derivatives import frozen, with_derivatives
from jaxplan.exact.history import record_backups, record_evaluations
from jaxplan.exact.solution import Solution
from jaxplan.exact.stages import run_stages
from jaxplan.models.mdp import MDP
from jaxplan.operators.batching import Arrays
from jaxplan.operators.problem import Problem, static_count


def solve(
    mdp: MDP,
    discount: ArrayLike,
    *,
    rtol: ArrayLike | None = None,
    atol: ArrayLike = 0,
    initial_values: ArrayLike | None = None,
) -> Solution:
    """The optimal values and a policy that earns them, by the fastest method for each member.

    Args:
        mdp: a model or a batch of them.
        discount: `[...]`, from 0 to 1.
        rtol: `[...]`, the error allowed in each state, as a share of that state's scale. The
            default is 1e-4 in float32 and 1e-6 in float64.
        atol: `[...]`, further error allowed in each state.
        initial_values: `[..., S]`, a guess. It changes the time taken, not the answer.

    >>> import jaxplan
    >>> jaxplan.solve(jaxplan.examples.taxi(), [0.5, 0.95]).policy.tolist()
    [[1, 0, 1], [1, 1, 1]]
    """
    return _run(_problem(mdp, discount, rtol, atol, initial_values), methods.fastest)


def value_iteration(
    mdp: MDP,
    discount: ArrayLike,
    *,
    rtol: ArrayLike | None = None,
    atol: ArrayLike = 0,
    initial_values: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    record: int = 0,
) -> Solution:
    """`solve` by repeated backups.

    The result is shifted to the middle of its error bounds, so it needs far fewer steps than the
    plain iterates do.

    Args:
        mdp, discount, rtol, atol, initial_values: as in `solve`.
        max_iterations: `[...]`, the most updates of the values. There is no default limit.
        record: how many plain iterates to keep in `history`, starting with the first backup.
    """
    problem = _problem(mdp, discount, rtol, atol, initial_values, max_iterations)
    return _run(problem, methods.value_iteration, record_backups, record)


def modified_policy_iteration(
    mdp: MDP,
    discount: ArrayLike,
    *,
    sweeps: ArrayLike = 20,
    rtol: ArrayLike | None = None,
    atol: ArrayLike = 0,
    initial_values: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    record: int = 0,
) -> Solution:
    """`solve` by taking the greedy policy and backing it up a few times, over and over.

    Args:
        mdp, discount, rtol, atol, initial_values, max_iterations, record: as in `value_iteration`.
        sweeps: `[...]`, backups per iteration. 1 gives value iteration.
    """
    problem = _problem(mdp, discount, rtol, atol, initial_values, max_iterations)
    problem.count("sweeps", sweeps, 1)
    return _run(problem, methods.modified_policy_iteration, record_backups, record)


def policy_iteration(
    mdp: MDP,
    discount: ArrayLike,
    *,
    initial_policy: ArrayLike | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike = 0,
    initial_values: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
    record: int = 0,
) -> Solution:
    """`solve` by evaluating a policy and improving it, over and over. A tie keeps the action.

    Args:
        mdp, discount, rtol, atol, initial_values: as in `solve`.
        initial_policy: integers `[..., S]`. The default is greedy for `initial_values`.
        max_iterations: `[...]`, the most evaluations.
        record: how many evaluations to keep in `history`. The last repeats once it is stable.
    """
    problem = _problem(mdp, discount, rtol, atol, initial_values, max_iterations)
    if initial_policy is not None:
        problem.actions("initial_policy", initial_policy, "incumbent")
    return _run(problem, methods.policy_iteration, record_evaluations, record)


def evaluate_policy(
    mdp: MDP,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    rtol: ArrayLike | None = None,
    atol: ArrayLike = 0,
) -> Solution:
    """The values of `policy`, with the guarantees of `solve`.

    Args:
        mdp, discount, rtol, atol: as in `solve`.
        policy: integer actions `[..., S]`, or floating probabilities `[..., S, A]`.

    Returns:
        A solution that holds `policy` itself, and the gaps between its action values.
    """
    problem = _problem(mdp, discount, rtol, atol)
    problem.policy("policy", policy)
    solution = _run(problem, methods.fastest)
    return dataclasses.replace(solution, policy=problem.given_policy(solution.status))


def _run(
    problem: Problem,
    method: methods.Method,
    recorder: Callable[[Problem, int], Arrays] = record_backups,
    record: int = 0,
) -> Solution:
    """Solves without derivatives, and then gives the solution its own."""
    fixed = copy.copy(problem)
    fixed.added = frozen(problem.added)
    history = recorder(fixed, static_count("record", record))
    fields = {k: v for k, v in vars(run_stages(fixed, method)).items() if v is not None}
    return Solution(**with_derivatives(problem.arrays(), fields | history, fixed.may_be_one))


def _problem(
    mdp: MDP,
    discount: ArrayLike,
    rtol: ArrayLike | None,
    atol: ArrayLike,
    initial_values: ArrayLike | None = None,
    max_iterations: ArrayLike | None = None,
) -> Problem:
    problem = Problem(mdp, discount)
    problem.tolerances(rtol, atol)
    if initial_values is not None:
        problem.values("initial_values", initial_values)
    if max_iterations is not None:
        problem.count("max_iterations", max_iterations, 0)
    return problem
