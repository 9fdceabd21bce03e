"""What each exact function returns, beyond the guarantee on values."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from awkward import awkward_models

import jaxplan
from jaxplan import MDP, Status


def ties():
    """In state 0, taking 1 now ties with waiting for 2, at discount 1/2."""
    table = np.zeros((2, 3, 2))
    table[0, 0, 1] = 1
    termination = 1 - table.sum(-1)
    return MDP.from_dense(table, [[0, 1, 1], [0, 2, 2]], termination=termination)


@pytest.mark.parametrize(
    "method", [jaxplan.solve, jaxplan.value_iteration, jaxplan.modified_policy_iteration]
)
def test_a_tie_goes_to_the_lowest_index(method):
    solution = method(ties(), 0.5)
    assert solution.policy.tolist() == [0, 1]
    np.testing.assert_allclose(solution.action_gap, 0, atol=1e-6)


def test_policy_iteration_keeps_a_tied_action():
    solution = jaxplan.policy_iteration(ties(), 0.5, initial_policy=[2, 2], record=2)
    assert solution.policy.tolist() == [2, 2] and solution.iterations == 1
    assert solution.policy_history.tolist() == [[2, 2], [2, 2]]


def test_ties_at_discount_one_do_not_depend_on_timing():
    # State 0 can take 1 now, or a step later.
    done = np.array([[0, 0], [1, 1], [1, 1]], bool)[..., None]
    successors = np.array([[1, 2], [1, 1], [2, 2]])[..., None]
    mdp = MDP.from_sparse(successors, np.ones((3, 2, 1)), [[0, 1], [1, 1], [0, 0]], done=done)
    starts = [[0, 1, 1], [1, 0, 1]]
    assert jaxplan.policy_iteration(mdp, 1, initial_policy=starts).policy.tolist() == starts
    assert jaxplan.solve(mdp, 1).policy.tolist() == [0, 0, 0]


def test_capped_policy_iteration_shows_its_last_evaluation():
    taxi = jaxplan.examples.taxi()
    capped = jaxplan.policy_iteration(taxi, 0.95, initial_policy=[0, 0, 0], max_iterations=1)
    cruising = jaxplan.evaluate_policy(taxi, [0, 0, 0], 0.95).values
    np.testing.assert_allclose(capped.values, cruising, 1e-4)
    assert capped.status == Status.MAX_ITERATIONS


def test_action_gap(x64):
    mdp = awkward_models(np.random.default_rng(0), 200, "dense", 4)
    solution = jaxplan.solve(mdp, np.full(200, 0.9))
    ranked = np.sort(jaxplan.q_values(mdp, solution.values, 0.9), -1)
    gap = ranked[..., -1] - ranked[..., -2]
    lone = np.isinf(gap)
    assert lone.any() and (np.asarray(solution.action_gap)[lone] == np.inf).all()
    slack = 4 * solution.error_bound[:, None] + 1e-12 * gap
    assert (abs(np.where(lone, 0, solution.action_gap) - np.where(lone, 0, gap)) <= slack).all()


@pytest.mark.parametrize("sweeps", [1, 3])
def test_history_holds_the_plain_iterates(sweeps, x64):
    taxi, values = jaxplan.examples.taxi(), np.array([5.0, 0, -5])
    table, rewards, states = np.asarray(taxi.probabilities), np.asarray(taxi.rewards), np.arange(3)
    solution = jaxplan.modified_policy_iteration(
        taxi, 0.95, sweeps=sweeps, initial_values=values, record=50
    )
    for step in range(50):
        policy = (rewards + 0.95 * table @ values).argmax(1)
        for _ in range(sweeps):
            values = rewards[states, policy] + 0.95 * table[states, policy] @ values
        np.testing.assert_allclose(solution.history[step], values, 1e-12)
        np.testing.assert_array_equal(solution.policy_history[step], policy)


def test_tolerances_and_caps_are_batch_axes(x64):
    taxi = jaxplan.examples.taxi()
    solution = jaxplan.value_iteration(
        taxi, 0.95, rtol=[1e-2, 1e-6, 1e-12], max_iterations=[[1], [1e12]]
    )
    assert (np.diff(solution.iterations[1]) > 0).all() and solution.converged[1].all()
    assert (solution.status[0] == Status.MAX_ITERATIONS).all()
    loose = jaxplan.value_iteration(taxi, 0.95, rtol=0, atol=0.5)
    assert loose.converged and 1e-3 < loose.error_bound <= 0.5


def induct(model, horizon, discount, values):
    rows = [values.astype(oracle.LONG)]
    for _ in range(horizon):
        scores = model.rewards + oracle.LONG(discount) * model.moves @ rows[0]
        rows.insert(0, np.where(model.allowed, scores, -np.inf).max(1))
    return np.array(rows)


@pytest.mark.parametrize(("kind", "states", "horizon"), [("sparse", 7, 100), ("shared", 20, 9)])
def test_backward_induction_is_within_its_bound(kind, states, horizon, precision):
    rng = np.random.default_rng(1)
    mdp = awkward_models(rng, 30, kind, states)
    last = (rng.normal(size=(30, states)) * ~mdp.terminal).astype(precision)
    solution = jaxplan.backward_induction(mdp, horizon, 0.75, terminal_values=last)
    solution.check()
    assert solution.policy.shape == (30, horizon, states)
    for member in range(30):
        expected = induct(oracle.tabulate(mdp, member), horizon, 0.75, np.asarray(last[member]))
        error = float(abs(np.asarray(solution.values[member]) - expected).max())
        assert error <= solution.error_bound[member] <= 1e-3 * float(1 + abs(expected).max())


def test_a_long_horizon_does_not_drift_in_float32():
    solution = jaxplan.backward_induction(MDP.from_dense(np.full((3, 1, 3), 1 / 3), 0.1), 50_000)
    np.testing.assert_allclose(solution.values[0], 5000, 1e-6)


@pytest.mark.parametrize("horizon", [2, 70])
def test_terminal_values_can_forbid_an_end(horizon):
    # Staying pays 1, but the last step must end in state 1, which moving reaches for nothing.
    mdp = MDP.from_sparse([[[0], [1]], [[1], [1]]], np.ones((2, 2, 1)), [[1, 0], [0, 0]])
    solution = jaxplan.backward_induction(mdp, horizon, terminal_values=[-np.inf, 0])
    assert solution.values[:, 0].tolist() == [*range(horizon - 1, -1, -1), -np.inf]
    assert solution.policy[:, 0].tolist() == [0] * (horizon - 1) + [1]


def test_backward_induction_with_no_steps_and_with_a_policy():
    taxi = jaxplan.examples.taxi()
    empty = jaxplan.backward_induction(taxi, 0, terminal_values=[1, 2, 3])
    assert empty.values.tolist() == [[1, 2, 3]] and empty.policy.shape == (0, 3)
    mixed = jaxplan.backward_induction(taxi, 1, policy=np.full((3, 2), 0.5))
    np.testing.assert_allclose(mixed.values[0], taxi.rewards.mean(1), 1e-6)


@pytest.mark.parametrize(("kind", "states"), [("sparse", 7), ("shared", 20)])
def test_q_values_and_residuals(kind, states, x64):
    rng = np.random.default_rng(2)
    mdp = awkward_models(rng, 20, kind, states)
    values = rng.normal(size=(20, states))
    weights = rng.random(mdp.allowed.shape) * np.asarray(mdp.allowed)
    weights /= weights.sum(-1, keepdims=True)
    scores = jaxplan.q_values(mdp, values, 0.9)
    best = jaxplan.bellman_residual(mdp, values, 0.9)
    mixed = jaxplan.bellman_residual(mdp, values, 0.9, policy=weights)
    for member, own in enumerate(values):
        model = oracle.tabulate(mdp, member)
        ahead = own * ~np.asarray(mdp.terminal[member])
        expected = (model.rewards + 0.9 * model.moves @ ahead).astype(float)
        masked, close = (
            np.where(model.allowed, expected, -np.inf),
            1e-12 * float(1 + model.size.max()),
        )
        np.testing.assert_allclose(scores[member], masked, atol=close)
        np.testing.assert_allclose(best[member], masked.max(1) - own, atol=close)
        np.testing.assert_allclose(
            mixed[member], (weights[member] * expected).sum(1) - own, atol=close
        )


def test_an_infinite_value_reaches_only_the_actions_that_lead_to_it():
    table = np.broadcast_to([[1, 0, 0], [0.5, 0.5, 0], [0, 0, 1], [0, 0.5, 0.5]], (3, 4, 3))
    scores = jaxplan.q_values(MDP.from_dense(table, 1), [2, np.inf, -np.inf], 1)
    np.testing.assert_array_equal(scores[0], [3, np.inf, -np.inf, np.nan])


def test_one_step_functions_have_derivatives():
    taxi = jaxplan.examples.taxi()
    jacobian = jax.jacrev(lambda v: jaxplan.q_values(taxi, v, 0.5))(jnp.ones(3))
    np.testing.assert_allclose(jacobian, 0.5 * taxi.probabilities, 1e-6)
    residual = jax.jacrev(lambda v: jaxplan.bellman_residual(taxi, v, 0.5, policy=[0, 0, 0]))
    np.testing.assert_allclose(
        residual(jnp.ones(3)), 0.5 * taxi.probabilities[:, 0] - np.eye(3), 1e-6
    )
    slope = jax.grad(lambda d: jaxplan.backward_induction(taxi, 2, d).values[0, 0])(0.9)
    np.testing.assert_allclose(slope, taxi.probabilities[0, 1] @ taxi.rewards.max(1), 1e-6)


def test_greedy_policy_breaks_ties_as_asked():
    scores = np.array([[1, 2, 2, -np.inf], [0, 0, 0, 0]])
    assert jaxplan.greedy_policy(scores).tolist() == [1, 0]
    assert jaxplan.greedy_policy(scores, incumbent=[[2, 3], [0, 1]]).tolist() == [[2, 3], [1, 1]]
    keys = jax.random.split(jax.random.key(0), 4000)
    drawn = jaxplan.greedy_policy(scores, key=keys)
    shares = (np.asarray(drawn)[..., None] == np.arange(4)).mean(0)
    np.testing.assert_allclose(shares, [[0, 0.5, 0.5, 0], [0.25] * 4], atol=0.035)
    kept = jaxplan.greedy_policy(scores, incumbent=[0, 2], key=keys)
    assert set(kept[:, 0].tolist()) == {1, 2} and (kept[:, 1] == 2).all()


@pytest.mark.parametrize(("kind", "states"), [("sparse", 7), ("dense", 20), ("sparse", 70)])
def test_expected_visits(kind, states, precision):
    rng = np.random.default_rng(3)
    mdp = awkward_models(rng, 40, kind, states)
    policy, start = np.argmax(mdp.allowed, -1), rng.integers(0, states, 40)
    discounts = rng.choice([0, 0.5, 0.99, 0.9999], 40).astype(precision)
    visits = np.asarray(jaxplan.expected_visits(mdp, policy, discounts, start=start))
    rtol = 1e-4 if precision == np.float32 else 1e-6
    for member in range(40):
        matrix = oracle.visits(oracle.tabulate(mdp, member), policy[member], discounts[member])
        expected = matrix[start[member]].astype(float)
        np.testing.assert_allclose(visits[member], expected, rtol, rtol**3 * expected.sum())


def test_visits_for_ever_and_from_the_models_own_start():
    # 0 stays or moves to 1 for good; 1 leads into the loop of 2 and 3; 4 is a loop never reached.
    table = np.eye(5)[[1, 2, 3, 2, 4]]
    table[0] = [0.75, 0.25, 0, 0, 0]
    mdp = MDP.from_dense(table[:, None], initial=[0.5, 0.5, 0, 0, 0])
    visits = jaxplan.expected_visits(mdp, [0] * 5, 1)
    np.testing.assert_allclose(visits, [2, 1, np.inf, np.inf, 0], 1e-6)
