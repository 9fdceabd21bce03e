"""Derivatives through the solvers, against closed forms and finite differences of an oracle."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from awkward import DISCOUNTS, awkward_models
from jax.flatten_util import ravel_pytree

import jaxplan
from jaxplan import MDP, Status

RTOL = {"float32": 1e-4, "float64": 1e-6}
ALLOWED = np.array([[1, 1], [0, 1], [1, 1], [1, 0]], bool)
SUCCESSORS = np.array([[[1, 2], [0, 3]], [[0, 0], [2, 1]], [[3, 1], [2, 0]], [[0, 2], [1, 1]]])
DONE = np.arange(16).reshape(4, 2, 2) == 9


def parameters():
    """Every kind of input at once. The last logit of each pair is for its termination."""
    rng = np.random.default_rng(0)
    shapes = {"logits": (4, 2, 3), "rewards": (4, 2), "paid": (4, 2, 2), "preferences": (4, 2)}
    drawn = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return drawn | {"discount": np.array(0.9), "temperature": np.array(0.7)}


@jax.jit
def model_of(given):
    chances = jax.nn.softmax(given["logits"])
    return MDP.from_sparse(
        SUCCESSORS,
        chances[..., :2],
        jnp.where(ALLOWED, given["rewards"], -jnp.inf),
        transition_rewards=given["paid"],
        termination=chances[..., 2],
        done=DONE,
    )


def planned(planner, given):
    mdp = model_of(given)
    if planner == "solve":
        return jaxplan.solve(mdp, given["discount"]).values
    if planner == "evaluate":
        policy = jax.nn.softmax(given["preferences"], where=ALLOWED)
        return jaxplan.evaluate_policy(mdp, policy, given["discount"]).values
    soft = jaxplan.soft_solve(mdp, given["discount"], given["temperature"])
    return soft.values + jnp.where(ALLOWED, soft.log_policy, 0).sum(1) + 3 * soft.policy[:, 0]


def by_backups(planner, given):
    """The same as `planned`, by plain backups in NumPy."""
    chances = np.exp(given["logits"]) / np.exp(given["logits"]).sum(-1, keepdims=True)
    values, temperature = np.zeros(4), given["temperature"]
    policy = ALLOWED * np.exp(given["preferences"])
    for _ in range(120):
        ahead = given["paid"] + given["discount"] * ~DONE * values[SUCCESSORS]
        scores = given["rewards"] + (chances[..., :2] * ahead).sum(-1)
        if planner == "evaluate":
            values = (policy * scores).sum(1) / policy.sum(1)
            continue
        scores = np.where(ALLOWED, scores, -np.inf)
        soft = temperature * np.logaddexp.reduce(scores / temperature, 1)
        values = soft if planner == "soft" else scores.max(1)
    if planner != "soft":
        return values
    log_policy = (scores - values[:, None]) / temperature
    return values + np.where(ALLOWED, log_policy, 0).sum(1) + 3 * np.exp(log_policy[:, 0])


def flat(tree):
    return np.concatenate([np.ravel(tree[name]) for name in sorted(tree)])


def moved(given, direction):
    parts = np.split(direction, np.cumsum([given[name].size for name in sorted(given)]))
    return {n: given[n] + p.reshape(given[n].shape) for n, p in zip(sorted(given), parts)}  # noqa: B905


def differences(function, given, directions, step=1e-5):
    return np.array(
        [(function(moved(given, step * d)) - function(moved(given, -step * d))) for d in directions]
    ) / (2 * step)


@pytest.mark.parametrize(
    ("planner", "precision"),
    [("solve", np.float32), ("evaluate", np.float32), ("soft", np.float64)],
    indirect=["precision"],
)
def test_first_derivatives_match_finite_differences(planner, precision):
    given = parameters()
    point, unravel = ravel_pytree(given)
    expected = differences(lambda g: by_backups(planner, g), given, np.eye(len(point))).T
    tolerance = 3 * RTOL[np.dtype(precision).name]
    found = jax.jacrev(lambda x: planned(planner, unravel(x)))(point)
    assert found.dtype == precision
    np.testing.assert_allclose(found, expected, tolerance, tolerance)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_match_finite_differences(outer, x64):
    given, mixture = parameters(), np.array([1, -2, 0.5, 3])
    point, unravel = ravel_pytree(given)
    directions = np.random.default_rng(1).normal(size=(3, len(point))) / 4

    def slopes(g):
        return differences(lambda h: by_backups("soft", h) @ mixture, g, directions, 1e-4)

    found = outer(jax.grad(lambda x: planned("soft", unravel(point + x @ directions)) @ mixture))
    expected = differences(slopes, given, directions, 1e-4)
    np.testing.assert_allclose(found(jnp.zeros(3)), expected, 1e-4, 1e-5)


def closed_forms(mdp, member, policy, discount):
    """The policy's visits and moves, and its values and their scale."""
    model = oracle.tabulate(mdp, member)
    moves = oracle.chain(model, policy, 1)[0]
    return oracle.visits(model, policy, discount), moves, *oracle.evaluate(model, policy, discount)


