"""Heuristic search and Monte-Carlo tree search, against exact action values."""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan
from jaxplan import MDP, Simulator, Status, heuristic_search, mcts
from jaxplan.decision.tree import Edges, Tree

CASES = json.loads((pathlib.Path(__file__).parent / "known_answers.json").read_text())
KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 64)
BUDGET = 512


def tree_search(mdp, state, discount, depth, leaves):
    """Action values from every branch of the tree, with nothing merged."""
    if mdp.terminal[state]:
        return np.where(mdp.allowed[state], 0.0, -np.inf)
    scores = np.where(mdp.allowed[state], mdp.rewards[state], -np.inf).astype(float)
    for (action, outcome), chance in np.ndenumerate(mdp.probabilities[state]):
        place = state, action, outcome
        after, value = mdp.next_states[place], 0
        if not (mdp.done[place] or mdp.terminal[after] or chance == 0):
            deeper = depth > 1 and tree_search(mdp, after, discount, depth - 1, leaves)
            value = leaves[after] if depth == 1 else deeper.max()
        scores[action] += chance * (mdp.transition_rewards[place] + discount * value)
    return scores


def eventful_model(states):
    """A sparse model with every way to end and to forbid, and leaf values for it."""
    rng, shape = np.random.default_rng(0), (states, 3, 2)
    ending = rng.uniform(0, 0.2, shape[:2])
    mdp = MDP.from_sparse(
        rng.integers(states, size=shape),
        rng.dirichlet([1, 1], shape[:2]) * (1 - ending[..., None]),
        rng.normal(size=shape[:2]),
        done=rng.random(shape) < 0.1,
        transition_rewards=rng.normal(size=shape),
        termination=ending,
        terminal=np.arange(states) % 7 == 6,
        allowed=rng.integers(4, size=(states, 1)) != np.arange(3),
    )
    return mdp, rng.normal(size=states)


def test_heuristic_search_equals_the_whole_tree(precision):
    mdp, leaves = eventful_model(7)
    depths = np.array([[1], [2], [3]])
    found = heuristic_search(mdp, np.arange(7), 0.9, depth=depths, leaf_values=leaves)
    host = jax.device_get(mdp)
    expected = [[tree_search(host, s, 0.9, d, leaves) for s in range(7)] for (d,) in depths]
    assert found.q_values.dtype == precision
    np.testing.assert_allclose(found.q_values, expected, atol=100 * np.finfo(precision).eps)
    np.testing.assert_array_equal(found.action, np.argmax(expected, -1))
    np.testing.assert_array_equal(found.visits[0], mdp.allowed)
    found.check()


def test_deep_heuristic_search_of_a_dense_model_is_optimal():
    mdp = jaxplan.examples.taxi()
    search = functools.partial(heuristic_search, depth=300, leaf_values=lambda state: 9.0 * state)
    found = jax.jit(jax.vmap(search, (None, 0, None)))(mdp, jnp.arange(4), 0.9)
    deep = jaxplan.backward_induction(mdp, 60, 0.9).policy[0]
    np.testing.assert_array_equal(found.action, [*deep, -1])
    assert found.status[3] == Status.INVALID and np.isnan(found.q_values[3]).all()


def test_heuristic_search_of_a_large_model_looks_only_as_far_as_it_must(monkeypatch):
    mdp, leaves = eventful_model(5000)
    host = jax.device_get(mdp)
    # 64 states hold two steps from the root, but not five.
    search = jax.jit(lambda depth: heuristic_search(mdp, 3, 0.9, depth=depth, leaf_values=leaves))
    for depth in (2, 5):
        expected = tree_search(host, 3, 0.9, depth, leaves)
        np.testing.assert_allclose(search(depth).q_values, expected, atol=1e-5)
    monkeypatch.setitem(heuristic_search.__globals__, "choose_layout", None)
    near = heuristic_search(mdp, 3, 0.9, depth=2, leaf_values=leaves)
    np.testing.assert_allclose(near.q_values, search(2).q_values, atol=1e-5)


