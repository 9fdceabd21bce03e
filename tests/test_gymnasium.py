"""Gymnasium's own models, against a linear program and against play in Gymnasium itself."""

import gymnasium
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import jaxplan

ENVIRONMENTS = {
    "FrozenLake8x8-v1": {},
    "Taxi-v4": {"is_rainy": True},
    "CliffWalkingSlippery-v1": {},
}
DISCOUNTS = [0.99, 1.0]
EPISODES = 400


def make(name):
    return gymnasium.make(name, **ENVIRONMENTS[name]).unwrapped


def least_values_above_their_backup(table, discount, lowest):
    rows = scipy.sparse.dok_array((len(table) * len(table[0]), len(table)))
    rewards = np.zeros(rows.shape[0])
    for state, actions in table.items():
        for action, outcomes in actions.items():
            row = state * len(actions) + action
            rows[row, state] -= 1
            for probability, successor, reward, done in outcomes:
                rewards[row] += probability * reward
                rows[row, successor] += discount * probability * (not done)
    program = scipy.optimize.linprog(np.ones(len(table)), rows, -rewards, bounds=(lowest, None))
    assert program.success
    return program.x


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_values_are_optimal_and_the_policy_earns_them(name, precision):
    env = make(name)
    solution = jaxplan.solve(jaxplan.MDP.from_gymnasium(env), DISCOUNTS)
    solution.check()
    results = zip(DISCOUNTS, np.asarray(solution.values), np.asarray(solution.policy), strict=True)
    for discount, values, policy in results:
        # The lake has free loops, which are worth 0.
        lowest = 0 if name.startswith("Frozen") else None
        expected = least_values_above_their_backup(env.P, discount, lowest)
        tolerance = 2e-4 if precision == np.float32 else 2e-6
        np.testing.assert_allclose(values, expected, atol=tolerance * abs(expected).max())

        surprises = [play(env, policy, values, discount, seed) for seed in range(EPISODES)]
        assert abs(np.mean(surprises)) <= 4 * np.std(surprises) / np.sqrt(EPISODES) + 1e-4


def play(env, policy, values, discount, seed):
    """One episode's return, less the value of its first state."""
    state, _ = env.reset(seed=seed)
    surprise = -values[state]
    for step in range(100_000):
        state, reward, ended, _, _ = env.step(policy[state])
        surprise += discount**step * reward
        if ended:
            return surprise
    raise AssertionError("the policy does not end")
