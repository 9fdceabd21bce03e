"""Rollouts against the exact solver, judged in standard errors."""

import dataclasses

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxplan
from jaxplan import MDP, Simulator, Status
from jaxplan.operators.bits import random_words
from jaxplan.operators.sampling import draw, thresholds

KEY = jax.random.key(0)
STAND = np.ones(3, np.int32)


def keys(*shape):
    return jax.random.split(KEY, shape)


def eventful_models(count, dense=False):
    """Models with everything that a step can do, and a stochastic policy for each."""
    rng = np.random.default_rng(0)
    pairs, table = (count, 5, 3), (count, 5, 3, 5)
    termination = rng.uniform(0, 0.2, pairs)
    probabilities = rng.dirichlet(np.ones(5), pairs) * (1 - termination[..., None])
    allowed = (rng.random(pairs) < 0.7) | (np.arange(3) == 1)
    extras = {
        "transition_rewards": rng.normal(size=table),
        "termination": termination,
        "terminal": np.arange(5) == 4,
        "allowed": allowed,
    }
    weights = rng.random(pairs) * allowed
    weights /= weights.sum(-1, keepdims=True)
    rewards = rng.normal(size=pairs)
    if dense:
        return MDP.from_dense(probabilities, rewards, **extras), weights
    successors, done = rng.integers(0, 5, table), rng.random(table) < 0.1
    return MDP.from_sparse(successors, probabilities, rewards, done=done, **extras), weights


def assert_standard_normal(scores):
    """Unbiased, of the stated spread, and covering at the stated rate."""
    scores, count = np.ravel(scores), np.size(scores)
    assert abs(scores.mean()) < 4 / np.sqrt(count)
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * count)
    assert stats.binomtest(int((abs(scores) < 1.96).sum()), count, 0.95).pvalue > 1e-4


@pytest.mark.parametrize(
    ("dense", "precision"), [(False, np.float32), (True, np.float64)], indirect=["precision"]
)
def test_action_values_and_their_variances(dense, precision):
    mdp, policy = eventful_models(400, dense)
    discounts = np.resize([0.5, 0.9, 1], 400)
    found = jaxplan.estimate_q_values(keys(400), mdp, policy, 0, discounts, num_rollouts=2000)
    found.check()
    values = jaxplan.evaluate_policy(mdp, policy, discounts).values
    exact = np.asarray(jaxplan.q_values(mdp, values, discounts)[:, 0])
    mean, error = np.asarray(found.mean), np.asarray(found.standard_error)
    allowed = exact > -np.inf
    assert found.mean.dtype == precision and (mean[~allowed] == -np.inf).all()
    assert_standard_normal((mean[allowed] - exact[allowed]) / error[allowed])

    variance = np.asarray(jaxplan.return_variance(mdp, policy, discounts))
    assert (variance[:, 4] == 0).all() and (variance[:, 0][~allowed] == 0).all()
    ratios = 2000 * error[allowed] ** 2 / variance[:, 0][allowed]
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) and ratios.std() < 0.1


def test_pairing_shrinks_the_error_of_a_difference():
    taxi = jaxplan.examples.taxi(0.1)
    found = jaxplan.estimate_q_values(keys(500), taxi, STAND, 1, 1, num_rollouts=500, paired=True)
    exact = jaxplan.q_values(taxi, jaxplan.evaluate_policy(taxi, STAND, 1).values, 1)[1]
    error = found.difference_error[:, 0, 1]
    assert_standard_normal((jnp.diff(found.mean)[:, 0] - jnp.diff(exact)[0]) / error)
    assert (error < found.standard_error[:, 0] / 10).all()


def test_variance_does_not_cancel_in_float32():
    # Each step pays 1000 and a fair 0 or 2, so the variance is a sum of squared discounts.
    mdp = MDP.from_sparse([[[0, 0]]], [[[0.5, 0.5]]], 1000, transition_rewards=[[[0, 2]]])
    variance = jaxplan.return_variance(mdp, [0], [0.999, 1])
    np.testing.assert_allclose(variance.ravel(), [1 / (1 - 0.999**2), np.nan], 1e-3)


def test_long_sums_do_not_drift_in_float32():
    coin = MDP.from_sparse(
        [[[0, 0]]], [[[0.5, 0.5]]], 1000, transition_rewards=[[[0, 1]]], done=[[[True, True]]]
    )
    found = jaxplan.estimate_value(KEY, coin, [0], 0, 1, num_rollouts=2**25 + 1)
    np.testing.assert_allclose(found.standard_error, 0.5 / 2**12.5, 1e-3)
    assert abs(found.mean - 1000.5) < 4 * found.standard_error + 1e-4