def test_known_answers():
    mdp = jaxplan.stack(
        [
            MDP.from_dense(
                case["transitions"],
                case["rewards"],
                termination=case["termination"],
                allowed=case["allowed"],
            )
            for case in CASES
            if case["name"].startswith("mcts_")
        ]
    )
    discounts = [0.9, 1]
    np.testing.assert_allclose(heuristic_search(mdp, 0, discounts, depth=3).q_values, [[1, 0]] * 2)
    found = mcts(KEYS[:, None], mdp, 0, discounts, num_simulations=1024)
    found.check()
    assert (found.action == 0).all() and (found.visits.sum(-1) == 1024).all()
    assert (found.q_values[:, 0] == np.array([1, 0])).all()


@functools.cache
def random_problems():
    mdp = jaxplan.examples.random_mdp(KEYS[:32, None], 6, 3, num_outcomes=2)
    truth = heuristic_search(mdp, np.arange(6), 0.8, depth=12).q_values
    return mdp, np.asarray(truth)


def search_randomly(mdp, **options):
    keys = jax.random.split(KEY, (32, 6))
    return mcts(keys, mdp, np.arange(6), 0.8, horizon=12, **options)


def regrets(decision):
    truth = random_problems()[1]
    return (
        truth.max(-1) - np.take_along_axis(truth, np.array(decision.action)[..., None], -1)[..., 0]
    )


def test_the_wrong_action_rate_falls_toward_zero():
    mdp, truth = random_problems()
    few, many = (search_randomly(mdp, num_simulations=count) for count in (16, 2048))
    before, after = (np.mean(regrets(found) > 0.02) for found in (few, many))
    assert before - after > 4 * np.sqrt((before + after) / truth[..., 0].size)
    assert after < 0.03 and np.median(abs(many.q_values.max(-1) - truth.max(-1))) < 0.1


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-20, 0), (2.0**20, 0), (1, 1e6)])
def test_scale_and_offset_of_the_rewards_do_not_matter(scale, offset, x64):
    base = random_problems()[0]

    def search(rewards):
        chances = np.array(base.probabilities, float)
        return search_randomly(
            MDP.from_sparse(base.next_states, chances, rewards), num_simulations=64
        )

    rewards = np.array(base.rewards, float)
    plain, changed = search(rewards), search(scale * rewards + offset)
    assert changed.q_values.dtype == np.float64
    assert np.mean((plain.visits == changed.visits).all(-1)) > 0.95


def bandit(prizes, chances, **common):
    """One choice among actions that each pay one of two `prizes`."""
    chances = np.stack([chances, 1 - np.array(chances)], -1)[None]
    return MDP.from_sparse(
        np.zeros(chances.shape, int),
        chances,
        transition_rewards=np.array(prizes, float)[None],
        done=np.ones(chances.shape, bool),
        **common,
    )


def pull(prizes, chances, keys=KEYS, **options):
    return mcts(keys, bandit(prizes, chances), 0, 1.0, num_simulations=BUDGET, **options)


def test_a_large_offset_in_float32_hides_no_small_gap():
    found = pull([[1e6 + 1, 1e6]] * 3, [0.3, 0.7, 0.3])
    assert (found.action == 1).all()
    assert abs(np.mean(np.array(found.q_values[:, 1], float)) - 1e6 - 0.7) < 0.03


def test_a_rare_prize_is_found():
    assert np.mean(pull([[1, 1], [40, 0], [0, 0]], [0.5, 0.15, 0.5]).action == 1) > 0.9


def test_ties_are_drawn_at_random():
    keys = jax.random.split(KEY, (10, 64))
    actions = np.concatenate([pull([[1, 1]] * 3, [0.5] * 3, row).action for row in keys])
    assert (abs(np.bincount(actions) / 640 - 1 / 3) < 4 * np.sqrt(2 / 9 / 640)).all()