# Each takes its own path: elimination in lanes, a shared product and then LU, or Krylov steps.
@pytest.mark.parametrize(
    ("kind", "states", "count", "precision"),
    [
        ("dense", 4, 200, np.float32),
        ("shared", 20, 30, np.float64),
        ("sparse", 70, 20, np.float32),
    ],
    indirect=["precision"],
)
def test_hard_models_match_the_closed_forms(kind, states, count, precision):
    rng = np.random.default_rng(states)
    mdp = awkward_models(rng, count, kind, states)
    discounts = jnp.asarray(rng.choice(DISCOUNTS, count))
    solution, rtol = jaxplan.solve(mdp, discounts), RTOL[np.dtype(precision).name]

    def values(rewards, discounts):
        return jaxplan.solve(dataclasses.replace(mdp, rewards=rewards), discounts).values

    start = jnp.zeros(solution.values.shape).at[:, 0].set(1)
    by_rewards, by_discount = jax.vjp(values, mdp.rewards, discounts)[1](start)
    slopes = jax.jvp(lambda d: values(mdp.rewards, d), (discounts,), (jnp.ones(count),))[1]
    by_rewards, by_discount, slopes = map(np.asarray, (by_rewards, by_discount, slopes))
    for member, policy in enumerate(np.asarray(solution.policy)):
        visits, moves, truth, scale = closed_forms(mdp, member, policy, discounts[member])
        paid = (visits[0] * ~np.asarray(mdp.terminal)[member])[:, None] * np.eye(3)[policy]
        assert abs(by_rewards[member] - paid).sum() <= rtol * visits[0].sum()
        exact, allowed = visits @ moves @ truth, 2 * rtol * visits @ moves @ scale
        allowed += 1e-12 * scale.max()
        assert (abs(slopes[member] - exact) <= allowed).all()
        assert abs(by_discount[member] - exact[0]) <= allowed[0]


@pytest.mark.parametrize("spread", [0.01, 3], ids=["policies alike", "policies unlike"])
def test_a_shared_table_gets_the_sum_of_its_members_gradients(spread):
    rng, count, precision = np.random.default_rng(0), 30, np.float32
    table = rng.dirichlet(np.ones(20), (20, 3))
    rewards = rng.normal(size=(20, 3)) + spread * rng.normal(size=(count, 20, 3))
    discounts = (1 - 10 ** rng.uniform(-4, -1, count)).astype(precision)
    weights = rng.random((count, 20)) * (1 - discounts[:, None])

    def loss(table, rewards):
        solution = jaxplan.solve(MDP.from_dense(table, rewards), discounts)
        return (weights * solution.values).sum(), solution.policy

    (by_table, by_rewards), policies = jax.grad(loss, (0, 1), has_aux=True)(table, rewards)
    mdp, expected = MDP.from_dense(table, rewards), np.zeros(table.shape)
    rtol = RTOL[np.dtype(precision).name]
    for member, policy in enumerate(np.asarray(policies)):
        visits, moves, values, _ = closed_forms(mdp, member, policy, discounts[member])
        flow = (weights[member] @ visits)[:, None] * np.eye(3)[policy]
        np.testing.assert_allclose(by_rewards[member], flow.astype(float), rtol)
        ahead = discounts[member] * (values - (moves @ values)[:, None])
        expected += flow[..., None] * ahead[:, None]
    # Differences between states are no finer than the rounding of the largest values.
    np.testing.assert_allclose(by_table, expected, atol=10 * rtol * abs(expected).max())


def test_the_constructors_renormalising_is_differentiated(x64):
    taxi = jaxplan.examples.taxi(0.1)
    given = {"table": np.array(taxi.probabilities), "termination": np.full((3, 2), 0.1)}
    given["policy"] = np.array([[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]])
    given["table"][2, 1] = 0.3

    def value(given):
        mdp = MDP.from_dense(given["table"], taxi.rewards, termination=given["termination"])
        return jaxplan.evaluate_policy(mdp, given["policy"], 1.0).values[1]

    expected = differences(value, given, np.eye(30), 1e-6)
    np.testing.assert_allclose(flat(jax.grad(value)(given)), expected, 1e-5, 1e-6)


