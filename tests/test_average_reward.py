"""`solve_average_reward` and `stationary_distribution`, against independent answers."""

import json
import pathlib

import average_oracle as oracle
import awkward
import jax
import numpy as np
import pytest

import jaxplan
from jaxplan import MDP, Status, solve_average_reward, stationary_distribution

KNOWN = json.loads((pathlib.Path(__file__).parent / "known_answers.json").read_text())
# Every small batch has this shape, so that it compiles once.
COUNT, STATES, ACTIONS = 400, 4, 2
LONG = 100


def default_rtol(solution):
    return 1e-6 if solution.gains.dtype == np.float64 else 1e-4


def small_models(seed):
    return awkward.awkward_models(np.random.default_rng(seed), COUNT, "sparse", STATES, ACTIONS)


def batch_of(successors, chances, rewards, termination=0.0, allowed=True):
    """Models with the arrays and shapes of `small_models`."""
    pairs = (COUNT, STATES, ACTIONS)
    spare = [(0, 0)] * (np.ndim(successors) - 1) + [(0, 3 - np.shape(successors)[-1])]
    successors, chances = (np.pad(a, spare) for a in np.broadcast_arrays(successors, chances))
    return MDP.from_sparse(
        np.broadcast_to(successors, (*pairs, 3)),
        np.broadcast_to(chances, (*pairs, 3)),
        np.broadcast_to(rewards, pairs),
        transition_rewards=np.zeros((*pairs, 3)),
        done=np.zeros((*pairs, 3), bool),
        termination=np.broadcast_to(termination, pairs),
        allowed=np.broadcast_to(allowed, pairs),
        terminal=np.zeros(pairs[:2], bool),
    )


def solve_moves(successors, rewards, termination=0.0):
    """The solution of one model whose moves are certain."""
    chances = 1 - np.asarray(termination, float)[..., None]
    mdp = batch_of(np.array(successors)[..., None], chances, rewards, termination)
    return jax.tree.map(lambda array: np.asarray(array)[0], solve_average_reward(mdp))


def assert_promises(mdp):
    solution, model = jax.device_get(solve_average_reward(mdp)), oracle.tabulate(mdp)
    best, (earned, scale) = oracle.best_gains(model), oracle.earned(model, solution.policy)
    error = np.maximum(abs(solution.gains - best), abs(solution.gains - earned))
    # The oracle rounds too.
    error = np.fmax(error, abs(solution.gain[:, None] - best)) - 1e-17 * scale
    assert (error <= solution.error_bound[:, None]).all()

    solved = solution.status != Status.PRECISION_LIMIT
    assert solved.mean() > 0.98
    # Where the policy earns nothing, the scale is that of the rewards which it passes over.
    scale = np.where(scale > 0, scale, model[1].max((1, 2))[:, None])
    assert (error <= default_rtol(solution) * scale)[solved].all()
    varies = solution.status == Status.GAIN_VARIES
    assert varies.any() and (np.isnan(solution.gain) == varies)[solved].all()
    assert (np.ptp(best, axis=1) > 0)[varies].all()


@pytest.mark.parametrize("case", [c for c in KNOWN if "gain" in c], ids=lambda case: case["name"])
def test_known_gains(case, precision):
    mdp = MDP.from_dense(case["transitions"], case["rewards"], allowed=case["allowed"])
    solution = solve_average_reward(mdp)
    solution.check()
    assert solution.gain.dtype == precision
    assert abs(solution.gain - case["gain"]) <= solution.error_bound < 1e-4 * case["gain"]
    assert solution.policy.tolist() == [1, 1, 1]
    np.testing.assert_allclose(solution.values, np.array([-1646, 0, -1506]) / 119, atol=1e-2)


def test_awkward_models_against_every_policy(precision):
    for seed in range(2):
        assert_promises(small_models(seed))