def test_truncation_is_never_hidden():
    endless = MDP.from_dense([[[1]]], [[0.1]])
    found = jaxplan.estimate_value(KEY, endless, [0], 0, [0, 0.9, 1], num_rollouts=2)
    np.testing.assert_allclose(found.mean, [0.1, 1, 10_000], 2e-6)
    assert found.truncated.tolist() == [0, 0, 1] and (found.standard_error == 0).all()
    with pytest.raises(RuntimeError, match="TRUNCATED at member 2"):
        found.check()

    taxi = jaxplan.examples.taxi(0.1)
    short = jaxplan.estimate_value(KEY, taxi, STAND, 1, 1, num_rollouts=20_000, horizon=[1, 5])
    short.check()
    np.testing.assert_allclose(short.truncated, [0.9, 0.9**5], atol=0.015)
    exact = jaxplan.backward_induction(taxi, 5, policy=STAND).values[np.array([4, 0]), 1]
    assert (abs(short.mean - exact) <= 4 * short.standard_error + 1e-6).all()


def test_an_absorbing_state_and_a_rare_ending_are_not_cut_off():
    absorbing = MDP.from_dense([[[0, 1]], [[0, 1]]], [[3], [0]])
    found = jaxplan.estimate_value(KEY, absorbing, [0, 0], [0, 1], 1, num_rollouts=2)
    assert found.mean.tolist() == [3, 0] and found.converged.all()
    rare = MDP.from_dense([[[1 - 1e-5]]], [[1]], termination=1e-5)
    found = jaxplan.estimate_value(KEY, rare, [0], 0, 1, num_rollouts=16)
    assert found.converged and found.truncated == 0


def test_a_draw_never_lands_on_probability_zero():
    rows = np.array([[0, 0.1, 0, 0.9, 0], [1, 0, 0, 0, 0], [0, 0.9, 1e-8, 0.1, 0]], np.float32)
    table, ends = thresholds(jnp.asarray(rows)), jnp.array([0, 2**32 - 1], jnp.uint32)
    drawn = [draw(table, row, ends).tolist() for row in range(3)]
    assert drawn == [[1, 3], [0, 0], [1, 3]]
    assert table[2, 2] - table[2, 1] == round(1e-8 * 2**31)


def test_the_generator_is_threefry():
    words, counters = jnp.array([7, 2**32 - 5], jnp.uint32), jnp.arange(8, dtype=jnp.uint32)
    expected = jax.extend.random.threefry_2x32(words, counters)
    np.testing.assert_array_equal(
        jnp.concatenate(random_words(words, *counters.reshape(2, 4))), expected
    )


def test_a_trajectory_follows_the_model():
    mdp, policy = eventful_models(1)
    mdp, paths = mdp[0], jaxplan.rollout(keys(300), mdp[0], policy[0], 0, horizon=6)
    assert paths.states.shape == (300, 7) and (paths.states[:, 0] == 0).all()
    live = np.pad(~np.asarray(paths.done), ((0, 0), (1, 0)), constant_values=True)[:, :-1]
    assert (paths.actions[~live] == -1).all() and (paths.rewards[~live] == 0).all()
    state, action = paths.states[:, :-1][live], paths.actions[live]
    assert mdp.allowed[state, action].all() and (state != 4).all()
    extra = paths.rewards[live] - mdp.rewards[state, action]
    listed = (mdp.next_states[state, action] == paths.states[:, 1:][live][:, None]) & (
        abs(mdp.transition_rewards[state, action] - extra[:, None]) < 1e-5
    )
    assert (listed.any(1) | ((extra == 0) & paths.done[live])).all()


def walk(key, params, state, action):
    """Pays the squared position, plus the action."""
    position = state["position"] + params["stride"] * jax.random.normal(key)
    steps = state["steps"] + 1
    return {"position": position, "steps": steps}, state["position"] ** 2 + action, steps == 3


WALK = Simulator(walk, 3, params={"stride": 2.0}, allowed=lambda _, state: jnp.arange(3) < 2)
ORIGIN = {"position": 0, "steps": 0}


def flip(key, state):
    return jax.random.bernoulli(key).astype(jnp.int32)


def test_a_simulator_with_a_pytree_state():
    found = jaxplan.estimate_q_values(keys(300), WALK, flip, ORIGIN, 1, num_rollouts=4000)
    assert_standard_normal((found.mean[:, :2] - np.array([13, 14])) / found.standard_error[:, :2])
    assert (found.mean[:, 2] == -np.inf).all()
    path = jaxplan.rollout(KEY, WALK, flip, ORIGIN, horizon=4)
    assert path.states["steps"].tolist() == [0, 1, 2, 3, 3]


def test_a_simulator_may_solve_linear_systems():
    def step(key, matrix, state, action):
        return state, jnp.linalg.solve(matrix * (1 + state), jnp.ones(24)).sum(), True

    simulator = Simulator(step, 2, params=jnp.eye(24))
    found = jaxplan.estimate_value(keys(8), simulator, flip, 1.0, 1, num_rollouts=1000)
    np.testing.assert_allclose(found.mean, 12, 1e-6)


