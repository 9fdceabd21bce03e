"""Batches of random models made to be hard, and the check that a solution keeps its promises."""

import numpy as np
import oracle

from jaxplan import MDP, Status

DISCOUNTS = [0, 0.3, 0.5, 0.9, 0.95, 0.99, 0.999, 0.9999]


def awkward_arrays(rng, count, states, actions, outcomes):
    """Each member draws its own mix of rare moves, idle states, traps, ties and endings."""
    pairs, table = (count, states, actions), (count, states, actions, outcomes)

    def sometimes(chance, share, shape):
        member = (count,) + (1,) * (len(shape) - 1)
        return (rng.random(member) < chance) & (rng.random(shape) < share)

    here = np.arange(states)[:, None, None]
    near = np.clip(here + rng.integers(-1, 2, table), 0, states - 1)
    successors = np.where(sometimes(0.5, 1, table), near, rng.integers(0, states, table))
    successors = np.where(sometimes(0.3, 0.2, (count, states, 1, 1)), here, successors)
    weights = rng.random(table) + 0.01
    weights[..., 1:] *= np.where(sometimes(0.2, 0.3, table), 1e-7, 1)[..., 1:]
    weights[..., 1:] *= ~(sometimes(0.5, 0.5, table) | sometimes(0.2, 1, table))[..., 1:]
    termination = sometimes(0.4, 0.3, pairs) * rng.choice([1e-6, 0.1, 1], pairs)
    weights *= ((1 - termination) / weights.sum(-1))[..., None]

    rewards = np.where(sometimes(0.3, 1, pairs), rng.integers(-2, 3, pairs), rng.normal(size=pairs))
    rewards += 100 * sometimes(0.1, 1, pairs)
    rewards *= ~sometimes(0.4, 0.8, pairs)
    rewards = np.where(sometimes(0.2, 0.1, pairs), -1e9, rewards)
    rewards *= 10.0 ** rng.integers(-6, 7, (count, 1, 1))
    allowed = ~sometimes(0.4, 0.4, pairs)
    allowed[..., -1] |= ~allowed.any(-1)
    extras = {
        "termination": termination,
        "allowed": allowed,
        "terminal": sometimes(0.2, 0.2, (count, states)),
    }
    return successors, weights, rewards, extras


def awkward_models(rng, count, kind, states, actions=3, outcomes=3):
    successors, weights, rewards, extras = awkward_arrays(rng, count, states, actions, outcomes)
    if kind == "sparse":
        paid = rewards[..., None] * rng.integers(-1, 2, weights.shape)
        done = (rng.random(weights.shape) < 0.1) & (rng.random((count, 1, 1, 1)) < 0.3)
        return MDP.from_sparse(
            successors, weights, rewards, transition_rewards=paid, done=done, **extras
        )
    dense = np.zeros((count, states, actions, states))
    np.add.at(dense, (*np.indices(weights.shape)[:3], successors), weights)
    if kind == "shared":
        extras["termination"] = extras["termination"][0]
        return MDP.from_dense(dense[0], rewards, **extras)
    return MDP.from_dense(dense, rewards, **extras)


def looping_models(rng, count, states, actions=2):
    """Small models for discount 1, full of loops that gain, lose, cancel or pay nothing."""
    pairs, table = (count, states, actions), (count, states, actions, 2)
    first = rng.choice([1, 1, 0.5, 0.25], pairs)
    termination = (rng.random(pairs) < rng.random((count, 1, 1)) / 2) * rng.choice([0.5, 1], pairs)
    weights = np.stack([first, 1 - first], -1) * (1 - termination[..., None])
    rewards = rng.choice([-2, -1, -1, 0, 0, 0, 1], pairs) * rng.choice([1, 0.1], (count, 1, 1))
    allowed = rng.random(pairs) < 0.8
    allowed[..., 0] |= ~allowed.any(-1)
    successors = rng.integers(0, states, table)
    return MDP.from_sparse(successors, weights, rewards, termination=termination, allowed=allowed)


def broken_promises(mdp, discounts, solution, evaluated=False, truth=None):
    """What is wrong with each member that has a fault. If `evaluated`, its policy was given."""
    dtype = solution.values.dtype
    rtol = 1e-6 if dtype == np.float64 else 1e-4
    discounts = np.broadcast_to(np.asarray(discounts, dtype), solution.status.shape)
    faults = {}
    fields = (solution.values, solution.policy, solution.error_bound, solution.status)
    for member, (values, policy, bound, status) in enumerate(
        zip(*map(np.asarray, fields), strict=True)
    ):
        model = oracle.tabulate(mdp, member if mdp.batch_shape else ())
        earned, scale = oracle.evaluate(model, policy, discounts[member])
        if evaluated:
            best = earned
        elif truth is not None:
            best = truth(model, discounts[member])
        else:
            best = oracle.optimal(model, discounts[member], policy)
        finite = np.isfinite(best)
        error = np.maximum(abs(values[finite] - best[finite]), abs(values[finite] - earned[finite]))
        # The oracle rounds too.
        error -= 32 * np.finfo(oracle.LONG).eps * (scale[finite] + (truth is not None))
        unmet = error > rtol * scale[finite]
        if not np.array_equal(values[~finite], best[~finite], equal_nan=True):
            faults[member] = f"{values} should be {best}"
        elif not (error <= bound).all():
            faults[member] = f"error {error.max()} exceeds bound {bound}"
        elif not (earned[best == np.inf] == np.inf).all():
            faults[member] = "the policy does not gain for ever"
        elif status != (Status.CONVERGED if finite.all() else Status.UNBOUNDED):
            faults[member] = Status(status).name
        elif unmet.any():
            faults[member] = f"errors {error[unmet]} at scales {scale[finite][unmet]}"
    return faults
