"""Every array function lowers for CUDA and TPU, in the layout that an accelerator gets."""

import inspect

import jax
import numpy as np
import pytest

import jaxplan
from jaxplan import examples

KEY, STATES = jax.random.key(0), 70
POLICY, VALUES = np.zeros(STATES, np.int32), np.ones(STATES)
ON_THE_HOST = {"load", "read_csv", "save", "stack", "sweep"}


def rates(number):
    return jax.numpy.stack([number, number / 2], -1)


def act_and_learn(_, discount):
    agent = jaxplan.Agent.start(KEY, STATES, 2, discount, planning_steps=2)
    return agent.learn(0, agent.act(0), 1.0, 1, False).q_values


def function_model(_, discount):
    def outcomes(_, state, action):
        return ((state + action + np.arange(20)) % 10**6, np.full(20, 0.05), np.ones(20))

    return jaxplan.solve(jaxplan.MDP.from_function(outcomes, 10**6, 10), discount)


def with_model(name, *arguments, after=(), **options):
    return lambda m, d: getattr(jaxplan, name)(m, *arguments, d, *after, **options)


def with_key(name, *arguments, **options):
    return lambda m, d: getattr(jaxplan, name)(KEY, m, *arguments, d, **options)


SOLVERS = ("solve", "value_iteration", "policy_iteration", "modified_policy_iteration")
FOLLOWERS = ("evaluate_policy", "expected_visits", "return_variance")
ESTIMATES = ("estimate_value", "estimate_q_values", "rollout_planner")
AGENTS = ("dyna_q", "dyna_q_plus", "prioritized_sweeping")
CALLS = {
    **{name: with_model(name) for name in SOLVERS},
    **{name: with_model(name, POLICY) for name in FOLLOWERS},
    **{name: with_model(name, VALUES) for name in ("q_values", "bellman_residual")},
    **{name: with_key(name, POLICY, 0, num_rollouts=99) for name in ESTIMATES},
    **{name: with_key(name, planning_steps=5, num_episodes=3) for name in AGENTS},
    "soft_solve": with_model("soft_solve", after=[0.1]),
    "backward_induction": with_model("backward_induction", 5),
    "heuristic_search": with_model("heuristic_search", 0, depth=3),
    "mcts": with_key("mcts", 0, num_simulations=9),
    "q_planning": with_key("q_planning", num_updates=9),
    "rtdp": with_key("rtdp", num_episodes=3),
    "rollout": lambda m, _: jaxplan.rollout(KEY, m, POLICY, 0, horizon=5),
    "solve_average_reward": lambda m, _: jaxplan.solve_average_reward(m),
    "stationary_distribution": lambda m, _: jaxplan.stationary_distribution(m, POLICY),
    "greedy_policy": lambda m, _: jaxplan.greedy_policy(m.rewards, key=KEY),
    "exact_error_rate": lambda _, p: jaxplan.exact_error_rate(rates(p), 64),
    "normal_error_rate": lambda _, p: jaxplan.normal_error_rate(rates(p), 1, 64),
    "rollouts_needed": lambda _, p: jaxplan.rollouts_needed(rates(p), 0.1),
    "simulate_error_rate": lambda _, p: jaxplan.simulate_error_rate(KEY, rates(p), 9, num_trials=9),
    "planner_error_rate": lambda _, p: jaxplan.planner_error_rate(
        KEY, lambda key: jax.random.randint(key, (), 0, 2), rates(p), num_trials=9
    ),
    "a dense solve": lambda m, d: jaxplan.solve(m.to_dense(), d),
    "a gradient": lambda m, d: jax.grad(lambda d: jaxplan.solve(m, d).values.sum())(d),
    "a function model": function_model,
    "an agent": act_and_learn,
}


@pytest.fixture(scope="module")
def accelerator():
    # Traces made for the CPU must not be reused here, nor these there.
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        mdp = examples.random_mdp(jax.random.split(KEY, 2), STATES, 2, num_outcomes=2)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        yield mdp
    jax.clear_caches()


@pytest.mark.parametrize("name", CALLS)
def test_it_lowers_without_the_host(name, accelerator):
    call = jax.jit(
        lambda arrays, d: jax.tree.leaves(CALLS[name](jax.tree.unflatten(kind, arrays), d))
    )
    arrays, kind = jax.tree.flatten(accelerator)
    text = jax.export.export(call, platforms=["cuda", "tpu"])(arrays, 0.9).mlir_module()
    assert "xla_cpu" not in text and "lapack" not in text


def test_every_function_is_listed():
    functions = {name for name in jaxplan.__all__ if inspect.isfunction(getattr(jaxplan, name))}
    assert functions - ON_THE_HOST <= set(CALLS)