def test_epsilon_is_the_chance_of_a_random_action():
    epsilon = np.array([[0], [0.3], [1]])
    options = {"tree_policy": "epsilon_greedy", "choose_by": "visits", "exploration": epsilon}
    found = pull([[0, 0], [1, 1], [0, 0]], [0.5] * 3, **options)
    steps, chance = len(KEYS) * (BUDGET - 3), epsilon[:, 0] / 3
    share = (found.visits[..., 2] - 1).sum(1) / steps
    assert (abs(share - chance) <= 4 * np.sqrt(chance * (1 - chance) / steps)).all()
    chosen = np.take_along_axis(found.visits, found.action[..., None], -1)[..., 0]
    np.testing.assert_array_equal(chosen, found.visits.max(-1))


def test_one_level_with_leaf_values_estimates_one_backup():
    mdp, leaves = eventful_model(7)
    options = {"tree_policy": "epsilon_greedy", "exploration": 1, "leaf_values": leaves}
    found = mcts(KEYS[:, None], mdp, np.arange(7), 0.9, num_simulations=128, max_depth=1, **options)
    found.check()
    truth = np.array(heuristic_search(mdp, np.arange(7), 0.9, depth=1, leaf_values=leaves).q_values)
    allowed = np.array(mdp.allowed)
    assert (np.array(found.q_values)[:, ~allowed] == -np.inf).all()
    assert not np.array(found.visits)[:, ~allowed].any()
    estimates = np.array(found.q_values)[:, allowed]
    error = estimates.std(0, ddof=1) / np.sqrt(len(KEYS))
    assert (abs(estimates.mean(0) - truth[allowed]) <= 4 * error + 1e-6).all()


def guess(key, params, state, action):
    """Take 0.75, or see a coin and then name it for a noisy 1. Action 2 is a forbidden 50."""
    coin_key, noise_key = jax.random.split(key)
    coin = jnp.where(state["seen"], state["coin"], jax.random.bernoulli(coin_key))
    named = (action == coin) + params * jax.random.normal(noise_key)
    reward = jnp.where(state["seen"], named, 0.75 * (action == 0)) + 50 * (action == 2)
    moved = {"seen": True, "coin": coin, "board": state["board"].at[action, 1].add(0.5)}
    return moved, reward, state["seen"] | (action == 0)


GUESS = Simulator(guess, 3, params=0.2, allowed=lambda _, state: jnp.arange(3) < 2)
UNSEEN = {"seen": False, "coin": False, "board": np.zeros((3, 2), np.float16)}


@pytest.mark.parametrize("merge_states", [True, False])
def test_a_simulator_gets_a_child_for_each_outcome(merge_states):
    found = mcts(KEYS, GUESS, UNSEEN, 1.0, num_simulations=BUDGET, merge_states=merge_states)
    found.check()
    assert (found.action == 1).all() and (found.visits[:, 2] == 0).all()
    assert abs(found.q_values[:, 1].mean() - 1) < 0.03


def test_members_side_by_side_agree_with_members_in_turn(monkeypatch):
    mdp, leaves = eventful_model(7)
    policy = np.argmax(mdp.allowed, -1)

    def search(key, state):
        options = {"rollout_policy": policy, "leaf_values": leaves, "horizon": 6}
        return mcts(key, mdp, state, 0.9, num_simulations=40, **options)

    states = np.arange(len(KEYS)) % 8
    in_turn = search(KEYS, states % 7)
    monkeypatch.setattr("jaxplan.operators.members.single_kernel", lambda *_: None)
    together = jax.jit(jax.vmap(search))(KEYS, states)
    valid = states < 7
    assert (together.status[~valid] == Status.INVALID).all() and (
        together.action[~valid] == -1
    ).all()
    np.testing.assert_array_equal(together.visits[valid], in_turn.visits[valid])
    np.testing.assert_allclose(together.q_values[valid], in_turn.q_values[valid], atol=1e-5)


