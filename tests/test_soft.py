"""soft_solve keeps its bound and its tolerance at any temperature, and names what is not finite."""

import doctest

import jax
import numpy as np
import oracle
import pytest
from awkward import DISCOUNTS, awkward_models, looping_models

import jaxplan
from jaxplan import MDP, Status
from jaxplan.exact import soft

TEMPERATURES = [1e-6, 1e-3, 0.1, 1, 30, 1e6]


def soft_oracle(model, discount, temperature):
    """Values, their scale and the log of the policy, by soft policy iteration in long doubles."""
    discount, temperature = oracle.LONG(discount), oracle.LONG(temperature)
    leak = 1 - discount + discount * model.ending
    values = np.zeros(len(leak), oracle.LONG)
    choosing = temperature * ~model.terminal
    for _ in range(200):
        change = (model.moves * (values - values[:, None, None])).sum(-1)
        gain = model.rewards + discount * change - leak * values[:, None]
        gain = np.where(model.allowed, gain, -np.inf)
        behind = (gain - gain.max(1, keepdims=True)) / temperature
        spread = np.log1p(np.sort(np.exp(behind))[:, :-1].sum(1))
        log_policy = behind - spread[:, None]
        moves, ending, _, size = oracle.chain(model, np.exp(log_policy), discount)
        stake = size + choosing * np.log(model.allowed.sum(1))
        residual = gain.max(1) + choosing * spread
        step, scale = oracle.eliminate(moves, ending, np.stack([residual, stake], 1)).T
        values += step
        if (abs(step) <= 1e-17 * scale).all():
            break
    return values, scale, log_policy


class Model(oracle.Model):
    terminal: np.ndarray


def member_of(mdp, member):
    model = Model(*oracle.tabulate(mdp, member))
    model.terminal = np.zeros(mdp.num_states, bool)
    if mdp.terminal is not None:
        model.terminal = np.asarray(mdp.terminal[member])
    return model


def broken_promises(mdp, discounts, temperatures):
    solution = jax.tree.map(np.asarray, jaxplan.soft_solve(mdp, discounts, temperatures))
    dtype, faults = solution.values.dtype, {}
    rtol = 1e-6 if dtype == np.float64 else 1e-4
    for member, setting in enumerate(np.array([discounts, temperatures], dtype).T):
        model = member_of(mdp, member)
        truth, scale, _ = soft_oracle(model, *setting)
        error = abs(solution.values[member] - truth) - 1e-17 * scale
        policy = solution.policy[member]
        if not error.max() <= solution.error_bound[member]:
            faults[member] = f"error {error.max()} exceeds {solution.error_bound[member]}"
        elif solution.status[member] != Status.CONVERGED:
            faults[member] = f"{Status(solution.status[member]).name} at {setting}"
        elif (error > rtol * scale).any():
            faults[member] = f"errors {error} at scales {scale}"
        elif policy[~model.allowed].any() or not np.allclose(policy.sum(1), 1):
            faults[member] = f"{policy} is no policy"
    return faults


@pytest.mark.parametrize(
    ("kind", "states", "count", "precision"),
    [
        ("sparse", 5, 150, np.float32),
        ("dense", 20, 30, np.float64),
        ("sparse", 70, 12, np.float32),
    ],
    indirect=["precision"],
)
def test_hard_models_are_within_their_bounds(kind, states, count, precision):
    rng = np.random.default_rng(states)
    mdp = awkward_models(rng, count, kind, states)
    settings = rng.choice(DISCOUNTS, count), rng.choice(TEMPERATURES, count)
    assert broken_promises(mdp, *settings) == {}


def test_the_taxi_from_cold_to_hot(precision):
    taxi, discounts = jaxplan.examples.taxi(), np.array([0, 0.95, 0.9999], precision)
    solution = jaxplan.soft_solve(taxi, discounts[:, None], TEMPERATURES)
    solution.check()
    for row, column in np.ndindex(solution.status.shape):
        values, _, log_policy = soft_oracle(
            member_of(taxi, ()), discounts[row], TEMPERATURES[column]
        )
        np.testing.assert_allclose(solution.values[row, column], values.astype(float), 1e-4)
        np.testing.assert_allclose(
            solution.log_policy[row, column], log_policy.astype(float), 1e-3, 1e-4
        )
    np.testing.assert_allclose(solution.values[1, 0], [122.54, 119.59, 122.37], atol=0.02)
    np.testing.assert_allclose(solution.policy[:, -1], 0.5, atol=1e-5)


def soft_backups(model, temperature, counts):
    """The values after each of `counts` plain backups at discount 1."""
    moves, rewards = model.moves.astype(float), model.rewards.astype(float)
    values = np.zeros(len(moves))
    for step in range(1, max(counts) + 1):
        scores = np.where(model.allowed, rewards + moves @ values, -np.inf)
        values = temperature * np.logaddexp.reduce(scores / temperature, 1)
        if step in counts:
            yield values


def test_at_discount_1_loops_earn_their_entropy(x64):
    mdp = looping_models(np.random.default_rng(0), 60, 4)
    solution = jax.tree.map(np.asarray, jaxplan.soft_solve(mdp, 1.0, 0.5))
    kinds = set()
    for member, values in enumerate(solution.values):
        early, late = soft_backups(oracle.tabulate(mdp, member), 0.5, (600, 1200))
        if solution.status[member] == Status.PRECISION_LIMIT:
            # A level loop with a way out: the values rise for ever, but ever more slowly.
            assert solution.error_bound[member] == np.inf and 0.01 < (late - early).max() < 2
            continue
        finite = np.isfinite(values)
        np.testing.assert_allclose(values[finite], late[finite], 1e-4, 1e-4)
        assert (late > early + 0.01)[values == np.inf].all()
        assert (late < early - 0.01)[values == -np.inf].all()
        assert solution.status[member] == (Status.CONVERGED if finite.all() else Status.UNBOUNDED)
        kinds |= set(np.where(finite, "finite", values.astype(str)))
    assert kinds >= {"finite", "inf", "-inf"}
    assert (solution.status == Status.PRECISION_LIMIT).sum() <= 3


@pytest.mark.parametrize("temperature", [0, -1.0, np.nan, np.inf, 1e-50, [1, 0]])
def test_a_temperature_must_be_above_0(temperature):
    with pytest.raises(ValueError, match="temperature must be above 0 and finite in float32"):
        jaxplan.soft_solve(jaxplan.examples.taxi(), 0.9, temperature)


def test_a_traced_temperature_of_0_is_invalid_alone():
    mdp = MDP.from_dense(np.ones((1, 2, 1)), [[1.0, 1.0]])
    solution = jax.vmap(lambda t: jaxplan.soft_solve(mdp, 0.5, t))(np.array([0, 1, -1.0]))
    assert solution.status.tolist() == [Status.INVALID, Status.CONVERGED, Status.INVALID]
    np.testing.assert_allclose(solution.values[:, 0], [np.nan, 2 + 2 * np.log(2), np.nan], 1e-4)
    assert np.isnan(solution.policy[::2]).all()


def test_the_docstring_example():
    results = doctest.testmod(soft)
    assert results.attempted and not results.failed
