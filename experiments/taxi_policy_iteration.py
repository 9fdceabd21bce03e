"""Policy iteration on the three-zone taxi, one evaluation at a time.

The driver never quits, and the discount is 0.95. From always cruising, each round evaluates the
policy and switches every zone to its best action value. No value ever falls, and on a tie the
current action stays.

What decides is the action value, not the fare. Cruising pays more at the market (4.5 against 3.8),
yet switching the best policy to it lowers the value of every zone. And however small a true gap
between action values is, it still switches the action.
"""

from collections.abc import Iterator

import numpy as np
from comparison import Figure, action_names, run

import jaxplan

DISCOUNT = 0.95
STATION, MARKET, CAMPUS = range(3)
CRUISE, STAND = range(2)


def improve(mdp: jaxplan.MDP, *policy: int) -> jaxplan.Solution:
    solution = jaxplan.policy_iteration(mdp, DISCOUNT, initial_policy=np.array(policy), record=4)
    solution.check()
    return solution


def from_always_cruising(taxi: jaxplan.MDP) -> Iterator[Figure]:
    solution = improve(taxi, CRUISE, CRUISE, CRUISE)
    values, policies = np.asarray(solution.history), np.asarray(solution.policy_history)
    yield Figure("evaluations", solution.iterations, 3)
    expected = {
        "cruise-cruise-cruise": (102.87, 101.47, 103.31),
        "stand-cruise-stand": (119.93, 116.41, 119.73),
        "stand-stand-stand": (122.54, 119.59, 122.37),
    }
    for step, (policy, worth) in enumerate(expected.items()):
        yield Figure(f"policy {step + 1}", action_names(taxi, policies[step]), policy)
        yield Figure(f"values {step + 1}", values[step], worth, 2)
    q_values = jaxplan.q_values(taxi, values[0], DISCOUNT)
    yield Figure("first action values of stand", q_values[:, STAND], (104.56, 101.43, 104.13), 2)
    yield Figure("values that ever fall", np.sum(np.diff(values, axis=0) < 0), 0)


def with_ties(taxi: jaxplan.MDP) -> Iterator[Figure]:
    twins = jaxplan.MDP.from_dense(
        taxi.probabilities[:, [STAND, STAND]], taxi.rewards[:, [STAND, STAND]]
    )
    yield Figure("two equal actions, from 1, 0, 1", improve(twins, 1, 0, 1).policy, (1, 0, 1))


def for_the_higher_fare(taxi: jaxplan.MDP) -> Iterator[Figure]:
    policies = np.array([[STAND, STAND, STAND], [STAND, CRUISE, STAND]])
    best, tempted = (jaxplan.evaluate_policy(taxi, each, DISCOUNT).values for each in policies)
    q_values = jaxplan.q_values(taxi, best, DISCOUNT)
    yield Figure("always stand: cruise, stand at market", q_values[MARKET], (119.22, 119.59), 2)
    yield Figure("zones worse off if the market cruises", np.sum(tempted < best), 3)


def across_a_small_gap(taxi: jaxplan.MDP) -> Iterator[Figure]:
    solution = improve(taxi, CRUISE, STAND, CRUISE)
    values, policies = np.asarray(solution.history), np.asarray(solution.policy_history)
    q_values = jaxplan.q_values(taxi, values[0], DISCOUNT)
    yield Figure("cruise-stand-cruise: the same two", q_values[MARKET], (101.26, 101.24), 2)
    yield Figure("the market then switches to", action_names(taxi, policies[1, [MARKET]]), "cruise")


def figures() -> Iterator[Figure]:
    taxi = jaxplan.examples.taxi()
    for part in (from_always_cruising, with_ties, for_the_higher_fare, across_a_small_gap):
        yield from part(taxi)


if __name__ == "__main__":
    run(figures)