def test_loops_that_tie_and_cycle_against_every_policy(precision):
    mdp = awkward.looping_models(np.random.default_rng(0), COUNT, STATES, ACTIONS)
    mdp = batch_of(mdp.next_states, mdp.probabilities, mdp.rewards, mdp.termination, mdp.allowed)
    assert_promises(mdp)

    # The values solve the optimality equation, over the actions that lose no gain.
    solution, (moves, rewards, _, allowed) = solve_average_reward(mdp), oracle.tabulate(mdp)
    gains, values = (np.pad(a, ((0, 0), (0, 1))) for a in (solution.gains, solution.values))
    lost, change = (np.einsum("nsat,nt->nsa", moves, a) - a[..., None] for a in (gains, values))
    backup = np.where(allowed & (lost > -1e-5), rewards + change, -np.inf).max(-1)
    assert abs(backup - gains).max() < 10 * default_rtol(solution)


def test_a_periodic_chain(precision):
    solution = solve_moves([[1, 1], [2, 2], [3, 3], [0, 0]], [[0, 8], [0, 0], [0, 0], [0, -1]])
    assert solution.status == Status.CONVERGED and solution.policy.tolist() == [1, 0, 0, 0]
    np.testing.assert_allclose([solution.gain, *solution.values], [2, 0, -6, -4, -2], atol=2e-3)


def test_gains_that_differ_by_state(precision):
    # State 0 gives up a bribe of 1,000 to reach the better of two absorbing states.
    solution = solve_moves(
        [[1, 2], [1, 1], [2, 2], [3, 3]], [[1000, 0], [1, 1], [2, 2], [-1e9] * 2]
    )
    assert solution.status == Status.GAIN_VARIES and np.isnan(solution.gain)
    np.testing.assert_allclose(solution.gains, [2, 1, 2, -1e9], 1e-6)
    assert solution.policy[0] == 1
    with pytest.raises(RuntimeError, match=r"GAIN_VARIES.*read gains"):
        solution.check()


def test_separate_classes_with_one_gain_converge(precision):
    solution = solve_moves([[0, 0], [2, 2], [1, 1], [0, 1]], [[3, 0], [1, 0], [5, 0], [0, 0]])
    assert solution.status == Status.CONVERGED
    np.testing.assert_allclose(solution.gain, 3, default_rtol(solution))


def test_a_huge_toll_is_worth_paying_once(precision):
    rewards = [[1, -1e9], [1.01, 0], [-1e9, -1e9], [0, 0]]
    solution = solve_moves([[0, 2], [1, 0], [1, 1], [0, 3]], rewards)
    assert solution.status == Status.CONVERGED and solution.policy.tolist() == [1, 0, 0, 0]
    np.testing.assert_allclose(solution.gain, 1.01, default_rtol(solution))


def test_an_episode_that_ends_earns_nothing_more(precision):
    ending = [[0, 0], [0, 0], [0, 0], [0, 1]]
    solution = solve_moves([[0, 1], [1, 2], [2, 3], [3, 3]], np.full((4, 2), -1.0), ending)
    assert (solution.status, solution.gain, solution.error_bound) == (Status.CONVERGED, 0, 0)
    np.testing.assert_allclose(solution.values, [-4, -3, -2, -1], 1e-5)


def line(up, rewards, absorbing=False):
    """A walk whose action a steps up with chance `up[a]`, and down otherwise."""
    states = np.arange(LONG)
    successors = np.clip(states[:, None] + [1, -1], 0, LONG - 1)
    if absorbing:
        successors[[0, -1]] = states[[0, -1], None]
    chances = np.stack([up, 1 - np.array(up)], -1)
    table = np.broadcast_arrays(successors[:, None], chances)
    return MDP.from_sparse(*table, np.broadcast_to(rewards, (LONG, 2)))


def test_larger_sparse_models_against_a_linear_program(x64):
    rng = np.random.default_rng(0)
    models = [line([0.5, 0.45], rng.normal(size=(LONG, 2)), absorbing) for absorbing in (0, 1)]
    for closed in (1, 4, 10):
        # Each of the first `closed` tens of states leads only to itself.
        tens = np.arange(LONG)[:, None, None] // 10
        anywhere = rng.integers(0, LONG, (LONG, 2, 2))
        successors = np.where(tens < closed, 10 * tens + anywhere % 10, anywhere)
        chances = rng.dirichlet([3, 3], (LONG, 2))
        models.append(MDP.from_sparse(successors, chances, rng.normal(size=(LONG, 2))))
    statuses = []
    for mdp in models:
        solution, (moves, rewards, _, allowed) = solve_average_reward(mdp), oracle.tabulate(mdp)
        expected = oracle.linear_program(moves[0], rewards[0], allowed[0])
        np.testing.assert_allclose(solution.gains, expected, atol=2e-6)
        statuses.append(Status(int(solution.status)).name)
    assert statuses == ["CONVERGED", "GAIN_VARIES", "CONVERGED", "GAIN_VARIES", "GAIN_VARIES"]


