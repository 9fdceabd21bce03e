"""Long-run averages of function models, wide rows and long thin chains."""

import average_oracle as oracle
import jax
import numpy as np
import pytest
import test_function_models as functions
import test_wide_rows as wide_rows
from test_function_models import as_if_huge  # noqa: F401
from test_wide_rows import as_if_large  # noqa: F401

from jaxplan import MDP, Status, solve_average_reward, stationary_distribution
from jaxplan.operators.banded import solve_banded
from jaxplan.operators.linear import push
from jaxplan.operators.tables import Lists

# Past the size at which a stalled iteration falls back on a dense matrix.
LONG = 2100


def function_model(classes):
    """A lazy model and its table. With `classes`, three tens of states each keep to themselves."""
    successors, weights, paid, done = functions.plain_tables()
    tens = np.arange(functions.S)[:, None, None] // 10
    successors = np.where(classes & (tens < 3), 10 * tens + successors % 10, successors)
    tables = successors, weights, paid, done & classes & (tens >= 3)
    return functions.lazy(*tables), functions.listed(*tables)


def wide_model(classes):
    """A model with wide rows and its table. With `classes`, two sets keep to themselves."""
    rows = wide_rows.table()
    for state, actions in enumerate(rows):
        for outcome in (outcome for row in actions for outcome in row):
            outcome[3] &= classes and 30 <= state < 50
            if classes and not 30 <= state < 50:
                outcome[1] = outcome[1] % 30 if state < 30 else 50 + outcome[1] % 20
    mdp = wide_rows.read(rows)
    assert "extra_pairs" in mdp.arrays
    return mdp, wide_rows.padded(rows)


@pytest.mark.parametrize("build", [function_model, wide_model])
@pytest.mark.parametrize("classes", [False, True])
def test_gains_against_a_linear_program(build, classes):
    mdp, table = build(classes)
    model, solution = oracle.tabulate(table), jax.device_get(solve_average_reward(mdp))
    moves, rewards, _, allowed = (array[0] for array in model)
    assert solution.status == (Status.GAIN_VARIES if classes else Status.CONVERGED)
    best = oracle.linear_program(moves, rewards, allowed)
    np.testing.assert_allclose(solution.gains, best, 0, 2e-4)
    earned = oracle.earned(model, solution.policy[None])[0][0]
    assert abs(solution.gains - earned).max() <= solution.error_bound < 2e-4


@pytest.mark.parametrize("build", [function_model, wide_model])
def test_distributions_against_matrix_powers(build):
    mdp, table = build(True)
    moves, _, _, allowed = (array[0] for array in oracle.tabulate(table))
    weights = allowed / allowed.sum(-1, keepdims=True)
    start = np.full(mdp.num_states, 1 / mdp.num_states)
    expected = start @ oracle.limit(np.einsum("sa,sat->st", weights, moves))[:-1, :-1]
    shares = stationary_distribution(mdp, weights[:-1], start=start)
    np.testing.assert_allclose(shares, expected.astype(float), 1e-4, 1e-7)


@pytest.mark.parametrize("transposed", [False, True])
def test_thin_chains_are_solved_in_any_order(transposed, x64):
    rng, states = np.random.default_rng(0), np.arange(150)
    shuffled = rng.permutation(150)
    ring = (states + np.array([[-2], [0], [1]])) % 150
    two_rings = ring % 75 + states // 75 * 75
    thin = np.stack([ring, ring, np.argsort(shuffled)[two_rings[:, shuffled]]], -1)
    weights, leak = rng.random(thin.shape), 1e-4 * rng.random((150, 3))
    weights *= (1 - leak) / weights.sum(0)
    rhs = rng.normal(size=leak.shape)

    @jax.jit
    def solve(successors):
        table = Lists(weights[None], successors[None])
        return solve_banded(table, push(table), leak, rhs, transposed)

    solution, solved = solve(thin)
    assert solved and not solve(rng.integers(0, 150, thin.shape))[1]
    for lane in range(3):
        matrix = np.eye(150)
        np.subtract.at(matrix, (states, thin[..., lane]), weights[..., lane])
        expected = np.linalg.solve(matrix.T if transposed else matrix, rhs[:, lane])
        np.testing.assert_allclose(solution[:, lane], expected, 1e-7)


def test_the_distribution_of_a_long_walk_between_two_wells():
    # The wells exchange far too little for iteration to weigh one against the other.
    states = np.arange(LONG)
    up = np.select([states < 40, states >= LONG - 41], [0.375, 0.625], 0.5)
    successors = np.clip(states[:, None] + [1, -1], 0, LONG - 1)
    walk = MDP.from_sparse(
        successors[:, None], np.stack([up, 1 - up], -1)[:, None], 0 * up[:, None]
    )
    expected = np.cumprod([1, *(up[:-1] / (1 - up[1:]))])
    shares = stationary_distribution(walk, 0 * states)
    np.testing.assert_allclose(shares, expected / expected.sum(), 1e-3)


def test_a_long_gamblers_ruin(x64):
    states = np.arange(LONG)
    successors = states[:, None] + [1, -1]
    successors[[0, -1]] = states[[0, -1], None]
    paid = 1.0 * (states == LONG - 1)[:, None]
    ruin = MDP.from_sparse(successors[:, None], np.full((LONG, 1, 2), 0.5), paid)
    solution = solve_average_reward(ruin)
    assert solution.status == Status.GAIN_VARIES
    assert abs(solution.gains - states / (LONG - 1)).max() <= solution.error_bound < 1e-10
