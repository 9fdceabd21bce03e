"""Sparse models with a few very wide rows, against the same models padded to the widest."""

import dataclasses
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.sparse
from awkward import broken_promises
from test_function_models import variance

import jaxplan
from jaxplan import MDP
from jaxplan.models import wide
from jaxplan.operators.sampling import Noise
from jaxplan.tasks.task import Task

S, A = 70, 2
KEY = jax.random.key(0)
WIDE = {(0, 0): 70, (33, 0): 11, (33, 1): 90, (69, 1): 41}


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(wide, "_MOST_PLAIN_ENTRIES", 0)


def table(seed=0):
    """A table as Gymnasium lists it, with rows that need renormalising."""
    rng = np.random.default_rng(seed)

    def row(size):
        chances = rng.dirichlet(np.ones(size)) * (1 + 5e-5)
        rest = rng.integers(0, S, size), rng.normal(size=size), rng.random(size) < 0.2
        return [list(outcome) for outcome in zip(chances, *rest, strict=True)]

    return [[row(WIDE.get((state, action), 2)) for action in range(A)] for state in range(S)]


def read(rows):
    return MDP.from_gymnasium(types.SimpleNamespace(P=rows))


def padded(rows):
    full = np.array([[row + [[0] * 4] * (90 - len(row)) for row in state] for state in rows], float)
    chances, successors, paid, done = np.moveaxis(full, -1, 0)
    return MDP.from_sparse(successors, chances, transition_rewards=paid, done=done)


def restarting(size):
    """A ring in which one action of one state restarts anywhere, and what each state pays."""
    ring = scipy.sparse.eye(size, k=1) + scipy.sparse.eye(size, k=1 - size)
    rows = scipy.sparse.vstack([ring, np.full((1, size), 1 / size)])
    states, actions = np.append(np.arange(size), 9), np.arange(size + 1) // size
    paid = np.append(np.where(np.arange(size) < 99, -1.0, 1.0), 0)
    return MDP.from_pairs(states, actions, rows, paid)


def test_solutions_keep_every_promise(precision):
    model = read(table())
    assert model.probabilities.shape == (S, A, 2)
    discounts = [0.5, 0.99, 0.9999]
    assert not broken_promises(padded(table()), discounts, jaxplan.solve(model, discounts))


def test_the_visits_and_variance_of_a_stochastic_policy(x64):
    model, plain = read(table()), padded(table())
    policy, truth = np.random.default_rng(0).dirichlet([1, 1], S), oracle.tabulate(plain)
    visits = oracle.visits(truth, policy, 1).astype(float)[0]
    np.testing.assert_allclose(jaxplan.expected_visits(model, policy, 1.0), visits, 0, 1e-8)
    found = jaxplan.return_variance(model, policy, 0.9)
    np.testing.assert_allclose(found, variance(plain, policy, 0.9), 0, 1e-7)


def test_stack_indexing_and_to_dense():
    model, taxi = read(table()), jaxplan.examples.gridworld("S.G")
    both, values = jaxplan.stack([taxi, model]), np.sin(np.arange(S))
    truth = oracle.tabulate(padded(table()))
    scores = (truth.rewards + truth.moves @ values).astype(float)
    assert both.probabilities.shape[:-1] == (2, S, 4) and both.num_outcomes <= 3
    found = jaxplan.q_values(both, values, 1)
    np.testing.assert_allclose(found[1, :, :A], scores, 0, 1e-5)
    np.testing.assert_allclose(found[0, :3], jaxplan.q_values(taxi, values[:3], 1), 0, 1e-6)
    for dense in (model.to_dense(), both[1].to_dense(), both.to_dense()[1]):
        for own, expected in zip(oracle.tabulate(dense)[:3], truth, strict=False):
            np.testing.assert_allclose(own[:, :A].astype(float), expected.astype(float), 0, 1e-6)
    searched = jaxplan.heuristic_search(model, 33, 1, depth=1, leaf_values=values)
    np.testing.assert_allclose(searched.q_values, scores[33], 0, 1e-5)


