"""The background planners against their pseudocode, the exact solver, and the shared contract."""

import functools
import re

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxplan
from jaxplan import MDP, Agent, Simulator, Status
from jaxplan.operators import members
from tests import textbook_agents

KEY = jax.random.key(3)
KEYS = jax.random.split(KEY, 3)
STATES, ACTIONS, STEPS = 9, 3, 300
AGENTS = {
    "dyna_q": functools.partial(jaxplan.dyna_q, planning_steps=19),
    "dyna_q_plus": functools.partial(jaxplan.dyna_q_plus, planning_steps=3, bonus=0.01),
    "sweeping": functools.partial(jaxplan.prioritized_sweeping, planning_steps=4, threshold=1e-3),
}
every_agent = pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)


def random_world(width, seed=0):
    """A model in which the last state's outcomes end, and the same for `textbook_agents`."""
    rng, shape = np.random.default_rng(seed), (STATES, ACTIONS, width)
    successors = np.argsort(rng.random((STATES, ACTIONS, STATES)))[..., :width]
    chances = np.broadcast_to({1: [1], 3: [0.5, 0.125, 0.375]}[width], shape)
    paid, done = rng.normal(size=shape), successors == STATES - 1
    mdp = MDP.from_sparse(successors, chances, done=done, transition_rewards=paid)
    listed = np.stack([chances, paid, np.where(done, None, successors)], -1).tolist()
    return mdp, (listed, 0)


def exact_q(mdp, discount, policy=None):
    if policy is None:
        return jaxplan.q_values(mdp, jaxplan.solve(mdp, discount).values, discount)
    return jaxplan.q_values(mdp, jaxplan.evaluate_policy(mdp, policy, discount).values, discount)


def assert_same_table(run, table, member=()):
    np.testing.assert_array_equal(run.update_counts[member], table.counts)
    np.testing.assert_allclose(run.q_values[member], table.q, rtol=1e-10, atol=1e-12)
    assert run.num_updates[member] == table.counts.sum() > 0


@pytest.fixture(params=["in turn", "side by side"])
def layout(request, monkeypatch):
    """Side by side is how members run on an accelerator."""
    if request.param == "side by side":
        jax.clear_caches()
        monkeypatch.setattr(members, "single_kernel", lambda *_: None)
        request.addfinalizer(jax.clear_caches)


@pytest.mark.usefixtures("x64", "layout")
def test_every_agent_equals_its_pseudocode():
    keys, rates = jax.random.split(KEY, 4), {"step_size": 0.5, "epsilon": 0.2}
    # Members that plan for different times must not disturb each other.
    plans = np.array([0, 19, 3, 40])
    # Halving is exact, so fused arithmetic cannot reorder two priorities that all but tie.
    sweeping = (jaxplan.prioritized_sweeping, textbook_agents.prioritized_sweeping)
    for width in (1, 3):
        mdp, world = random_world(width)
        for agent, textbook, discount, extra in [
            (jaxplan.dyna_q, textbook_agents.dyna, 0.9, {}),
            (jaxplan.dyna_q_plus, textbook_agents.dyna, 0.9, {"bonus": 0.01}),
            (*sweeping, 0.5, {"threshold": 1e-4}),
        ]:
            options = rates | extra
            run = agent(keys, mdp, discount, num_steps=STEPS, planning_steps=plans, **options)
            run.check()
            for member in range(1, 4) if "threshold" in extra else range(4):
                table = textbook(keys[member], world, discount, STEPS, plans[member], **options)
                assert_same_table(run, table, member)
    run = jaxplan.rtdp(keys, mdp, 0.9, num_steps=STEPS, initial_values=30)
    assert_same_table(run, textbook_agents.rtdp(keys[1], world, 0.9, STEPS, 30), 1)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("update", ["sample", "expected"])
@pytest.mark.parametrize("order", ["random", "sweep", "trajectory"])
def test_q_planning_equals_its_pseudocode_and_resumes(update, order):
    mdp, world = random_world(3)
    options = {"step_size": 0.3, "update": update, "order": order, "epsilon": 0.2}
    run = jaxplan.q_planning(KEY, mdp, 0.9, num_updates=100, **options)
    run = jaxplan.q_planning(KEY, mdp, 0.9, num_updates=STEPS - 100, init=run.state, **options)
    assert_same_table(run, textbook_agents.q_planning(KEY, world, 0.9, STEPS, **options))


