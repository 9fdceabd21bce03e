"""What a careful user would write in NumPy and SciPy, for one dense model `[S, A, S]` at a time."""

import numpy as np
import scipy.special
import scipy.stats
from quantecon.markov import DiscreteDP, gth_solve
from quantecon.markov import backward_induction as quantecon_induction

HORIZON, ROLLOUTS, DEPTH, TEMPERATURE = 50, 200, 4, 0.5


def guess(states):
    return np.cos(np.arange(states))


def q_values(table, rewards, discount, values=None):
    values = guess(len(table)) if values is None else values
    return rewards + discount * (table.reshape(-1, len(table)) @ values).reshape(rewards.shape)


def bellman_residual(table, rewards, discount):
    return q_values(table, rewards, discount).max(1) - guess(len(table))


def evaluate_policy(table, rewards, discount):
    return np.linalg.solve(np.eye(len(table)) - discount * table[:, 0], rewards[:, 0])


def expected_visits(table, _, discount):
    identity = np.eye(len(table))
    return np.linalg.solve((identity - discount * table[:, 0]).T, identity[0])


def return_variance(table, rewards, discount):
    values = evaluate_policy(table, rewards, discount)
    spread = discount**2 * (table @ values**2 - (table @ values) ** 2)
    return q_values(table, spread, discount**2, evaluate_policy(table, spread, discount**2))


def stationary_distribution(table, *_):
    return gth_solve(table[:, 0].copy())


def backward_induction(table, rewards, discount):
    return quantecon_induction(DiscreteDP(rewards, table, discount), HORIZON)[0][0]


def soft_solve(table, rewards, discount):
    """Soft policy iteration, which is Newton's method."""
    values = np.zeros(len(table))
    while True:
        scores = q_values(table, rewards, discount, values) / TEMPERATURE
        top = scores.max(1, keepdims=True)
        weights = np.exp(scores - top)
        residual = TEMPERATURE * (top[:, 0] + np.log(weights.sum(1))) - values
        if abs(residual).max() <= 1e-6 * (1 - discount) * abs(values).max():
            return values
        chain = np.einsum("sa,sat->st", weights / weights.sum(1, keepdims=True), table)
        values = values + np.linalg.solve(np.eye(len(table)) - discount * chain, residual)


def heuristic_search(table, rewards, discount):
    values = np.zeros(len(table))
    for _ in range(DEPTH):
        scores = q_values(table, rewards, discount, values)
        values = scores.max(1)
    return scores[0]


def _returns(table, rewards, discount, first_actions):
    """Episodes side by side, from state 0 under action 0 after the first."""
    rng, cumulative = np.random.default_rng(0), table.cumsum(-1)
    states, actions, earned = np.zeros_like(first_actions), first_actions, 0
    for step in range(HORIZON):
        earned += discount**step * rewards[states, actions]
        states = (cumulative[states, actions, :-1] <= rng.random((*states.shape, 1))).sum(-1)
        actions = 0
    return earned


def estimate_value(table, rewards, discount):
    return _returns(table, rewards, discount, np.zeros(ROLLOUTS, int)).mean()


def estimate_q_values(table, rewards, discount):
    actions = np.indices((rewards.shape[1], ROLLOUTS))[0]
    return _returns(table, rewards, discount, actions).mean(1)


def rollout(table, rewards, discount):
    return _returns(table, rewards, 1, np.zeros(1, int))[0]


def exact_error_rate(_, __, discount):
    worse, better = (
        scipy.stats.binom.pmf(np.arange(257), 256, p) for p in (discount - 0.05, discount)
    )
    return worse @ (better.cumsum() - better / 2)


def normal_error_rate(_, __, discount):
    return scipy.special.ndtr(-(1 - discount) * np.sqrt(256 / 2))