def test_named_methods_and_ties_follow_the_returned_policy():
    def value(rewards, method, **options):
        return method(MDP.from_dense(np.ones((1, 2, 1)), rewards), 0.5, **options).values[0]

    slope, tied = jax.grad(value), np.ones((1, 2))
    np.testing.assert_allclose(slope(tied, jaxplan.value_iteration), [[2, 0]])
    np.testing.assert_allclose(slope(tied, jaxplan.modified_policy_iteration), [[2, 0]])
    np.testing.assert_allclose(slope(tied, jaxplan.policy_iteration, initial_policy=[1]), [[0, 2]])


def test_fields_without_a_derivative_give_nan_only_if_they_are_used():
    def fields(rewards):
        mdp = MDP.from_dense(np.ones((1, 2, 1)), rewards)
        solution = jaxplan.value_iteration(mdp, 0.5, record=2)
        names = ("values", "action_gap", "error_bound", "history")
        return jnp.stack([getattr(solution, name).sum() for name in names])

    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jacobian(fields)(jnp.array([[1.0, 0.0]]))[:, 0]
        np.testing.assert_allclose(found, [[2, 0]] + [[np.nan] * 2] * 3)


def test_transformations_nest_in_any_order():
    rewards, discounts = jnp.array([[1.0, 2], [5, 3]]), jnp.array([0.5, 0.75, 0.9])

    def value(rewards, discount):
        mdp = MDP.from_dense(np.ones((1, 2, 1)), rewards[..., None, :])
        return jaxplan.evaluate_policy(mdp, [1], discount).values[..., 0]

    def over_both(function):
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))

    expected = rewards[:, 1:] / (1 - discounts) ** 2
    chex.clear_trace_counter()
    inside = jax.jit(over_both(jax.grad(chex.assert_max_traces(value, 1), 1)))
    np.testing.assert_allclose(inside(rewards, discounts), expected, 1e-4)
    np.testing.assert_allclose(inside(2 * rewards, discounts), 2 * expected, 1e-4)
    outside = jax.grad(lambda r: jax.vmap(value, (0, None))(r, np.array([[0.5], [0.9]])).sum())
    np.testing.assert_allclose(outside(rewards), [[0, 12]] * 2, 1e-4)


def test_a_failed_member_spoils_only_what_depends_on_it():
    # The members converge, are invalid, gain for ever, and are cut short.
    discounts, caps = np.array([0.9, 1.5, 1.0, 0.99]), np.array([1000, 1000, 1000, 1])
    taxi = jaxplan.examples.taxi()

    def solve(shared, own):
        def member(scale, discount, cap):
            mdp = MDP.from_dense(taxi.probabilities, shared**2 * scale * taxi.rewards)
            return jaxplan.value_iteration(mdp, discount, max_iterations=cap)

        return jax.vmap(member)(own, discounts, caps)

    def loss(shared, own, counted):
        return jnp.where(counted, solve(shared, own).values[:, 0], 0).sum()

    own, first = jnp.ones(4), np.arange(4) == 0
    solution = solve(1.0, own)
    failures = [Status.INVALID, Status.UNBOUNDED, Status.MAX_ITERATIONS]
    assert solution.status.tolist() == [Status.CONVERGED, *failures]
    worth, slopes = solution.values[0, 0], jax.grad(loss, (0, 1))
    np.testing.assert_allclose(
        np.hstack(slopes(1.0, own, first)), [2 * worth, worth, 0, 0, 0], 1e-4
    )
    spoilt = [np.nan, worth, np.nan, np.nan, np.nan]
    np.testing.assert_allclose(np.hstack(slopes(1.0, own, first | True)), spoilt, 1e-4)
    forward = jax.jvp(lambda shared: solve(shared, own).values[:, 0], (1.0,), (1.0,))[1]
    np.testing.assert_allclose(forward, [2 * worth] + [np.nan] * 3, 1e-4)
    np.testing.assert_allclose(jax.grad(jax.grad(loss))(1.0, own, first), 2 * worth, 1e-4)


@pytest.mark.parametrize(("soft", "jacobian"), [(False, jax.jacrev), (True, jax.jacfwd)])
def test_discount_1_with_an_absorbing_goal_and_a_trap(soft, jacobian):
    # State 0 pays to try for the goal, 1. Its other action leads to 2, which loses for ever.
    successors = np.array([[[1, 0], [2, 2]], [[1, 1], [1, 1]], [[2, 2], [2, 2]]])
    allowed = np.array([[1, 1], [1, 0], [1, 0]], bool)

    def values(chance, rewards, discount):
        table = jnp.broadcast_to(jnp.stack([chance, 1 - chance]), (3, 2, 2))
        mdp = MDP.from_sparse(successors, table, rewards, allowed=allowed)
        solution = jaxplan.soft_solve(mdp, discount, 0.1) if soft else jaxplan.solve(mdp, discount)
        return solution.values

    point = jnp.array(0.25), jnp.array([[-3.0, 0], [0, 0], [-1, 0]]), jnp.array(1.0)
    np.testing.assert_allclose(values(*point), [-12, 0, -np.inf], 1e-4)
    by_chance, by_rewards, by_discount = jacobian(values, (0, 1, 2))(*point)
    np.testing.assert_allclose(by_chance, [48, 0, np.nan], 1e-4)
    np.testing.assert_allclose(by_discount, [-36, 0, np.nan], 1e-4)
    # Any reward at the goal would be paid for ever.
    np.testing.assert_allclose(by_rewards[0], [[4, 0], [np.nan, 0], [0, 0]], 1e-4)