def test_dense_models_broadcast_against_a_linear_program():
    rng = np.random.default_rng(0)
    table = rng.multinomial(16, np.full(20, 0.05), (2, 1, 20, 3)) / 16
    mdp = MDP.from_dense(table, rng.normal(size=(3, 20, 3)))
    solution, (moves, rewards, _, allowed) = solve_average_reward(mdp), oracle.tabulate(mdp)
    assert solution.converged.tolist() == [[True] * 3] * 2
    expected = list(map(oracle.linear_program, moves, rewards, allowed))
    np.testing.assert_allclose(solution.gains.reshape(6, 20), expected, 2e-4)


def test_jit_and_vmap_with_an_invalid_member():
    @jax.jit
    @jax.vmap
    def solve(leave):
        table = jax.numpy.array([[[1 - leave, leave]], [[0, 1]]])
        mdp = MDP.from_dense(table, np.array([[1.0], [3.0]]))
        return solve_average_reward(mdp), stationary_distribution(mdp, np.zeros(2, int))

    solution, shares = solve(np.array([0.5, 0, 1.5]))
    assert solution.status.tolist() == [Status.CONVERGED, Status.GAIN_VARIES, Status.INVALID]
    np.testing.assert_allclose(solution.gains, [[3, 3], [1, 3], [np.nan] * 2], 1e-4)
    np.testing.assert_allclose(shares, [[0, 1], [1, 0], [np.nan] * 2])
    assert solution.policy[2].tolist() == [-1, -1]


def test_distributions_of_awkward_chains(precision):
    rng, mdp = np.random.default_rng(5), small_models(5)
    weights = rng.random((COUNT, STATES, ACTIONS)) * mdp.allowed
    weights *= (rng.random(weights.shape) < 0.5) | (weights == weights.max(-1, keepdims=True))
    weights = np.asarray(weights / weights.sum(-1, keepdims=True))
    start = rng.dirichlet(np.ones(STATES), COUNT)
    shares = stationary_distribution(mdp, weights, start=start)

    mixing = np.pad(weights, ((0, 0), (0, 1), (0, 0)), mode="edge")
    moves = np.einsum("nsa,nsat->nst", mixing, oracle.tabulate(mdp)[0])
    expected = np.einsum("ns,nst->nt", start, oracle.limit(moves)[:, :-1, :-1])
    assert shares.dtype == precision
    np.testing.assert_allclose(shares, expected.astype(float), 200 * np.finfo(precision).eps, 1e-30)


def test_distributions_of_slow_walks():
    states, walk = np.arange(LONG), line([0.7, 0.3], 0.0)
    # In the last policy two wells exchange far less mass than float32 can add to 1.
    for policy in (0 * states, states % 2, (states < LONG // 2 + 1).astype(int)):
        up = np.array([0.7, 0.3])[policy]
        expected = np.cumprod([1, *(up[:-1] / (1 - up[1:]))])
        shares = stationary_distribution(walk, policy, start=0)
        np.testing.assert_allclose(shares, expected / expected.sum(), 1e-4, 1e-6)
    ruin = stationary_distribution(line([0.5, 0.5], 0.0, True), 0 * states, start=33)
    np.testing.assert_allclose(ruin, (states == 0) * 2 / 3 + (states == 99) / 3, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: solve_average_reward(m.rewards), "mdp must be a jaxplan.MDP"),
        (lambda m: solve_average_reward(m, rtol=-1), "rtol must be finite and not negative"),
        (lambda m: solve_average_reward(m, atol=np.nan), "atol must be finite"),
        (lambda m: stationary_distribution(m, [0, 0, 5]), "found 5 at state"),
        (lambda m: stationary_distribution(m, [0, 0, 0], start=3), "start.*found 3"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(jaxplan.examples.taxi())