def _sample(member, _):
    def step(episode):
        return member.sampler.step(Noise.at(member.words, episode, 0), member.state, 1)

    states, rewards, done = jax.vmap(step)(jnp.arange(40_000))
    mean = member.sampler.expected(member.state, 1, jnp.sin)
    return {
        "states": states,
        "rewards": rewards,
        "done": done,
        "mean": mean,
        "status": 0 * states[0],
    }


def test_samplers_draw_each_outcome_as_often_as_they_should():
    task = Task(KEY, read(table()), np.array([33, 69, 5]), 1.0)
    task.expectations()
    found = jax.tree.map(np.asarray, task.run(_sample, None, width=1, work=0))
    for member, state in enumerate([33, 69, 5]):
        chances, successors, paid, done = np.array(table()[state][1], float).T
        chances /= chances.sum()
        drawn = abs(found["rewards"][member][:, None] - paid).argmin(1)
        assert (successors[drawn] == found["states"][member]).all()
        assert (done[drawn] == found["done"][member]).all()
        counts, due = np.bincount(drawn, minlength=len(paid)), 40_000 * chances
        assert (abs(counts - due) < 5 * np.sqrt(due) + 1).all()
        mean = chances @ (paid + (1 - done) * np.sin(successors))
        assert found["mean"][member] == pytest.approx(mean, abs=1e-5)


def test_a_restart_over_many_states_takes_little_memory_and_stays_accurate():
    size = 200_000
    tracemalloc.start()
    model = restarting(size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * size and sum(a.nbytes for a in model.arrays.values()) < 50 * size
    values = 1 + np.arange(size) / size
    found = jaxplan.q_values(model, values, 1)[9, 1]
    assert found == pytest.approx(values.mean(), rel=1e-6)


def test_ordinary_models_keep_plain_tables(monkeypatch):
    assert wide.table_width(np.resize([1, 5, 9], 10**5)) == 9
    monkeypatch.undo()
    assert read(table()).probabilities.shape == (S, A, 90)


def test_a_csv_file_with_a_wide_row(tmp_path):
    lines = [f"{state},go,{state},1,{state}" for state in range(50)]
    lines += [f"0,jump,{state},0.02,-1" for state in range(50)]
    path = tmp_path / "model.csv"
    path.write_text("\n".join(["state,action,next_state,probability,reward", *lines]))
    model = jaxplan.read_csv(path)
    assert model.num_outcomes == 1
    assert jaxplan.q_values(model, np.arange(50), 1)[0, 1] == pytest.approx(23.5)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, -1e-9, "neither negative"),
        (0, np.nan, "neither negative"),
        (0, 0.001, "sum to 1; found 1.00"),
        (1, S, "next_states .* found 70"),
        (2, np.inf, "must be finite"),
        (3, 2, "done must be a mask"),
    ],
)
def test_a_fault_among_the_extra_outcomes_is_named(column, value, message):
    rows = table()
    min(rows[33][1])[column] = value
    with pytest.raises(ValueError, match=message + ".* at state 33, action 1"):
        read(rows)


def test_a_ruinous_extra_outcome_forbids_the_action():
    rows = table()
    min(rows[33][1])[2] = -np.inf
    assert np.argwhere(~np.asarray(read(rows).allowed)).tolist() == [[33, 1]]


def test_a_gradient_matches_finite_differences(x64):
    mdp = read(table())

    def total(discount, factor):
        paid = dataclasses.replace(
            mdp, extra_transition_rewards=factor * mdp.extra_transition_rewards
        )
        return jaxplan.solve(paid, discount, rtol=1e-11).values.sum()

    point, steps = np.array([0.9, 1]), 1e-6 * np.eye(2)
    expected = [(total(*(point + h)) - total(*(point - h))) / 2e-6 for h in steps]
    np.testing.assert_allclose(jax.grad(total, (0, 1))(0.9, 1.0), expected, rtol=1e-5)