@pytest.mark.parametrize("kind", ["optimal", "actions", "weights", "function"])
def test_q_planning_converges_with_forbidden_actions(kind):
    allowed = np.array([[1, 1], [0, 1], [1, 1], [1, 1]], bool)
    table = np.random.default_rng(0).dirichlet(np.ones(4), (4, 2))
    mdp = MDP.from_dense(
        table, np.arange(8.0).reshape(4, 2) / 8, allowed=allowed, terminal=[0, 0, 0, 1]
    )
    weights = np.array([[0.3, 0.7], [0, 1], [0.5, 0.5], [1, 0]])
    table = {"optimal": None, "weights": weights}.get(kind, np.array([0, 1, 0, 0]))
    policy = (lambda key, state: state % 2) if kind == "function" else table
    for update, updates, error in [("sample", 300_000, 0.05), ("expected", 3000, 1e-5)]:
        run = jaxplan.q_planning(KEY, mdp, 0.8, num_updates=updates, update=update, policy=policy)
        run.check()
        np.testing.assert_allclose(run.q_values, exact_q(mdp, 0.8, table), atol=error)
        assert run.update_counts[:3][allowed[:3]].sum() == updates == run.num_updates
    if kind == "function":
        run = jaxplan.q_planning(KEY, mdp, 0.8, num_updates=99, policy=lambda key, state: 0)
        assert run.status == Status.INVALID


@pytest.mark.parametrize("agent", [jaxplan.dyna_q, jaxplan.prioritized_sweeping])
def test_the_defaults_are_right_on_a_slippery_lake(agent):
    lake = MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    learn = functools.partial(agent, KEYS, lake, 0.95, planning_steps=10, num_steps=40_000)
    # Starting anywhere tries the far cells often enough for a short run.
    learn = functools.partial(learn, start=np.full(16, 1 / 16))
    error = abs(learn(deterministic=[[False], [True]]).q_values - exact_q(lake, 0.95))
    counted, last_outcome_only = error.mean((1, 2, 3))
    assert counted < 0.02 and last_outcome_only > 0.04


@pytest.mark.parametrize("update", ["expected", "sample"])
def test_a_model_with_too_few_slots_is_unbiased(update):
    # From state 0 the walk goes to one of five states, and each of those pays once.
    chances, prizes = np.array([0, 0.5, 0.2, 0.1, 0.1, 0.1]), np.array([0, 0, 1, 2, 4, 8.0])
    table = np.zeros((6, 1, 6))
    table[0, 0] = chances
    mdp = MDP.from_dense(table, prizes[:, None], termination=1 - table.sum(-1))
    options = {"planning_steps": 20, "num_steps": 400, "max_outcomes": 2, "step_size": 0.5}
    found = jaxplan.dyna_q(jax.random.split(KEY, 500), mdp, 1, update=update, **options).q_values
    assert abs(found[:, 0].mean() - chances @ prizes) < 4 * found[:, 0].std() / np.sqrt(500) < 0.5


@every_agent
def test_a_run_resumes_exactly_and_on_a_changed_model(agent):
    mdp, half = random_world(1)[0], functools.partial(agent, KEYS, discount=0.9, num_steps=STEPS)
    first, whole = half(mdp), agent(KEYS, mdp, 0.9, num_steps=2 * STEPS, record_every=STEPS)
    second = half(mdp, init=first.state)
    chex.assert_trees_all_equal(second.state, whole.state)
    ends = [run.cumulative_reward[:, -1] for run in (first, second)]
    np.testing.assert_array_equal(np.stack(ends, 1), whole.cumulative_reward)

    # Old outcomes must give way, in the model and in the lists of predecessors.
    for changed, error in [(random_world(1, 1)[0], 0.02), (random_world(3, 1)[0], 0.25)]:
        options = {"bonus": 0} if "bonus" in agent.keywords else {}
        run = agent(KEYS, changed, 0.5, num_steps=20_000, epsilon=1, init=first.state, **options)
        seen = (run.update_counts > first.update_counts).all(0)[: STATES - 1]
        wrong = abs(run.q_values - exact_q(changed, 0.5))[:, : STATES - 1]
        assert seen.mean() > 0.7 and np.median(wrong[:, seen]) < error / 3