def walk(key, params, state, action):
    return state + jax.random.normal(key, state.shape), params, False


def test_truncation_and_bad_rewards_show_in_the_status():
    def search(reward):
        return mcts(KEY, Simulator(walk, 3, params=reward), jnp.zeros(2), 1.0, num_simulations=1)

    found = jax.vmap(search)(jnp.array([1.0, np.nan]))
    np.testing.assert_array_equal(found.status, [Status.TRUNCATED, Status.INVALID])
    np.testing.assert_array_equal(np.sort(found.q_values[0]), [-np.inf, -np.inf, 100_000])
    assert found.visits[0, found.action[0]] == 1


def test_a_leaf_function_may_use_any_operation():
    # Sorting keeps the search from being one kernel.
    def estimate(state):
        return 10 + 0 * jnp.sort(state)[0]

    model = Simulator(walk, 2, params=1.0)
    found = mcts(
        KEY, model, jnp.zeros(2), 0.9, num_simulations=20, leaf_values=estimate, backup="mean"
    )
    found.check()
    np.testing.assert_allclose(found.q_values, 10, rtol=1e-6)


def test_the_tree_finds_each_child_that_it_holds():
    @jax.jit
    def found(origins, states):
        def add(node, tree):
            return tree.with_child(node, origins[node], states[node], node % 2 == 1)

        tree = jax.lax.fori_loop(1, 1000, add, Tree.empty(1000, 2, states[0], np.float32))
        return jax.vmap(tree.child)(origins, states)

    nodes = jnp.arange(1000)
    states = jnp.stack([nodes // 100, nodes // 10 % 10], -1)
    np.testing.assert_array_equal(found(nodes % 10, states), np.where(nodes % 2, nodes, 1000))


def test_a_mean_does_not_stall():
    returns = 1e6 + (np.arange(100_000, dtype=np.float32) >= 50_000)
    empty = Edges(*jnp.zeros(5))
    edges, _ = jax.lax.scan(lambda edges, value: (edges.add(value), None), empty, returns)
    assert edges.mean == 1e6 + 0.5 and (edges.lowest, edges.highest) == (1e6, 1e6 + 1)


@pytest.mark.parametrize(
    "bad",
    [
        {"state": 3},
        {"discount": 1.5},
        {"num_simulations": 0},
        {"num_simulations": 2**25},
        {"max_depth": 0},
        {"horizon": 0},
        {"exploration": -1},
        {"exploration": 1.5, "tree_policy": "epsilon_greedy"},
        {"tree_policy": "puct"},
        {"choose_by": "luck"},
        {"backup": "max"},
        {"rollout_policy": [0, 0, 9]},
        {"leaf_values": [0, np.nan, 0]},
        {"leaf_values": [0, 0]},
        {"leaf_values": lambda state: jnp.zeros(2)},
        {"leaf_values": [0], "model": GUESS, "state": UNSEEN},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_mcts_names_bad_input(bad):
    good = {"model": jaxplan.examples.taxi(), "state": 0, "discount": 0.9, "num_simulations": 8}
    with pytest.raises(ValueError, match=next(iter(bad))):
        mcts(KEY, **good | bad)


@pytest.mark.parametrize(
    "bad",
    [
        {"mdp": GUESS},
        {"state": -1},
        {"depth": 0},
        {"depth": 1.5},
        {"leaf_values": [0, np.inf, 0]},
        {"leaf_values": lambda state: jnp.zeros(3)},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_heuristic_search_names_bad_input(bad):
    good = {"mdp": jaxplan.examples.taxi(), "state": 0, "discount": 0.9, "depth": 2}
    with pytest.raises(ValueError, match=next(iter(bad))):
        heuristic_search(**good | bad)
