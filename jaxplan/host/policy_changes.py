"""Tells real changes of policy across discounts from flips between tied actions.

An action is *plausible* at a discount if the solver's error leaves room for it to be the best. A
state's action changes only where no one action stays plausible, which gives the fewest changes
that the results prove.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxplan import Solution, Status, evaluate_policy, q_values
from jaxplan.models.mdp import MDP

_ROUNDING = 16 * np.finfo(np.float64).eps


def steady_policy(mdp: MDP, discounts: np.ndarray, solution: Solution, rtol: float) -> np.ndarray:
    """`[D, S]`, optimal actions that change as seldom as they can.

    Args:
        mdp: one model, in float64.
        discounts: `[D]`, rising.
        solution: the model solved under `discounts`.
        rtol: the tolerance that it was solved to.
    """
    values, chosen = np.asarray(solution.values), np.asarray(solution.policy)
    finite = np.isfinite(values)
    sizes = np.where(finite, abs(values), 0)
    bound = np.asarray(solution.error_bound)[:, None]
    stalled = np.asarray(solution.status)[:, None] == Status.PRECISION_LIMIT
    worth = np.asarray(q_values(mdp, values, discounts))
    unsigned = _without_signs(mdp)

    def errors(scale: np.ndarray | float) -> np.ndarray:
        return np.where(stalled, bound, np.fmin(bound, rtol * scale))

    def plausible_within(error: np.ndarray) -> np.ndarray:
        # One backup adds the successors' errors to the rounding of the action's own terms.
        terms = np.asarray(q_values(unsigned, sizes + error / _ROUNDING, discounts))
        margin = _ROUNDING * np.fmax(terms, 0)
        with np.errstate(invalid="ignore"):
            floor = np.fmax.reduce(worth - margin, axis=-1, keepdims=True)
            plausible = (worth + margin >= floor) | ~finite[..., None]
        np.put_along_axis(plausible, chosen[..., None], True, axis=-1)
        return plausible if mdp.allowed is None else plausible & np.asarray(mdp.allowed)

    # The uniform bound would hide changes at states of tiny value, so each state gets its own
    # error: rtol times its discounted sum of |reward|. That sum costs a second solve, which is
    # skipped if the least and the most that it could be lead to the same answer.
    error = errors(sizes)
    plausible = plausible_within(error)
    policy = fewest_changes(plausible)
    if (policy != fewest_changes(plausible_within(errors(np.inf)))).any():
        scale = np.asarray(evaluate_policy(unsigned, chosen, discounts).values)
        error = errors(np.fmax(scale, sizes))
        plausible = plausible_within(error)
        policy = fewest_changes(plausible)

    if discounts[-1] == 1 and (policy[-1] != chosen[-1]).any():
        # Undiscounted, a free loop ties with progress, so a plausible action may earn nothing.
        earned = evaluate_policy(mdp, policy[-1], 1.0)
        slack = np.fmin(float(earned.error_bound), rtol * sizes[-1]) + error[-1]
        enough = np.asarray(earned.values) >= values[-1] - slack
        last = np.where(enough, policy[-1], chosen[-1])
        plausible[-1] = last[:, None] == np.arange(mdp.num_actions)
        policy = fewest_changes(plausible)
    return policy


def fewest_changes(plausible: np.ndarray) -> np.ndarray:
    """`[D, S]` actions from the `[D, S, A]` mask, each kept for as long as any could be."""
    # survivors[d] holds the actions that have been plausible ever since the state's last change.
    survivors = plausible.copy()
    for index in range(1, len(plausible)):
        common = survivors[index - 1] & plausible[index]
        np.copyto(survivors[index], common, where=common.any(-1, keepdims=True))
    policy = survivors.argmax(-1)
    states = np.arange(policy.shape[1])
    for index in reversed(range(len(policy) - 1)):
        later = policy[index + 1]
        np.copyto(policy[index], later, where=survivors[index, states, later])
    return policy


def _without_signs(mdp: MDP) -> MDP:
    paid: Any = {name: abs(a) for name, a in mdp.arrays.items() if name.endswith("rewards")}
    return dataclasses.replace(mdp, **paid)