@every_agent
def test_the_public_steps_do_what_a_run_does(agent):
    mdp, (outcomes, _) = random_world(1)
    options = agent.keywords | {"step_size": optax.linear_schedule(1.0, 0.1, 50), "epsilon": 0.3}
    run = agent.func(KEYS, mdp, 0.9, num_steps=60, **options)
    own, states = Agent.start(KEYS, STATES, ACTIONS, 0.9, **options), np.zeros(3, int)
    for _ in range(60):
        actions = np.asarray(own.act(states))
        _, rewards, ahead = np.array(outcomes)[states, actions, 0].T
        ended = np.equal(ahead, None)
        ahead = np.where(ended, 0, ahead).astype(int)
        own, states = own.learn(states, actions, rewards.astype(float), ahead, ended), ahead
    np.testing.assert_allclose(own.q_values, run.q_values, rtol=1e-5, atol=1e-6)


def test_an_agent_refuses_bad_steps():
    agent = Agent.start(KEY, 3, 2, 0.9, planning_steps=1, allowed=[[1, 1], [0, 1], [1, 1]])
    assert agent.act(1) == 1
    with pytest.raises(ValueError, match="next_state must hold whole numbers from 0 to 2; found 3"):
        agent.learn(0, 0, 1.0, 3, False)
    with pytest.raises(ValueError, match="start it with one key for each"):
        agent.act([0, 1])
    both = jax.vmap(lambda state: agent.learn(state, 1, 1.0, 0, True))(np.array([1, 7]))
    assert both.status.tolist() == [Status.CONVERGED, Status.INVALID]
    assert both.q_values[0, 1, 1] == pytest.approx(0.19) and np.isnan(both.q_values[1]).all()
    with pytest.raises(ValueError, match="action must be allowed in its state; found 0"):
        agent.learn(1, 0, 1.0, 0, False)
    with pytest.raises(ValueError, match=r"reward has shape \[2\]"):
        agent.learn(0, 0, [1.0, 2.0], 0, False)
    with pytest.raises(ValueError, match="terminated must be true or false; found nan"):
        agent.learn(0, 0, 1.0, 0, np.nan)
    with pytest.raises(ValueError, match="planning_steps must hold real numbers"):
        Agent.start(KEY, 3, 2, 0.9, planning_steps=None)


def test_negative_errors_are_swept_and_ties_are_broken():
    table = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 1]]])
    mdp = MDP.from_dense(table, [[0, -1], [0, 0]], terminal=[0, 1])
    for agent in (jaxplan.dyna_q, jaxplan.prioritized_sweeping):
        run = agent(KEYS, mdp, 0.9, planning_steps=1, num_episodes=1, step_size=1, epsilon=0)
        run.check()
        assert run.q_values[:, 0].tolist() == [[0, -1]] * 3
        assert run.episode_returns.tolist() == [[-1]] * 3


def test_episodes_end_without_a_reachable_goal():
    walled = jaxplan.examples.gridworld("S.#G", step_reward=-1)
    run = jaxplan.dyna_q(KEY, walled, 0.5, planning_steps=0, num_episodes=2)
    assert run.status == Status.TRUNCATED and run.episode_lengths.tolist() == [100_000] * 2
    mazes = jaxplan.stack([walled, jaxplan.examples.gridworld("S..G", step_reward=-1)])
    run = jaxplan.dyna_q(KEY, mazes, 0.5, planning_steps=9, num_episodes=200, max_episode_steps=4)
    assert run.status.tolist() == [Status.TRUNCATED, Status.CONVERGED]
    assert run.episode_truncated[0].all() and 0 < run.episode_truncated[1].mean() < 0.5
    np.testing.assert_array_equal(run.episode_returns[0], -4)
    # A time limit is no end: values still count on what follows.
    np.testing.assert_allclose(run.q_values[0, :2], -2, atol=1e-3)


