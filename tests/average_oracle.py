"""Long-run averages in NumPy's long double, by trying every policy, and by linear programming."""

import itertools

import numpy as np
import scipy.optimize

LONG = np.longdouble


def tabulate(mdp):
    """Moves `[N, S + 1, A, S + 1]`, rewards, sizes and allowed pairs. The last state is the end."""
    batch, states, actions = mdp.batch_shape, mdp.num_states, mdp.num_actions
    pairs, table = (states, actions), mdp.probabilities.shape[-3:]

    def get(name, default, shape, dtype=LONG):
        array = default if getattr(mdp, name) is None else np.asarray(getattr(mdp, name))
        return np.broadcast_to(array, batch + shape).reshape(-1, *shape).astype(dtype)

    chances, ending = get("probabilities", 0, table), get("termination", 0, pairs)
    allowed, terminal = get("allowed", True, pairs, bool), get("terminal", False, (states,), bool)
    whole = chances.sum(-1) + ending
    whole[whole == 0] = 1
    chances, ending = chances / whole[..., None], ending / whole
    base = get("rewards", 0, pairs)
    paid = base[..., None] + get("transition_rewards", 0, table)
    rewards, sizes = (f(base) * ending + (chances * f(paid)).sum(-1) for f in (np.positive, abs))

    targets = get("next_states", np.arange(table[-1]), table, int)
    targets[get("done", False, table, bool)] = states
    moves = np.zeros((len(base), states + 1, actions, states + 1), LONG)
    np.add.at(moves, (*np.indices(chances.shape)[:3], targets), chances)
    moves[:, :states, :, states] += ending
    still = np.pad(terminal, ((0, 0), (0, 1)), constant_values=True)[..., None]
    rewards, sizes, allowed = (
        np.pad(a, ((0, 0), (0, 1), (0, 0))) for a in (rewards, sizes, allowed)
    )
    moves = np.where((still | ~allowed)[..., None], np.eye(states + 1)[:, None], moves)
    return moves, rewards * ~still, sizes * ~still, allowed | still


def limit(moves):
    """The long-run average of the powers of `moves`. Squaring never subtracts."""
    power = (moves + np.eye(moves.shape[-1])) / 2
    for _ in range(150):
        last, power = power, power @ power
        power /= power.sum(-1, keepdims=True)
        if (abs(power - last) <= 1e-18 * power).all():
            break
    return power


def earned(model, policy):
    """The gains of `policy` `[N, S]`, and its average absolute rewards."""
    policy = np.pad(policy, ((0, 0), (0, 1)))
    moves, rewards, sizes, allowed = (a[(*np.indices(policy.shape), policy)] for a in model)
    shares = limit(moves)
    gains, scale = ((shares @ a[..., None])[:, :-1, 0] for a in (rewards, sizes))
    return np.where(allowed.all(-1, keepdims=True), gains, -np.inf), scale


def best_gains(model):
    """The best gains over all deterministic policies."""
    count, states, actions = model[1].shape
    policies = itertools.product(range(actions), repeat=states - 1)
    return np.max([earned(model, np.tile(policy, (count, 1)))[0] for policy in policies], 0)


def linear_program(moves, rewards, allowed):
    """One model's gains: the least g with `g >= P g` and `g + h >= r + P h`, for some h."""
    own = np.broadcast_to(np.eye(len(moves))[:, None], moves.shape)[allowed]
    step = moves[allowed].astype(float) - own
    result = scipy.optimize.linprog(
        np.repeat([1, 0], len(moves)),
        np.block([[step, 0 * step], [-own, step]]),
        np.concatenate([np.zeros(len(step)), -rewards[allowed].astype(float)]),
        bounds=(None, None),
    )
    assert result.success
    return result.x[: len(moves) - 1]
