"""No model's true error exceeds its bound or its tolerance, in any layout or by any method."""

import jax
import numpy as np
import oracle
import pytest
from awkward import DISCOUNTS, awkward_models, broken_promises, looping_models
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jaxplan
from jaxplan import MDP, Status

# Each kind and size takes its own path: lanes, one matrix, a shared matrix, or Krylov steps.
FAMILIES = [("dense", 4, 200), ("sparse", 7, 100), ("dense", 20, 40), ("shared", 20, 30)]
FAMILIES += [("sparse", 70, 20)]
# Every pairing compiles for seconds, so some tests take each family in one precision only.
CROSSED = [(FAMILIES[2], np.float64), (FAMILIES[4], np.float32)]


def over_seeds(test):
    quick = settings(
        max_examples=3,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return quick(given(seed=st.integers(0, 2**32))(test))


def draw(seed, kind, states, count):
    rng = np.random.default_rng(seed)
    return rng, awkward_models(rng, count, kind, states), rng.choice(DISCOUNTS, count)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@over_seeds
def test_solve(family, precision, seed):
    _, mdp, discounts = draw(seed, *family)
    assert broken_promises(mdp, discounts, jaxplan.solve(mdp, discounts)) == {}


@pytest.mark.parametrize(("family", "precision"), CROSSED, indirect=["precision"], ids=str)
@pytest.mark.parametrize(
    "method", [jaxplan.value_iteration, jaxplan.policy_iteration, jaxplan.modified_policy_iteration]
)
def test_named_methods(method, family, precision):
    _, mdp, discounts = draw(1, *family)
    assert broken_promises(mdp, discounts, method(mdp, discounts)) == {}


@pytest.mark.parametrize(
    ("family", "precision"),
    [(FAMILIES[1], np.float32), (FAMILIES[2], np.float64)],
    indirect=["precision"],
    ids=str,
)
@over_seeds
def test_stochastic_policies(family, precision, seed):
    rng, mdp, discounts = draw(seed, *family)
    weights = rng.random(mdp.allowed.shape) ** 4 * np.asarray(mdp.allowed)
    solution = jaxplan.evaluate_policy(mdp, weights / weights.sum(-1, keepdims=True), discounts)
    assert broken_promises(mdp, discounts, solution, evaluated=True) == {}


@over_seeds
def test_discount_one_against_every_policy(precision, seed):
    mdp = looping_models(np.random.default_rng(seed), 150, 4)
    solution = jaxplan.solve(mdp, 1)
    assert broken_promises(mdp, 1, solution, truth=oracle.best_of_all_policies) == {}
    kinds = (np.isfinite, np.isposinf, np.isneginf)
    assert all(kind(np.asarray(solution.values)).any() for kind in kinds)


def test_policies_at_discount_one(precision):
    mdp = looping_models(np.random.default_rng(2), 300, 4)
    solution = jaxplan.evaluate_policy(mdp, np.argmax(mdp.allowed, -1), 1)
    assert broken_promises(mdp, 1, solution, evaluated=True) == {}
    assert np.isnan(solution.values).any()


@pytest.mark.parametrize("cap", [0, 1, 3, 10])
def test_the_bound_holds_at_a_cap(cap, precision):
    _, mdp, discounts = draw(3, *FAMILIES[0])
    solution = jaxplan.value_iteration(mdp, discounts, max_iterations=cap)
    assert (solution.iterations <= cap).all()
    assert set(broken_promises(mdp, discounts, solution).values()) == {"MAX_ITERATIONS"}


def test_the_bound_holds_when_the_tolerance_is_out_of_reach(precision):
    _, mdp, discounts = draw(4, *FAMILIES[0])
    solution = jaxplan.solve(mdp, discounts, rtol=0)
    assert set(broken_promises(mdp, discounts, solution).values()) == {"PRECISION_LIMIT"}


def test_a_start_changes_no_answer(precision):
    rng, mdp, discounts = draw(5, *FAMILIES[0])
    solution = jaxplan.solve(mdp, discounts, initial_values=1e8 * rng.normal(size=(200, 4)))
    assert broken_promises(mdp, discounts, solution) == {}


@pytest.mark.parametrize("family", [FAMILIES[2], FAMILIES[4]], ids=str)
def test_the_layout_for_accelerators(family, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    _, mdp, discounts = draw(6, *family)
    assert broken_promises(mdp, discounts, jaxplan.solve(mdp, discounts)) == {}


@pytest.mark.parametrize(
    ("kind", "precision"), [("sparse", np.float64), ("dense", np.float32)], indirect=["precision"]
)
def test_many_actions_and_outcomes(kind, precision):
    rng = np.random.default_rng(7)
    mdp = awkward_models(rng, 10, kind, 67, actions=14, outcomes=19)
    discounts = rng.choice(DISCOUNTS, 10)
    assert broken_promises(mdp, discounts, jaxplan.solve(mdp, discounts)) == {}


def test_the_check_itself_notices_a_wrong_value(x64):
    _, mdp, discounts = draw(8, *FAMILIES[0])
    solution = jaxplan.solve(mdp, discounts)
    off = solution.values + 3 * solution.error_bound[:, None] + 1e-300
    wrong = jaxplan.Solution(**vars(solution) | {"values": off})
    assert len(broken_promises(mdp, discounts, wrong)) == 200


def test_a_far_worse_action_does_not_widen_the_bound(precision):
    taxi = jaxplan.examples.taxi()
    table = np.concatenate([taxi.probabilities, taxi.probabilities[:, :1]], 1)
    rewards = [np.column_stack([taxi.rewards, [worst] * 3]) for worst in (-10, -1e9)]
    mild, ruinous = jaxplan.solve(MDP.from_dense(table, rewards), 0.95).error_bound
    assert ruinous == mild


def corridor(length):
    states = np.arange(length)
    successors = np.stack([np.maximum(states - 1, 0), np.minimum(states + 1, length - 1)], 1)
    rewards = np.zeros((length, 2))
    rewards[-1, 1] = 1
    done = rewards[..., None] > 0
    return MDP.from_sparse(successors[..., None], np.ones((length, 2, 1)), rewards, done=done)


def test_a_reward_200_steps_away_sets_every_action(precision):
    solution = jaxplan.solve(corridor(200), [0.8, 0.99])
    solution.check()
    assert (solution.policy == 1).all()
    expected = np.array([[0.8], [0.99]]) ** np.arange(199, -1, -1)
    np.testing.assert_allclose(solution.values, expected, 1e-4)


def test_values_that_underflow_or_overflow_are_flagged():
    assert jaxplan.solve(corridor(200), [0.3, 0.9]).status.tolist() == [Status.PRECISION_LIMIT, 0]
    solution = jaxplan.solve(MDP.from_dense([[[1]]], [[1e38]]), 0.999)
    assert solution.status == Status.PRECISION_LIMIT and solution.error_bound == np.inf


def test_a_gain_is_found_across_a_large_slippery_model(precision):
    states = np.arange(300)
    successors = np.stack([np.maximum(states - 1, 0), np.minimum(states + 1, 299)], -1)
    probabilities = np.broadcast_to([[0.8, 0.2], [0.2, 0.8]], (300, 2, 2))
    rewards = np.where(states == 299, 1, -0.1)[:, None]
    solution = jaxplan.solve(
        MDP.from_sparse(successors[:, None].repeat(2, 1), probabilities, rewards), 1
    )
    assert solution.status == Status.UNBOUNDED and (solution.values == np.inf).all()


def test_slippery_lakes_converge_at_discount_one(precision):
    moves = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    cells = np.stack(np.divmod(np.arange(64), 8), -1)
    ahead = np.clip(cells[:, None] + moves, 0, 7) @ [8, 1]
    successors = np.stack([np.roll(ahead, turn, 1) for turn in (0, 1, -1)], -1)
    terminal = (np.random.default_rng(10).random((300, 64)) < 0.05) | (np.arange(64) == 63)
    lakes = MDP.from_sparse(
        successors,
        np.full((64, 4, 3), 1 / 3),
        transition_rewards=successors == 63,
        terminal=terminal,
    )
    jaxplan.solve(lakes, 1).check()


def test_relabelling_and_storage_change_nothing(x64):
    rng, mdp, discounts = draw(9, *FAMILIES[1])
    order = rng.permutation(7)
    dense = mdp.to_dense()
    relabelled = MDP.from_dense(
        dense.probabilities[:, order][..., order],
        dense.rewards[:, order],
        **{name: getattr(dense, name)[:, order] for name in ("termination", "allowed", "terminal")},
    )
    first, second = jaxplan.solve(mdp, discounts), jaxplan.solve(relabelled, discounts)
    apart = abs(first.values[:, order] - second.values).max(1)
    assert (apart <= 2 * (first.error_bound + second.error_bound)).all()


@pytest.mark.parametrize("ending", [1e-2, 1e-7])
def test_a_deterministic_ring_that_rarely_ends(ending, precision):
    states = np.arange(301)
    rewards, successors = np.sin(states)[:, None] + 1, (states[:, None, None] + 1) % 301
    mdp = MDP.from_sparse(successors, np.full((301, 1, 1), 1 - ending), rewards, termination=ending)
    stored = np.asarray(mdp.rewards, float)[:, 0], float(mdp.termination[0, 0])
    weights = np.exp(states * np.log1p(-stored[1]))
    exact = [
        np.roll(stored[0], -s) @ weights / -np.expm1(301 * np.log1p(-stored[1])) for s in states
    ]
    solution = jaxplan.solve(mdp, 1)
    solution.check()
    assert abs(np.asarray(solution.values, float) - exact).max() <= solution.error_bound + 1e-7
