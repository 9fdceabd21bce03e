"""Function models that are not tabulated, against the oracle and against their own tables."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from awkward import awkward_arrays, broken_promises

import jaxplan
from jaxplan import MDP, Status
from jaxplan.models import outcomes as chunks
from jaxplan.operators import computed

# Past the size that is solved by elimination, and no multiple of the chunk length.
S, A, K = 67, 3, 3
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def as_if_huge(monkeypatch):
    monkeypatch.setattr(chunks, "_CPU_CHUNK_ENTRIES", 90)
    monkeypatch.setattr(computed, "MOST_KEPT_ENTRIES", 0)


def read(tables, state, action):
    return tuple(table[state, action] for table in tables)


def lazy(*tables):
    return MDP.from_function(read, S, A, params=tables, tabulate=False)


def listed(successors, weights, paid, done):
    return MDP.from_sparse(successors, weights, transition_rewards=paid, done=done)


def hard_tables(seed, count):
    rng = np.random.default_rng(seed)
    successors, weights, rewards, extras = awkward_arrays(rng, count, S, A, K)
    weights[..., 0] += extras["termination"]
    weights *= 1 + 5e-5 * rng.uniform(-1, 1, (count, S, A, 1))
    paid = rewards[..., None] * rng.integers(-1, 3, weights.shape)
    done = (rng.random(weights.shape) < 0.1) & (rng.random((count, 1, 1, 1)) < 0.5)
    return successors, weights, np.where(extras["allowed"][..., None], paid, -np.inf), done


def plain_tables(seed=0):
    rng = np.random.default_rng(seed)
    paid = rng.normal(size=(S, A, K))
    paid[::5, 1] = -np.inf
    weights, done = rng.dirichlet(np.ones(K), (S, A)), rng.random((S, A, K)) < 0.1
    return rng.integers(0, S, (S, A, K)), weights, paid, done


def walk(slip, state, action):
    """A corridor that costs 1 a step, up to an absorbing last state. Action 0 stands still."""
    moves = jnp.where(state == S - 1, 0, action * jnp.array([1, 0, -1]))
    weights = jnp.stack([1 - slip, slip / 2, slip / 2])
    return jnp.clip(state + moves, 0, S - 1), weights, -1.0 * (state < S - 1) * (1 + action**2 / 9)


def corridor(slip, tabulate=False):
    return MDP.from_function(walk, S, A, params=slip, tabulate=tabulate)


def variance(table, policy, discount):
    """Of the return after each first action, from its first two moments."""
    names = ("next_states", "probabilities", "transition_rewards", "done")
    successors, weights, paid, done = (np.asarray(getattr(table, name)) for name in names)
    truth = oracle.tabulate(table)
    values = oracle.evaluate(truth, policy, discount)[0].astype(float)
    ahead = discount * ~done * values[successors]
    first = (weights * (paid + ahead)).sum(-1)
    direct = (weights * (paid**2 + 2 * paid * ahead)).sum(-1)
    squares = oracle.visits(truth, policy, discount**2).astype(float) @ (policy * direct).sum(-1)
    second = direct + discount**2 * (weights * ~done * squares[successors]).sum(-1)
    return np.where(truth.allowed, second - first**2, 0)


def test_hard_models_keep_every_promise(precision):
    tables = hard_tables(1, 12)
    discounts = np.resize([0.5, 0.99, 0.9, 0.999], 12)
    solution = jaxplan.solve(jax.vmap(lazy)(*tables), discounts)
    assert not broken_promises(listed(*tables), discounts, solution)


def test_discount_one_with_an_absorbing_state():
    solution = jaxplan.solve(corridor(0.2), 1.0)
    table = oracle.tabulate(corridor(0.2, None))
    truth = oracle.evaluate(table, np.asarray(solution.policy), 1)[0].astype(float)
    assert solution.converged
    assert abs(np.asarray(solution.values) - truth).max() <= solution.error_bound
    assert (table.rewards + table.moves @ truth <= truth[:, None] + 1e-4).all()


def test_a_stochastic_policy_has_the_values_visits_and_variance_of_its_table(x64):
    tables = plain_tables()
    model, table = lazy(*tables), listed(*tables)
    policy = np.asarray(table.allowed) * np.random.default_rng(0).random((S, A))
    policy /= policy.sum(-1, keepdims=True)
    truth = oracle.tabulate(table)
    values = oracle.evaluate(truth, policy, 0.9)[0].astype(float)
    np.testing.assert_allclose(jaxplan.evaluate_policy(model, policy, 0.9).values, values, 0, 1e-5)
    visits = oracle.visits(truth, policy, 0.9).astype(float)
    np.testing.assert_allclose(jaxplan.expected_visits(model, policy, 0.9), visits[0], 0, 1e-8)
    found = jaxplan.return_variance(model, policy, 0.9)
    np.testing.assert_allclose(found, variance(table, policy, 0.9), 0, 1e-7)


def test_backups_match_the_oracle():
    model, truth = lazy(*plain_tables()), oracle.tabulate(listed(*plain_tables()))
    levels = [np.zeros(S)]
    for _ in range(3):
        scores = np.where(truth.allowed, truth.rewards + 0.9 * truth.moves @ levels[-1], -np.inf)
        scores = scores.astype(float)
        levels.append(scores.max(-1))
    close = dict(rtol=0, atol=1e-5)  # noqa: C408
    np.testing.assert_allclose(jaxplan.q_values(model, levels[2], 0.9), scores, **close)
    induced = jaxplan.backward_induction(model, 3, 0.9)
    np.testing.assert_allclose(induced.values, levels[::-1], **close)
    searched = jaxplan.heuristic_search(model, 5, 0.9, depth=3)
    np.testing.assert_allclose(searched.q_values, scores[5], **close)


def test_a_policy_whose_rows_are_kept(monkeypatch):
    monkeypatch.setattr(computed, "MOST_KEPT_ENTRIES", S * K)
    solution = jaxplan.modified_policy_iteration(lazy(*plain_tables()), [0.5, 0.9], atol=1e-3)
    truth = oracle.optimal(oracle.tabulate(listed(*plain_tables())), np.float32(0.9))
    assert (
        float(abs(np.asarray(solution.values[1]) - truth).max()) <= solution.error_bound[1] < 2e-3
    )


def test_search_near_a_root_of_a_large_model():
    def hop(_, state, action):
        return (state + jnp.array([1, 2]) * (action + 1)) % 5000, jnp.full(2, 0.5), state % 7 * 1.0

    def best(state, depth):
        after = [
            [best(state + k * a, depth - 1).max() if depth > 1 else 0 for k in (1, 2)]
            for a in (1, 2)
        ]
        return state % 5000 % 7 + 0.9 * np.mean(after, 1)

    found = jaxplan.heuristic_search(
        MDP.from_function(hop, 5000, 2, tabulate=False), 4996, 0.9, depth=4
    )
    np.testing.assert_allclose(found.q_values, best(4996, 4), rtol=1e-5)


def test_samplers_draw_as_from_the_table():
    model, table = lazy(*plain_tables()), listed(*plain_tables())
    keys, policy = jax.random.split(KEY, 50), np.arange(S) % 2 * 2
    drawn, expected = (jaxplan.rollout(keys, m, policy, 3, horizon=9) for m in (model, table))
    chex.assert_trees_all_equal(drawn, expected)
    decision = jaxplan.mcts(KEY, model, 5, 0.5, num_simulations=30)
    assert decision.converged and decision.visits[1] == 0 and decision.visits.sum() == 30


def test_episodes_stop_in_an_absorbing_state():
    policy = np.ones(S, int)
    estimate = jaxplan.estimate_value(KEY, corridor(0.2), policy, 60, 1.0, num_rollouts=400)
    truth = oracle.evaluate(oracle.tabulate(corridor(0.2, True)), policy, 1)[0][60]
    assert estimate.converged and abs(estimate.mean - float(truth)) < 5 * estimate.standard_error


@pytest.mark.parametrize("tabulate", [False, True])
def test_params_and_closures_can_be_mapped_and_differentiated(tabulate, x64):
    values = np.sin(np.arange(S))

    def score(slip):
        model = MDP.from_function(lambda _, s, a: walk(slip, s, a), S, A, tabulate=tabulate)
        return jaxplan.q_values(model, values, 0.9)[4, 1]

    slopes = jax.jit(jax.vmap(jax.grad(score)))(np.array([0.1, 0.3]))
    np.testing.assert_allclose(slopes, 0.9 * (values[3] / 2 + values[4] / 2 - values[5]))


@pytest.mark.parametrize("tabulate", [False, True])
def test_new_params_do_not_compile_again(tabulate):
    calls = []

    def counted(*arguments):
        calls.append(1)
        return walk(*arguments)

    def score(slip):
        model = MDP.from_function(counted, S, A, params=slip, tabulate=tabulate)
        return jaxplan.q_values(model, np.arange(S), 1)[4, 1]

    first, traced = score(0.2), len(calls)
    assert score(np.float32(0.4)) == pytest.approx(first - 0.3)
    assert len(calls) <= traced + 1


@pytest.mark.parametrize("tabulate", [False, True])
@pytest.mark.parametrize(
    ("table", "place", "value", "message"),
    [
        (0, (66, 2, 1), S, "next_states .* found 67 at state 66, action 2, outcome 1"),
        (1, (41, 0), 0.25, "sum to 1; found 0.75 at state 41, action 0"),
        (1, (41, 0, 2), -0.5, "negative.*state 41, action 0, outcome 2"),
        (2, (3, 2, 0), np.nan, "finite.*found nan at state 3, action 2, outcome 0"),
        (2, (9,), -np.inf, "no action at state 9"),
    ],
)
def test_bad_rows_are_named(tabulate, table, place, value, message):
    tables = plain_tables()
    tables[table][place] = value
    with pytest.raises(ValueError, match=message):
        MDP.from_function(read, S, A, params=tables, tabulate=tabulate)


def test_forbidden_rows_may_hold_anything():
    tables = plain_tables()
    expected = jaxplan.q_values(lazy(*tables), np.arange(S), 0.9)
    tables[0][::5, 1], tables[1][::5, 1] = -9, np.nan
    np.testing.assert_array_equal(jaxplan.q_values(lazy(*tables), np.arange(S), 0.9), expected)
    np.testing.assert_array_equal(lazy(*tables).tabulated().allowed, expected > -np.inf)


def test_a_bad_traced_member_is_invalid_alone():
    models = jax.vmap(corridor)(np.array([0.2, 1.5]))
    assert jaxplan.backward_induction(models, 1).status.tolist() == [0, Status.INVALID]
    assert models[1].batch_shape == () and not models[1].valid and models[0].valid


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, 3, 2), "must be a function"),
        ((walk, 0, 2), "num_states must be an integer"),
        ((walk, 3, 2.5), "num_actions must be an integer"),
        ((lambda _, s, a: (s, a), 3, 2), "must return \\(next_states"),
        ((lambda _, s, a: ([s, s], [1.0], 0), 3, 2), "one shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        MDP.from_function(*arguments)


def test_stack_keeps_one_function_and_tabulates_a_mixture():
    values = np.sin(np.arange(S))
    alone = [jaxplan.q_values(corridor(slip), values, 0.9) for slip in (0.1, 0.3)]
    same = jaxplan.stack([corridor(0.1), corridor(0.3)])
    mixed = jaxplan.stack([corridor(0.1), corridor(0.3).to_dense()])
    assert same.probabilities is None and mixed.outcomes is None
    for both in (same, mixed, same.tabulated()):
        np.testing.assert_allclose(jaxplan.q_values(both, values, 0.9), alone, 0, 1e-6)
