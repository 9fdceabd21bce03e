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


def assert_like(mdp, table, status):
    """`mdp` against a linear program and matrix powers of `table`, which is the same model."""
    model, solution = oracle.tabulate(table), jax.device_get(solve_average_reward(mdp))
    moves, rewards, _, allowed = (array[0] for array in model)
    assert solution.status == status
    np.testing.assert_allclose(solution.gains, oracle.linear_program(moves, rewards, allowed), 0, 2e-4)
    earned = oracle.earned(model, solution.policy[None])[0][0]
    assert abs(solution.gains - earned).max() <= solution.error_bound < 2e-4

    weights = allowed / allowed.sum(-1, keepdims=True)
    start = np.full(mdp.num_states, 1 / mdp.num_states)
    expected = start @ oracle.limit(np.einsum("sa,sat->st", weights, moves))[:-1, :-1]
    shares = stationary_distribution(mdp, weights[:-1], start=start)
    np.testing.assert_allclose(shares, expected.astype(float), 1e-4, 1e-7)


def test_a_function_model_with_several_classes():
    successors, weights, paid, done = functions.plain_tables()
    # Each of the first three tens of states leads only to itself. The others may end.
    tens = np.arange(functions.S)[:, None, None] // 10
    tables = np.where(tens < 3, 10 * tens + successors % 10, successors), weights, paid
    tables += (done & (tens >= 3),)
    assert_like(functions.lazy(*tables), functions.listed(*tables), Status.GAIN_VARIES)


def test_wide_rows_with_several_classes():
    rows = wide_rows.table()
    # States up to 29 and from 50 keep to themselves. Both sets, and the rest, have a wide row.
    for state in (*range(30), *range(50, wide_rows.S)):
        for outcome in (outcome for row in rows[state] for outcome in row):
            outcome[1], outcome[3] = outcome[1] % 30 if state < 30 else 50 + outcome[1] % 20, False
    mdp = wide_rows.read(rows)
    assert "extra_pairs" in mdp.arrays
    assert_like(mdp, wide_rows.padded(rows), Status.GAIN_VARIES)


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
    walk = MDP.from_sparse(successors[:, None], np.stack([up, 1 - up], -1)[:, None], 0 * up[:, None])
    expected = np.cumprod([1, *(up[:-1] / (1 - up[1:]))])
    shares = stationary_distribution(walk, 0 * states)
    np.testing.assert_allclose(shares, expected / expected.sum(), 1e-3)