def test_rtdp_starts_optimistic_or_asks(precision):
    lake = MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    run = jaxplan.rtdp(KEY, lake, [0.9, 0.99], num_episodes=3000)
    exact = jaxplan.solve(lake, [0.9, 0.99]).values
    assert run.q_values.dtype == precision and (run.q_values.max(-1) >= exact - 1e-4).all()
    np.testing.assert_allclose(run.q_values[:, 0].max(-1), exact[:, 0], atol=1e-3)
    with pytest.raises(ValueError, match=r"initial_values must be given at discount 1.*member 1"):
        jaxplan.rtdp(KEY, lake, [0.9, 1], num_episodes=1)


def test_large_numbers_do_not_round_optimism_away():
    means = np.array([1, 2, 3, 4.5])
    paid = (means[:, None] + [6e4, -2e4]).reshape(4, 1, 1, 2)
    gamble = MDP.from_sparse([[[0, 0]]], [[[0.25, 0.75]]], transition_rewards=paid)
    run = jaxplan.rtdp(KEY, gamble, 0.9999, num_steps=0)
    assert run.cumulative_reward.shape == (4, 0) and not run.num_updates.any()
    np.testing.assert_allclose(run.q_values.ravel(), means / (1 - np.float32(0.9999)), rtol=1e-5)
    ends = MDP.from_dense([[[0.0]]], [[1.0]], termination=1)
    assert jaxplan.rtdp(KEY, ends, 0.9, num_episodes=1, initial_values=1e9).q_values == 1


def test_values_that_overflow_are_flagged():
    states, rewards = np.arange(300).reshape(300, 1, 1), np.ones((2, 300, 1))
    rewards[1, -1] = -3e38
    mdp = MDP.from_sparse(states, np.ones(states.shape), rewards)
    run = jaxplan.q_planning(KEY, mdp, 0.9, num_updates=600, update="expected", order="sweep")
    assert run.status.tolist() == [Status.CONVERGED, Status.INVALID]


def test_expected_updates_average_over_a_random_policy_function():
    def toss(key, state):
        return jax.random.bernoulli(key).astype(int)

    mdp = MDP.from_dense([[[1.0], [1.0]]], [[0.0, 1.0]])
    run = jaxplan.q_planning(KEY, mdp, 0.5, num_updates=20_000, update="expected", policy=toss)
    np.testing.assert_allclose(run.q_values, [[0.5, 1.5]], atol=0.04)


def test_dyna_q_plus_is_drawn_to_an_action_that_becomes_allowed():
    options = {"planning_steps": 5, "bonus": 0.1}
    agent = Agent.start(KEY, 1, 2, 0.5, allowed=[[1, 0]], **options).learn(0, 0, 0.1, 0, False)
    mdp = MDP.from_dense([[[1.0], [1.0]]], [[0.1, 1.0]])
    run = jaxplan.dyna_q_plus(KEY, mdp, 0.5, num_steps=300, epsilon=0, init=agent.state, **options)
    assert run.q_values[0, 1] > 1.9


def test_a_simulator_and_a_start_distribution():
    def step(key, slip, state, action):
        moved = state + (action == 1) * (jax.random.uniform(key) >= slip)
        return moved, -1.0, moved == 4

    line = Simulator(step, 2, params=0.5)
    options = {"planning_steps": 5, "num_episodes": 2000, "step_size": 0.02}
    run = jaxplan.dyna_q(KEY, line, 1, num_states=4, start=[0, 0.25, 0, 0.75], epsilon=0, **options)
    np.testing.assert_allclose(run.q_values[:, 1], [0, -6, -4, -2], rtol=0.15)
    assert abs(run.episode_lengths[500:].mean() - 3) < 0.3
    assert jaxplan.q_planning(KEY, line, 1, num_updates=999, num_states=3).status == Status.INVALID


