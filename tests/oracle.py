"""Slow, plain solutions in NumPy's longest floats. Nothing here calls a jaxplan solver."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components, shortest_path

LONG = np.longdouble


class Model(NamedTuple):
    moves: np.ndarray  # [S, A, S]
    ending: np.ndarray  # [S, A]
    rewards: np.ndarray
    size: np.ndarray
    allowed: np.ndarray


def tabulate(mdp, member=()):
    """One member as stored, with each row and its termination summing to exactly 1."""
    ranks = {"terminal": 1, "rewards": 2, "termination": 2, "allowed": 2}

    def field(name, default):
        array = getattr(mdp, name)
        if array is None:
            return default
        array = np.asarray(array)
        return np.broadcast_to(array, mdp.batch_shape + array.shape[-ranks.get(name, 3) :])[member]

    p = field("probabilities", None).astype(LONG)
    states, actions, _ = p.shape
    termination = field("termination", np.zeros((states, actions))).astype(LONG)
    whole = p.sum(-1) + termination
    whole[whole == 0] = 1
    p, termination = p / whole[..., None], termination / whole
    base = field("rewards", None).astype(LONG)
    paid = base[..., None] + field("transition_rewards", 0 * p)
    done = field("done", np.zeros(p.shape, bool))
    successors = field("next_states", np.broadcast_to(np.arange(states), (states, actions, states)))
    moves = np.zeros((states, actions, states), LONG)
    s, a, _ = np.indices(p.shape)
    np.add.at(moves, (s, a, successors), p * ~done)
    live = ~field("terminal", np.zeros(states, bool))[:, None]
    return Model(
        moves * live[..., None],
        np.where(live, termination + (p * done).sum(-1), 1),
        live * (termination * base + (p * paid).sum(-1)),
        live * (termination * abs(base) + (p * abs(paid)).sum(-1)),
        field("allowed", np.ones((states, actions), bool)),
    )


def eliminate(moves, leak, rhs):
    """Solves x = rhs + moves @ x by state reduction, which subtracts nothing."""
    moves, leak, rhs = moves.copy(), leak.copy(), rhs.astype(LONG).reshape(len(leak), -1)
    for k in range(len(leak)):
        rest = slice(k + 1, None)
        pivot = leak[k] + moves[k, rest].sum()
        moves[k], leak[k], rhs[k] = moves[k] / pivot, leak[k] / pivot, rhs[k] / pivot
        into = moves[rest, k].copy()
        moves[rest, rest] += np.outer(into, moves[k, rest])
        leak[rest] += into * leak[k]
        rhs[rest] += np.outer(into, rhs[k])
    for k in reversed(range(len(leak))):
        rhs[k] += moves[k, k + 1 :] @ rhs[k + 1 :]
    return rhs


def chain(model, policy, discount):
    """The discounted moves, leak, rewards and sizes under a policy."""
    policy, discount = np.asarray(policy), LONG(discount)
    weights = np.eye(model.rewards.shape[1])[policy] if policy.ndim == 1 else policy.astype(LONG)
    weights = weights / weights.sum(-1, keepdims=True)
    ending, rewards, size = ((weights * x).sum(1) for x in model[1:4])
    moves = (weights[..., None] * model.moves).sum(1)
    return discount * moves, 1 - discount + discount * ending, rewards, size


def evaluate(model, policy, discount):
    """A policy's values, which may be infinite or NaN, and each state's scale."""
    moves, leak, rewards, size = chain(model, policy, discount)
    gains = losses = level = np.zeros(len(leak), bool)
    if (leak == 0).any():
        reaches = np.isfinite(shortest_path((moves > 0).astype(float), unweighted=True))
        count, labels = connected_components(moves > 0, connection="strong")
        for inside in (labels == label for label in range(count)):
            if leak[inside].any() or moves[inside][:, ~inside].any():
                continue
            inner = moves[inside][:, inside].astype(float)
            system = np.vstack([inner.T - np.eye(len(inner)), np.ones(len(inner))])
            share = np.linalg.lstsq(system, np.eye(len(inner) + 1)[-1])[0]
            gain, stake = share @ rewards[inside], share @ abs(rewards[inside])
            leads = reaches[:, inside].any(1)
            gains = gains | leads & (gain > 1e-6 * stake)
            losses = losses | leads & (gain < -1e-6 * stake)
            level = level | leads & (stake > 0)
            moves[inside], leak[inside] = 0, 1
    values, scale = eliminate(moves, leak, np.stack([rewards, size], 1)).T
    cases = [gains & losses, gains, losses, level]
    return np.select(cases, [np.nan, np.inf, -np.inf, np.nan], values), scale


def optimal(model, discount, policy=None):
    """The optimal values by policy iteration, from a policy that ends."""
    policy = model.allowed.argmax(1) if policy is None else np.array(policy)
    leak = 1 - LONG(discount) + LONG(discount) * model.ending
    while True:
        values, scale = evaluate(model, policy, discount)
        change = (model.moves * (values - values[:, None, None])).sum(-1)
        gain = model.rewards + LONG(discount) * change - leak * values[:, None]
        noise = 64 * np.finfo(LONG).eps * (scale[:, None] + model.moves @ scale)
        gain = np.where(model.allowed, gain - noise, -np.inf)
        better = np.where(gain.max(1) > 0, gain.argmax(1), policy)
        if (better == policy).all():
            return values
        policy = better


def best_of_all_policies(model, discount):
    """The optimal values by trying every policy. The order is +inf, finite, NaN, -inf."""
    choices = [np.flatnonzero(row) for row in model.allowed]
    outcomes = np.array([evaluate(model, p, discount)[0] for p in itertools.product(*choices)])
    best = np.where(np.isnan(outcomes), -np.inf, outcomes).max(0)
    return np.where((best == -np.inf) & np.isnan(outcomes).any(0), np.nan, best)


def visits(model, policy, discount):
    """The matrix inv(I - discount P) of a policy that ends."""
    moves, leak, _, _ = chain(model, policy, discount)
    return eliminate(moves, leak, np.eye(len(leak)))