def test_an_invalid_entry_gets_a_gradient_of_nan():
    def value(quit_probability, discount):
        return jaxplan.solve(jaxplan.examples.taxi(quit_probability), discount).values[0]

    slopes = jax.vmap(jax.grad(value, (0, 1)))(np.array([0.1, 1.5, 0.1]), np.array([0.9, 0.9, 2]))
    assert np.isnan(slopes).tolist() == [[False, True, True]] * 2


def test_a_slow_lattice_gives_each_states_visits():
    mdp = jaxplan.examples.gridworld("\n".join(["S" + "." * 8] + ["." * 9] * 8), slip=0.4)
    policy, start = np.random.default_rng(0).integers(0, 4, 81), np.eye(81, dtype=np.float32)[0]

    def values(rewards):
        return jaxplan.evaluate_policy(dataclasses.replace(mdp, rewards=rewards), policy, 0.9999)

    found = jax.grad(lambda rewards: values(rewards).values @ start)(jnp.ones((81, 4)))
    visits = closed_forms(mdp, (), policy, np.float32(0.9999))[0][0].astype(float)
    np.testing.assert_allclose(found, visits[:, None] * np.eye(4)[policy], 2e-4, 1e-6)


def queue(params, length, serving):
    """Serving costs a fee, and is forbidden in an empty queue."""
    done = params["speed"] * serving
    cost = params["holding"] @ jnp.array([length, length**2 / 20]) + serving
    reward = jnp.where((length == 0) & (serving == 1), -jnp.inf, -cost)
    lengths = jnp.clip(length + jnp.array([-1, 0, 1]), 0, 19)
    return lengths, jnp.array([done, 0.7 - done, 0.3]), reward


@pytest.mark.parametrize("tabulate", [True, False])
def test_the_params_of_a_function_model(tabulate, x64):
    def value(params, tabulate):
        mdp = MDP.from_function(queue, 20, 2, params=params, tabulate=tabulate)
        return jaxplan.solve(mdp, 0.95, rtol=1e-9).values[5]

    def by_oracle(params):
        return oracle.optimal(oracle.tabulate(MDP.from_function(queue, 20, 2, params=params)), 0.95)

    params = {"speed": np.array(0.5), "holding": np.array([0.1, 0.2])}
    expected = differences(by_oracle, params, np.eye(3))[:, 5].astype(float)
    np.testing.assert_allclose(flat(jax.grad(value)(params, tabulate)), expected, 1e-6)


def test_a_shared_table_is_not_copied_going_backward():
    mdp = jaxplan.examples.random_mdp(jax.random.key(0), 100, 2)

    def loss(table, rewards):
        def value(rewards):
            member = dataclasses.replace(mdp, probabilities=table, rewards=rewards)
            return jaxplan.solve(member, 0.9).values[0]

        return jax.vmap(value)(rewards).sum()

    compiled = jax.jit(jax.grad(loss)).lower(mdp.probabilities, jnp.zeros((2000, 100, 2))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * mdp.probabilities.nbytes


def test_a_token_tree_pays_each_text_its_score():
    scores = np.random.default_rng(0).normal(size=(2, 9)).astype(np.float32)
    tree = jaxplan.examples.token_tree(2, 3, scores=scores)
    assert (tree.num_states, tree.num_actions, tree.batch_shape) == (13, 3, (2,))
    model = oracle.tabulate(tree, 1)
    np.testing.assert_array_equal(oracle.optimal(model, 1)[1:4], scores[1].reshape(3, 3).max(1))
    assert jaxplan.examples.token_tree().rewards[3:7].ravel().tolist() == [0, 0, 0, 1, 0, 1, 1, 1]
    assert jaxplan.examples.token_tree(4, 1, scores=[2]).rewards.ravel().tolist() == [0, 0, 0, 2, 0]
    for arguments, message in [
        ({"depth": 0}, "depth must be a positive integer"),
        ({"depth": 10**9, "num_tokens": 50_000}, "past the limit"),
        ({"scores": [1, 2]}, r"scores must have shape \[..., 8\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxplan.examples.token_tree(**arguments)