@pytest.mark.usefixtures("x64")
def test_a_simulator_may_return_64_bit_states():
    def step(key, far, state, action):
        return jax.random.randint(key, (), 0, 2) + far, 1.0, False

    runs = [
        jaxplan.q_planning(KEY, Simulator(step, 1, params=far), 0, num_updates=50, num_states=2)
        for far in (0, 2**32)
    ]
    assert (runs[0].q_values == 1).all() and runs[1].status == Status.INVALID


def test_jit_and_vmap_agree_and_invalid_members_stand_alone():
    mdp, discounts = random_world(3)[0], np.array([0.5, 0.9], np.float32)

    def learn(key, discount, step_size):
        return AGENTS["sweeping"](key, mdp, discount, num_episodes=5, step_size=step_size)

    chex.clear_trace_counter()
    inner = jax.vmap(chex.assert_max_traces(learn, 1), (0, None, None))
    mapped, sizes = jax.jit(jax.vmap(inner, (None, 0, 0))), np.array([0.5, 0.5], np.float32)
    direct = learn(KEYS, discounts[:, None], 0.5)
    chex.assert_trees_all_close(mapped(KEYS, discounts, sizes), direct, atol=1e-5)
    spoilt = mapped(KEYS, discounts, np.array([np.nan, 0.5], np.float32))
    np.testing.assert_allclose(spoilt.q_values[1], direct.q_values[1], atol=1e-5)
    assert (spoilt.status[0] == Status.INVALID).all() and np.isnan(spoilt.q_values[0]).all()
    with pytest.raises(ValueError, match="init comes from an invalid run"):
        AGENTS["sweeping"](KEYS, mdp, 0.9, num_steps=1, init=spoilt.state)


def test_a_schedule_out_of_range_is_flagged():
    run = jaxplan.q_planning(KEY, random_world(1)[0], 0.9, num_updates=9, step_size=lambda n: n / 4)
    assert run.status == Status.INVALID


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_steps": None}, "exactly one of num_steps and num_episodes"),
        ({"num_episodes": 1}, "exactly one of num_steps and num_episodes"),
        ({"planning_steps": [1, -1]}, "planning_steps must be .*found -1 at member 1"),
        ({"epsilon": 1.5}, "epsilon must be from 0 to 1"),
        ({"step_size": lambda n: jnp.ones(2)}, "must return one number"),
        ({"update": "mean"}, "update must be"),
        ({"start": STATES}, "start must hold whole numbers"),
        ({"initial_values": np.inf}, "initial_values must be finite"),
        ({"max_outcomes": 257}, "at most 256"),
        ({"init": 3}, "init must be the state of a Run"),
        ({"init": "other"}, "comes from dyna_q_plus, so dyna_q cannot"),
        ({"init": "smaller"}, r"values for \[2, 3\] states and actions"),
    ],
)
def test_bad_arguments_are_named(options, message):
    if isinstance(kind := options.get("init"), str):
        bonus, states = (0, STATES) if kind == "other" else (None, 2)
        options = {"init": Agent.start(KEY, states, 3, 0.9, planning_steps=1, bonus=bonus).state}
    with pytest.raises(ValueError, match=message):
        jaxplan.dyna_q(
            KEY, random_world(1)[0], 0.9, **{"planning_steps": 1, "num_steps": 5} | options
        )


@pytest.mark.parametrize("name", [*AGENTS, "rtdp", "q_planning"])
def test_no_step_copies_a_table(name):
    """A copy in a loop would make every update cost as much as the model is large."""
    calls = {name: functools.partial(agent, num_steps=7) for name, agent in AGENTS.items()} | {
        "rtdp": functools.partial(jaxplan.rtdp, num_steps=7, initial_values=0),
        "q_planning": functools.partial(jaxplan.q_planning, num_updates=7),
    }
    mdp = jaxplan.examples.random_mdp(KEY, 1000, 3, num_outcomes=2)
    text = jax.jit(calls[name]).lower(KEY, mdp, 0.9).compile().as_text()
    bodies = set(re.findall(r"body=(%[\w.-]+)", text))
    loops = [part for part in re.split(r"\n(?=\S)", text) if part.split(" ")[0] in bodies]
    assert loops and not [c for loop in loops for c in re.findall(r"\[\d{4}.* copy\(", loop)]
