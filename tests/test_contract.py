"""What every exact entry point promises: broadcasting, jit, vmap, and clear errors."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan
from jaxplan import MDP, Status

POLICY = np.array([1, 0, 1])
VALUES = np.array([3.0, -1.0, 2.0])
ENTRY_POINTS = {
    "solve": jaxplan.solve,
    "value_iteration": lambda m, d: jaxplan.value_iteration(m, d, record=2),
    "policy_iteration": lambda m, d: jaxplan.policy_iteration(
        m, d, initial_policy=POLICY, record=2
    ),
    "modified": lambda m, d: jaxplan.modified_policy_iteration(m, d, sweeps=3, record=2),
    "evaluate_policy": lambda m, d: jaxplan.evaluate_policy(m, POLICY, d),
    "soft_solve": lambda m, d: jaxplan.soft_solve(m, d, 0.5),
    "backward_induction": lambda m, d: jaxplan.backward_induction(m, 4, d),
    "q_values": lambda m, d: jaxplan.q_values(m, VALUES, d),
    "bellman_residual": lambda m, d: jaxplan.bellman_residual(m, VALUES, d, policy=POLICY),
    "expected_visits": lambda m, d: jaxplan.expected_visits(m, POLICY, d),
}
every_entry_point = pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def models(*batch, states=3):
    keys = jax.random.split(jax.random.key(0), batch) if batch else jax.random.key(0)
    return jaxplan.examples.random_mdp(keys, states, 2)


def answers(result):
    """The fields that must not depend on how the call was made."""
    fields = vars(result) if hasattr(result, "status") else {"values": result}
    kept = ("values", "policy", "status", "history", "policy_history")
    return {name: fields[name] for name in kept if fields.get(name) is not None}


def assert_same(first, second):
    chex.assert_trees_all_close(first, second, rtol=3e-4, atol=1e-3)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, second)


@every_entry_point
def test_batches_agree_with_members_and_with_nested_vmap_under_jit(call):
    mdp, discounts = models(2), np.array([0.5, 0.9, 0.99], np.float32)
    whole = answers(call(mdp, discounts[:, None]))
    assert_same(jax.tree.map(lambda a: a[2, 1], whole), answers(call(mdp[1], 0.99)))

    chex.clear_trace_counter()
    inner = jax.vmap(chex.assert_max_traces(lambda m, d: call(m, d), 1), (0, None))
    nested = jax.jit(jax.vmap(inner, (None, 0)))
    assert_same(answers(nested(mdp, discounts)), whole)

    # A traced member that is invalid is blanked, and leaves the others as they were.
    spoilt = answers(nested(mdp, np.array([1.01, 0.9, np.nan], np.float32)))
    assert_same(*(jax.tree.map(lambda a: a[1], tree) for tree in (spoilt, whole)))
    for name, array in spoilt.items():
        blank = {"status": Status.INVALID, "policy": -1, "policy_history": -1}.get(name, np.nan)
        blank = np.nan if array.dtype.kind == "f" else blank
        np.testing.assert_array_equal(array[::2], blank, name)


@every_entry_point
def test_the_precision_is_the_models(call):
    single = models()
    with jax.enable_x64(True):
        assert answers(call(models(), 0.9))["values"].dtype == np.float64
        assert answers(call(single, 0.9))["values"].dtype == np.float32


@every_entry_point
def test_an_empty_batch_gives_empty_results(call):
    assert all(len(array) == 0 for array in answers(call(models(), np.zeros(0))).values())


def test_new_numbers_do_not_recompile(caplog):
    jaxplan.solve(models(), 0.9)
    other = jaxplan.examples.random_mdp(jax.random.key(1), 3, 2)
    with jax.log_compiles():
        jaxplan.solve(other, np.float32(0.8), rtol=1e-3, atol=1)
        assert not caplog.records
        jaxplan.solve(other, [0.1] * 11)
        assert caplog.records


def test_eager_vmap_and_constants_under_jit():
    mdp = models(2)
    expected = answers(jaxplan.solve(mdp, 0.9))
    assert_same(answers(jax.vmap(jaxplan.solve, (0, None))(mdp, 0.9)), expected)
    assert_same(answers(jax.jit(lambda: jaxplan.solve(mdp, 0.9))()), expected)


def test_a_model_built_from_bad_traced_input_is_invalid_alone():
    def solve(stay):
        table = jnp.array([[[stay, 0.5]], [[0.0, 1.0]]])
        return jaxplan.solve(MDP.from_dense(table, jnp.array([[1.0], [2.0]])), 0.5)

    solution = jax.vmap(solve)(jnp.array([0.5, 0.8, jnp.nan]))
    assert solution.status.tolist() == [Status.CONVERGED, Status.INVALID, Status.INVALID]
    np.testing.assert_allclose(solution.values, [[8 / 3, 4], [np.nan] * 2, [np.nan] * 2], 1e-4)
    with pytest.raises(RuntimeError, match="INVALID at member 1, member 2"):
        solution.check()


@pytest.mark.parametrize("shape", [(5, 1), (1, 5)])
def test_chunks_that_share_a_table_keep_their_places(shape, x64):
    mdp = models(*shape, states=13)
    discounts = np.linspace(0.1, 0.99, 67).reshape([67 if size == 1 else 1 for size in shape])
    solution = jaxplan.solve(mdp, discounts)
    residual = np.einsum("...sat,...t->...sa", mdp.probabilities, solution.values)
    residual = (mdp.rewards + discounts[..., None, None] * residual).max(-1) - solution.values
    assert abs(residual).max() < 1e-4


def test_threads_put_a_few_hard_members_back_in_place():
    rewards = np.random.default_rng(0).uniform(1, 2, (5000, 3, 2))
    hard = [0, 1234, 4999]
    rewards[hard, 2] = -1e9
    stay = np.broadcast_to(np.eye(3)[:, None], (3, 2, 3))
    solution = jaxplan.solve(MDP.from_dense(stay, rewards), 0.5)
    solution.check()
    np.testing.assert_allclose(solution.values, 2 * rewards.max(-1), 1e-4)


def test_what_members_share_is_not_copied():
    mdp = models(states=300)
    compiled = jax.jit(jax.vmap(lambda d: jaxplan.solve(mdp, d, rtol=1e-3).policy))
    memory = compiled.lower(jnp.zeros(200)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * mdp.probabilities.nbytes


def test_a_planner_without_a_derivative_refuses_to_be_differentiated():
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(lambda discount: jaxplan.expected_visits(models(), POLICY, discount)[0])(0.9)


def test_importing_starts_no_back_end():
    # The number of devices can only be set before a back end starts.
    code = "import jax, jaxplan; jax.config.update('jax_num_cpu_devices', 3)\n"
    code += "assert len(jax.devices('cpu')) == 3 and not jax.config.jax_enable_x64"
    subprocess.run([sys.executable, "-c", code], check=True)


def restricted():
    return MDP.from_dense(np.full((3, 2, 3), 1 / 3), [[0, 1], [-np.inf, 1], [1, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jaxplan.solve(m, 1.01), "discount must be from 0 to 1; found 1.01"),
        (lambda m: jaxplan.solve(m, 1 + 1e-9), "discount must be from 0 to 1"),
        (lambda m: jaxplan.solve(m, [0.5, np.nan]), "discount.*nan at member 1"),
        (lambda m: jaxplan.solve(m, "high"), "discount must hold real numbers"),
        (lambda m: jaxplan.solve(m, 0.9, rtol=-1), "rtol must be finite and not negative"),
        (lambda m: jaxplan.solve(m, [0.5, 0.9], atol=[0] * 3), r"discount \[2\], atol \[3\]"),
        (lambda m: jaxplan.solve(m, 0.9, initial_values=[0, np.inf, 0]), "inf at state 1"),
        (lambda m: jaxplan.solve(m.probabilities, 0.9), "mdp must be a jaxplan.MDP"),
        (lambda m: jaxplan.value_iteration(m, 0.9, max_iterations=2.5), "max_iterations.*2.5"),
        (lambda m: jaxplan.value_iteration(m, 0.9, record=-1), "record must be from 0"),
        (lambda m: jaxplan.modified_policy_iteration(m, 0.9, sweeps=0), "sweeps.*at least 1"),
        (lambda m: jaxplan.evaluate_policy(m, [0, 1, 2], 0.9), "0 to 1; found 2 at state 2"),
        (lambda m: jaxplan.evaluate_policy(m, [0, 0, 0], 0.9), "not allowed; found 0 at state 1"),
        (lambda m: jaxplan.evaluate_policy(m, [0.0, 1.0, 1.0], 0.9), "must be integers"),
        (lambda m: jaxplan.evaluate_policy(m, np.ones((3, 2)), 0.9), "sum to 1; found 2.0"),
        (lambda m: jaxplan.evaluate_policy(m, np.ones((3, 2)) / 2, 0.9), "state 1, action 0"),
        (
            lambda m: jaxplan.policy_iteration(m, 0.9, initial_policy=[1, 1]),
            "initial_policy.*shape",
        ),
        (lambda m: jaxplan.evaluate_policy(m, np.ones((4, 3, 2)), [0, 1]), r"policy \[4\]"),
        (lambda m: jaxplan.backward_induction(m, 2.5), "horizon must be one integer"),
        (lambda m: jaxplan.backward_induction(m, 2, terminal_values=np.nan), "not be NaN"),
        (lambda m: jaxplan.q_values(m, [1, 2], 0.9), r"values must have shape \[..., 3\]"),
        (lambda m: jaxplan.expected_visits(m, [1, 1, 1], 0.9, start=3), "start.*found 3"),
        (lambda m: jaxplan.greedy_policy([[0, np.nan]]), "NaN; found nan at state 0, action 1"),
        (lambda m: jaxplan.greedy_policy([[0, 1]], incumbent=[2]), "incumbent.*found 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(restricted())
