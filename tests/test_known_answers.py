"""Small models whose answers are known, each made to show one kind of fault."""

import json
import pathlib
import types

import jax
import numpy as np
import oracle
import pytest

import jaxplan
from jaxplan import MDP, Status

ALL = json.loads((pathlib.Path(__file__).parent / "known_answers.json").read_text())
ENDLESS = [case for case in ALL if "horizon" not in case and "gain" not in case]
NAMED = [jaxplan.value_iteration, jaxplan.policy_iteration, jaxplan.modified_policy_iteration]


def build(case):
    extras = {name: case[name] for name in ("termination", "allowed") if name in case}
    return MDP.from_dense(case["transitions"], case["rewards"], **extras)


def tolerance(precision, discount):
    """The default `rtol`, and what storing the discount in float32 can add."""
    return (
        1e-6 if precision == np.float64 else 1e-4 + (3e-8 / (1 - discount) if discount < 1 else 0)
    )


def assert_answer(case, values, policy, status, precision):
    expected = np.array(case["values"], float)
    finite = np.isfinite(expected)
    assert status == (Status.CONVERGED if finite.all() else Status.UNBOUNDED), case["name"]
    np.testing.assert_array_equal(values[~finite], expected[~finite], case["name"])
    earned, scale = oracle.evaluate(oracle.tabulate(build(case)), policy, case["discount"])
    allowed = tolerance(precision, case["discount"]) * scale[finite] + 1e-15 * (scale[finite] == 0)
    assert (abs(values[finite] - expected[finite]) <= allowed).all(), case["name"]
    assert (abs(earned[finite] - expected[finite]) <= allowed).all(), case["name"]


@pytest.mark.parametrize("case", ENDLESS, ids=lambda case: case["name"])
def test_solve(case, precision):
    solution = jax.device_get(jaxplan.solve(build(case), case["discount"]))
    assert solution.values.dtype == precision
    assert_answer(case, solution.values, solution.policy, solution.status, precision)


@pytest.mark.parametrize(
    ("method", "precision"),
    list(zip(NAMED, [np.float32, np.float64, np.float32], strict=True)),
    indirect=["precision"],
)
def test_named_methods_on_all_cases_at_once(method, precision):
    stacked = jaxplan.stack([build(case) for case in ENDLESS])
    solution = jax.device_get(method(stacked, [case["discount"] for case in ENDLESS]))
    for member, case in enumerate(ENDLESS):
        own = (member, slice(len(case["values"])))
        status = solution.status[member]
        assert_answer(case, solution.values[own], solution.policy[own], status, precision)


def test_finite_horizon(precision):
    (case,) = (case for case in ALL if "horizon" in case)
    solution = jaxplan.backward_induction(build(case), case["horizon"], case["discount"])
    np.testing.assert_allclose(solution.values, case["values"], rtol=1e-6)


def test_the_end_belongs_to_the_outcome(precision):
    table = {0: {0: [(1, 1, 10, True)]}, 1: {0: [(1, 0, -1, False)]}}
    env = types.SimpleNamespace(unwrapped=types.SimpleNamespace(P=table))
    np.testing.assert_allclose(jaxplan.solve(MDP.from_gymnasium(env), 0.9).values, [10, 8], 1e-4)


def test_repeated_successors_keep_their_own_rewards(precision):
    mdp = MDP.from_sparse(
        [[[0, 0, 0]]],
        np.full((1, 1, 3), 1 / 3),
        transition_rewards=[[[-1, -7, 2]]],
        done=[[[False, False, True]]],
    )
    np.testing.assert_allclose(jaxplan.solve(mdp, 0.9).values, [-5], 1e-4)


def test_rows_typed_to_six_digits(precision):
    solution = jaxplan.solve(MDP.from_dense(np.full((3, 1, 3), 0.333333), 1), 0.9999)
    np.testing.assert_allclose(solution.values, 10_000, tolerance(precision, 0.9999))


def test_only_the_unbounded_member_is_flagged(precision):
    solution = jaxplan.solve(MDP.from_dense([[[1]]], [[1]]), [0.5, 0, 0.999, 1])
    np.testing.assert_allclose(solution.values[:, 0], [2, 1, 1000, np.inf], 2e-4)
    assert solution.converged.tolist() == [True, True, True, False]
    with pytest.raises(RuntimeError, match="UNBOUNDED at member 3: some states have no finite"):
        solution.check()


def test_wide_batched_products_keep_full_precision(precision):
    rewards = np.arange(1, 5)[:, None, None] * np.ones((384, 1))
    solution = jaxplan.solve(MDP.from_dense(np.full((384, 1, 384), 1 / 384), rewards), 0.999)
    np.testing.assert_allclose(solution.values, 1000 * rewards[..., 0], tolerance(precision, 0.999))