def test_vmap_reaches_params_and_values_that_functions_close_over():
    def value(stride, action):
        simulator = dataclasses.replace(WALK, params={"stride": stride})
        policy = lambda key, state: action  # noqa: E731
        return jaxplan.estimate_value(KEY, simulator, policy, ORIGIN, 1, num_rollouts=4000)

    found = jax.jit(jax.vmap(value))(jnp.array([0.0, 1, 1, 1]), jnp.array([1, 0, 2, 3]))
    assert (abs(found.mean[:2] - 3) <= 4 * found.standard_error[:2]).all()
    # A forbidden action, and one out of range.
    assert found.status.tolist() == [0, 0, Status.INVALID, Status.INVALID]
    assert np.isnan(found.mean[2:]).all()


@pytest.mark.parametrize(
    "planner", [jaxplan.estimate_value, jaxplan.estimate_q_values, jaxplan.rollout_planner]
)
def test_members_keep_their_random_numbers_however_they_are_batched(planner):
    def call(key, state):
        result = planner(key, jaxplan.examples.taxi(0.1), STAND, state, 0.9, num_rollouts=9)
        return vars(result).get("mean", vars(result).get("q_values")), result.status

    whole, _ = call(keys(4, 1), np.arange(3))
    np.testing.assert_allclose(call(keys(4, 1)[2, 0], 1)[0], whole[2, 1], 1e-5)
    nested = jax.jit(jax.vmap(jax.vmap(call, (None, 0)), (0, None)))
    mapped, status = nested(keys(4, 1)[:, 0], jnp.array([0, 3, 2]))
    np.testing.assert_allclose(mapped[:, ::2], whole[:, ::2], 1e-5)
    assert np.isnan(mapped[:, 1]).all() and (status[:, 1] == Status.INVALID).all()


def bandit(chances, allowed=None):
    chances = np.asarray(chances)
    table = np.stack([1 - chances, chances], -1)[None]
    paid = np.broadcast_to([0, 1], table.shape)
    return MDP.from_sparse(
        0 * paid, table, transition_rewards=paid, done=paid >= 0, allowed=allowed
    )


def test_the_planner_errs_at_the_exact_rate():
    padded = bandit([0.05, 0.1] + [0.9] * 14, [np.arange(16) < 2])
    found = jaxplan.rollout_planner(keys(20_000), padded, [0], 0, 1, num_rollouts=4)
    assert (found.visits == 4 * (np.arange(16) < 2)).all() and (found.action < 2).all()
    assert stats.binomtest(int((found.action == 0).sum()), 20_000, 0.418).pvalue > 1e-4


def test_sequential_halving_errs_less_on_the_same_budget():
    mdp = bandit([0.2] * 10 + [0.5, 0.6, 0.99], [np.arange(13) < 12])
    wrong = []
    for halving in (False, True):
        found = jaxplan.rollout_planner(
            keys(3000), mdp, [0], 0, 1, num_rollouts=24, sequential_halving=halving
        )
        assert (found.visits[:, 12] == 0).all()
        assert np.isin(found.visits.sum(1), [12 * 24 - 1, 12 * 24]).all()
        wrong.append(np.asarray(found.action) != 11)
    assert wrong[1].mean() < wrong[0].mean() - 4 * np.hypot(*stats.sem(wrong, axis=1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": 3}, "state must hold whole numbers from 0 to 2; found 3"),
        ({"state": [0, -1]}, "found -1 at member 1"),
        ({"num_rollouts": 0}, "num_rollouts must be from 1"),
        ({"horizon": 0}, "horizon must be a whole number, at least 1"),
        ({"key": 0}, "key must come from jax.random.key"),
        ({"key": keys(2), "discount": [0.1] * 3}, r"discount \[3\].*key \[2\]"),
        ({"policy": [0, 0, 2]}, "policy must hold whole numbers from 0 to 1"),
        ({"policy": lambda key, state: 0.5}, "policy must return one integer action"),
        ({"model": Simulator(lambda k, p, s, a: (k, 0, False), 2), "state": KEY}, "key_data"),
        ({"model": "taxi"}, "model must be an MDP or a Simulator"),
        ({"model": WALK, "state": ORIGIN}, "policy must be a function"),
        (
            {"model": Simulator(lambda k, p, s, a: (s, s, False), 2), "state": np.ones(2)},
            "jax.vmap",
        ),
        ({"model": Simulator(lambda k, p, s, a: ([s, s], 0, False), 2)}, "state shaped like"),
    ],
)
def test_bad_input_is_named(changes, message):
    taxi = jaxplan.examples.taxi()
    arguments = {"key": KEY, "model": taxi, "policy": STAND, "state": 0, "discount": 0.9}
    with pytest.raises(ValueError, match=message):
        jaxplan.estimate_value(**arguments | {"num_rollouts": 1} | changes)
