import pickle
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxplan import MDP, examples, stack

pytestmark = pytest.mark.usefixtures("precision")

S, A, K = 4, 2, 3
NAMES = {"state_names": ["a", "b", "c", "d"], "action_names": ["stay", "go"]}


def dense_arrays(*batch, states=S, actions=A):
    rng = np.random.default_rng([states, actions])
    return {
        "transitions": rng.dirichlet(np.ones(states), (*batch, states, actions)),
        "rewards": rng.normal(size=(*batch, states, actions)),
    }


def sparse_arrays(*batch, states=S, actions=A, outcomes=K):
    rng = np.random.default_rng([states, actions, outcomes])
    shape = (*batch, states, actions, outcomes)
    return {
        "next_states": rng.integers(states, size=shape),
        "probabilities": rng.dirichlet(np.ones(outcomes), shape[:-1]),
        "rewards": rng.normal(size=shape[:-1]),
        "transition_rewards": rng.normal(size=shape),
        "done": rng.random(shape) < 0.2,
    }


def every_array(*batch):
    """Arguments for `from_sparse` that leave out nothing."""
    arrays = sparse_arrays(*batch)
    arrays["probabilities"] *= 0.75
    return arrays | {
        "termination": np.full((*batch, S, A), 0.25),
        "terminal": np.zeros((*batch, S), bool),
        "allowed": np.ones((*batch, S, A), bool),
        "initial": np.full((*batch, S), 1 / S),
    }


def pair_arrays():
    """QuantEcon's two-state example, whose values at discount 0.95 are -60/7 and -20."""
    return {
        "states": [1, 0, 0],
        "actions": [0, 0, 1],
        "transitions": np.array([[0.0, 1.0], [0.5, 0.5], [0.0, 1.0]]),
        "rewards": [-1, 5, 10],
    }


def from_table(table):
    return MDP.from_gymnasium(SimpleNamespace(P=table))


def optimal_values(mdp, discount=0.9):
    """Value iteration in NumPy on the stored fields of a single model."""
    stored = {name: np.asarray(array) for name, array in mdp.arrays.items()}
    successors = stored.get("next_states", np.arange(mdp.num_states))
    values = np.zeros(mdp.num_states)
    for _ in range(int(np.log(1e-9) / np.log(discount))):
        future = np.where(stored.get("done", False), 0, discount * values[successors])
        paid = stored["probabilities"] * (stored.get("transition_rewards", 0) + future)
        q = np.where(stored.get("allowed", True), stored["rewards"] + paid.sum(-1), -np.inf)
        values = np.where(stored.get("terminal", False), 0, q.max(-1))
    return values


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def assert_same_model(found, expected):
    assert found.batch_shape == expected.batch_shape
    for name, array in expected.arrays.items():
        assert_close(*np.broadcast_arrays(found.arrays[name], array))


def stored_shapes(mdp):
    return {name: array.shape for name, array in mdp.arrays.items()}


class TestFromDense:
    def test_stores_the_arrays_in_the_working_precision(self, precision):
        arrays = dense_arrays()
        mdp = MDP.from_dense(**arrays, **NAMES)
        assert (mdp.num_states, mdp.num_actions, mdp.batch_shape) == (S, A, ())
        assert {name: array.dtype for name, array in mdp.arrays.items()} == {
            "probabilities": precision,
            "rewards": precision,
        }
        assert_close(mdp.probabilities, arrays["transitions"])
        assert_close(mdp.rewards, arrays["rewards"])
        assert mdp.action_names == ("stay", "go")
        assert repr(mdp) == f"MDP(4 states, 2 actions, dense, batch_shape=(), {precision.__name__})"

    @pytest.mark.parametrize("actions", [A, S])
    @pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist])
    def test_layouts_agree(self, actions, convert):
        table, rewards = dense_arrays(5, actions=actions).values()
        paid = table**2
        swapped = MDP.from_dense(
            convert(table.swapaxes(1, 2)),
            rewards,
            transition_rewards=convert(paid.swapaxes(1, 2)),
            layout="ass",
        )
        assert_same_model(swapped, MDP.from_dense(table, rewards, transition_rewards=paid))

    def test_takes_lists_of_integers_and_no_rewards(self):
        mdp = MDP.from_dense([[[0, 1]], [[0, 1]]], terminal=[0, 1], initial=[1, 0])
        np.testing.assert_array_equal(mdp.rewards, [[0], [0]])
        assert mdp.terminal.dtype == bool

    def test_rows_typed_to_six_digits_are_renormalised(self, precision):
        mdp = MDP.from_dense(np.full((3, 1, 3), 0.333333), 1.0)
        assert mdp.termination is None
        np.testing.assert_allclose(mdp.probabilities, 1 / 3, rtol=2 * np.finfo(precision).eps)

    def test_termination_is_renormalised_with_its_row(self, precision):
        mdp = MDP.from_dense([[[0.89995]]], termination=0.1)
        total = mdp.probabilities.sum() + mdp.termination.sum()
        assert abs(total - 1) <= 2 * np.finfo(precision).eps
        np.testing.assert_allclose(mdp.termination, 0.1 / 0.99995, rtol=1e-6)

    def test_a_tiny_termination_is_kept(self):
        mdp = MDP.from_dense([[[1 - 1e-12]]], termination=1e-12)
        np.testing.assert_allclose(mdp.termination, 1e-12, rtol=1e-6)

    def test_a_reward_of_minus_infinity_forbids(self):
        rewards = [[-np.inf, 1], [2, 3]]
        paid = np.zeros((2, 2, 2))
        paid[1, 0, 0] = paid[1, 1, 1] = -np.inf
        mdp = MDP.from_dense(np.tile([0, 1], (2, 2, 1)), rewards, transition_rewards=paid)
        np.testing.assert_array_equal(mdp.allowed, [[False, True], [True, False]])
        assert_close(optimal_values(mdp), [19, 20])

    def test_survives_pickling(self):
        mdp = MDP.from_dense(**dense_arrays(2), **NAMES)
        copy = pickle.loads(pickle.dumps(mdp))
        assert_same_model(copy, mdp)
        assert copy.state_names == mdp.state_names


class TestFromSparse:
    def test_repeated_successors_add_up(self):
        mdp = MDP.from_sparse([[[1, 0, 1]], [[1, 1, 1]]], [[[0.2, 0.5, 0.3]], [[0.5, 0.5, 0]]])
        assert mdp.next_states.dtype == np.int32
        assert_close(mdp.to_dense().probabilities[:, 0], [[0.5, 0.5], [0, 1]])

    @pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
    def test_successors_may_have_any_numeric_type(self, dtype):
        successors = (np.arange(300) % 256).reshape(-1, 1, 1)
        mdp = MDP.from_sparse(successors.astype(dtype), np.ones((300, 1, 1)))
        np.testing.assert_array_equal(mdp.next_states, successors)

    def test_to_dense_keeps_values_and_row_sums(self):
        mdp = MDP.from_sparse(**every_array(), **NAMES)
        dense = mdp.to_dense()
        assert dense.next_states is None and dense.state_names == mdp.state_names
        assert dense.to_dense() is dense
        assert_close(dense.probabilities.sum(-1) + dense.termination, 1)
        assert_close(optimal_values(dense), optimal_values(mdp))

    def test_to_dense_broadcasts_under_jit(self):
        arrays = sparse_arrays(3) | {"next_states": sparse_arrays()["next_states"]}
        mdp = MDP.from_sparse(**arrays)
        assert_same_model(jax.jit(MDP.to_dense)(mdp)[2], mdp[2].to_dense())


class TestFromPairs:
    @pytest.mark.parametrize(
        "kind",
        [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.lil_array],
    )
    def test_known_values(self, kind):
        arrays = pair_arrays()
        mdp = MDP.from_pairs(**arrays | {"transitions": kind(arrays["transitions"])})
        assert (mdp.next_states is None) == (kind is np.asarray)
        np.testing.assert_array_equal(mdp.allowed, [[True, True], [True, False]])
        assert_close(optimal_values(mdp, 0.95), [-60 / 7, -20])

    def test_a_sparse_table_stays_sparse(self):
        states = np.arange(100_000)
        mdp = MDP.from_pairs(states, 0 * states, scipy.sparse.eye_array(len(states)), states)
        np.testing.assert_array_equal(mdp.next_states, states.reshape(-1, 1, 1))

    @pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"actions": [0, 1, 1]}, "only once at state 0, action 1, which is repeated"),
            ({"states": [2, 0, 0]}, "states must .* 0 to 1; found 2 at pair 0"),
            ({"actions": [0, 0, -1]}, "actions must .* found -1 at pair 2"),
            ({"actions": [0, 0, 2**28 - 1]}, "past the limit"),
            ({"states": [0, 0, 0], "actions": [0, 1, 2]}, "no action at state 1"),
            ({"rewards": [1, 2]}, r"rewards must .* 3 rows .* found shape \[2\]"),
            ({"rewards": [1, 2, np.nan]}, "rewards must .* found nan at state 0, action 1"),
            (
                {"transitions": [[0, 1], [0.5, 0.5], [0, 0]]},
                "transitions must sum to 1; found 0.0 at state 0, action 1",
            ),
        ],
    )
    def test_bad_input(self, kind, change, message):
        arrays = pair_arrays() | change
        with pytest.raises(ValueError, match=message):
            MDP.from_pairs(**arrays | {"transitions": kind(np.array(arrays["transitions"]))})


class TestFromGymnasium:
    def test_the_end_belongs_to_the_outcome(self):
        mdp = from_table({0: {0: [(1, 1, 10, True)]}, 1: {0: [(1, 0, -1, False)]}})
        assert_close(optimal_values(mdp), [10, 8])

    def test_a_repeated_successor_keeps_each_reward_and_end(self):
        mdp = from_table([[[(1 / 3, 0, -1, False), (1 / 3, 0, -7, False), (1 / 3, 0, 2, True)]]])
        assert_close(optimal_values(mdp), [-5])

    def test_actions_left_out_are_forbidden(self):
        mdp = from_table({1: {1: [(1, 0, 0, False)]}, 0: {0: [(1, 1, 0, False)], 1: []}})
        np.testing.assert_array_equal(mdp.allowed, [[True, False], [False, True]])

    @pytest.mark.parametrize(
        ("prefix", "options"),
        [
            ("FrozenLake8x8", {}),
            ("Taxi", {"is_rainy": True}),
            ("CliffWalking", {"is_slippery": True}),
        ],
    )
    def test_real_environments(self, prefix, options):
        env = gymnasium.make(
            max(i for i in gymnasium.registry if i.startswith(f"{prefix}-")), **options
        )
        mdp = MDP.from_gymnasium(env)
        assert (mdp.num_states, mdp.num_actions) == (env.observation_space.n, env.action_space.n)
        assert_close(mdp.initial, env.unwrapped.initial_state_distrib)
        values = optimal_values(mdp)
        for state, choices in env.unwrapped.P.items():
            backup = max(
                sum(p * (reward + (not done) * 0.9 * values[to]) for p, to, reward, done in row)
                for row in choices.values()
            )
            assert backup == pytest.approx(values[state], abs=1e-4)

    @pytest.mark.parametrize(
        ("table", "message"),
        [
            ({}, "lists no transitions"),
            ({0: {0: [(1, 0, 0)]}}, r"env.P\[0\]\[0\] must list .* found \(1, 0, 0\)"),
            ({0: {0: (1, 0, 0, False)}}, r"env.P\[0\]\[0\] must list"),
            ({0: {0: [(1, 1, 0, False)]}}, "next_states .* found 1 at state 0, action 0"),
            ({0: {0: [(0.5, 0, 0, False)]}}, "env.P must sum to 1; found 0.5 at state 0"),
            ({1: {0: [(1, 0, 0, False)]}}, "the states of env.P .* found 1"),
        ],
    )
    def test_bad_tables(self, table, message):
        with pytest.raises(ValueError, match=message):
            from_table(table)

    def test_environments_without_a_full_table(self):
        with pytest.raises(ValueError, match="CartPoleEnv lacks the attribute P"):
            MDP.from_gymnasium(gymnasium.make("CartPole-v1"))
        with pytest.raises(ValueError, match="fickle passenger"):
            MDP.from_gymnasium(gymnasium.envs.toy_text.TaxiEnv(fickle_passenger=True))


BAD_ENTRIES = [
    ("probabilities", (2, 1), [0.5, 0.247, 0], r"plus termination must sum to 1; found 0\.997\d*"),
    ("probabilities", (2, 1), [0.5, 0.5, 0.05], r"plus termination must sum to 1; found 1\.3\d*"),
    ("probabilities", (2, 1), [1, -0.25, 0], r"must .* found -0\.25"),
    ("probabilities", (2, 1, 0), np.nan, "must .* found nan"),
    ("probabilities", (2, 1, 0), np.inf, "plus termination must sum to 1; found inf"),
    ("next_states", (2, 1, 0), S, "must .* from 0 to 3; found 4"),
    ("next_states", (2, 1, 0), -1, "must .* from 0 to 3; found -1"),
    ("rewards", (2, 1), np.nan, "must be finite .* found nan"),
    ("rewards", (2, 1), np.inf, "must be finite .* found inf"),
    ("transition_rewards", (2, 1, 0), np.nan, "must be finite .* found nan"),
    ("termination", (2, 1), -0.5, r"must be from 0 to 1; found -0\.5"),
    ("termination", (2, 1), np.nan, "must be from 0 to 1; found nan"),
]


def with_bad_member(name, index, value):
    arrays = every_array(3)
    arrays[name][1][index] = value
    return arrays


@jax.jit
def build_under_jit(arrays):
    return MDP.from_sparse(**arrays)


@jax.jit
@jax.vmap
def build_under_vmap(arrays):
    return MDP.from_sparse(**arrays)


def assert_safe_to_compute_with(mdp):
    assert all(np.isfinite(array).all() for array in map(np.asarray, mdp.arrays.values()))
    assert np.isin(mdp.next_states, np.arange(S)).all()


@pytest.mark.parametrize(("name", "index", "value", "problem"), BAD_ENTRIES)
class TestBadEntries:
    def test_the_error_names_argument_value_and_place(self, name, index, value, problem):
        message = f"^{name} {problem} at member 1, state 'c', action 'go'"
        with pytest.raises(ValueError, match=message):
            MDP.from_sparse(**with_bad_member(name, index, value), **NAMES)

    @pytest.mark.parametrize("build", [build_under_jit, build_under_vmap])
    def test_traced_input_flags_only_its_member(self, build, name, index, value, problem):
        mdp = build(with_bad_member(name, index, value))
        np.testing.assert_array_equal(mdp.valid, [True, False, True])
        assert_safe_to_compute_with(mdp)
        assert_same_model(mdp[::2], MDP.from_sparse(**every_array(3))[::2])

    @pytest.mark.parametrize("mask", ["allowed", "terminal", "rewards"])
    def test_unused_rows_may_hold_anything(self, mask, name, index, value, problem):
        arrays, clean = with_bad_member(name, index, value), every_array(3)
        for each in (arrays, clean):
            place = (1, 2) if mask == "terminal" else (1, 2, 1)
            each[mask][place] = {"allowed": False, "terminal": True, "rewards": -np.inf}[mask]
        expected = optimal_values(MDP.from_sparse(**clean)[1])
        for mdp in (MDP.from_sparse(**arrays), build_under_jit(arrays)):
            assert mdp.valid is None or mdp.valid.all()
            assert_safe_to_compute_with(mdp)
            assert_close(optimal_values(mdp[1]), expected)


class TestBadModels:
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"transitions": np.eye(S)}, r"\[\.\.\., S, A, S\]; found \[4, 4\]"),
            ({"transitions": np.ones((A, S, S))}, "which fits layout='ass'"),
            ({"transitions": np.ones((S, 0, S))}, "none of them empty"),
            ({"transitions": [[[1]], [[0.5, 0.5]]]}, "transitions is not a rectangular array"),
            ({"transitions": np.full((S, A, S), 0.24925)}, r"0\.997\d* at state 0, action 0$"),
            ({"layout": "ass"}, "which fits layout='sas'"),
            ({"layout": "ssa"}, "layout must be .* found 'ssa'"),
            ({"rewards": np.ones((A, S))}, r"rewards must have shape \[\.\.\., 4, 2\]"),
            ({"rewards": np.ones(S)}, r"rewards must have shape .* found \[4\]"),
            ({"rewards": np.ones((S, A, S))}, "as transition_rewards"),
            ({"rewards": "high"}, "rewards must hold real numbers"),
            ({"rewards": 1j}, "rewards must hold real numbers"),
            ({"rewards": [[0], [0], [-np.inf], [0]]}, "leave no action at state 2"),
            ({"allowed": np.arange(S * A).reshape(S, A) < 6}, "leave no action at state 3"),
            ({"terminal": [3]}, r"terminal must have shape \[\.\.\., 4\]"),
            ({"terminal": [0, 1, 2, 3]}, "terminal must be a mask .* found 2 at state 2"),
            ({"termination": 0.1}, "transitions plus termination must sum to 1; found 1.1"),
            ({"initial": [1, 1, 0, 0]}, "initial must sum to 1; found 2.0"),
            ({"initial": [2, -1, 0, 0]}, "initial must .* found -1.0 at state 1"),
            ({"state_names": ["a"]}, "state_names must have 4 entries; found 1"),
            ({"action_names": ["go", "go"]}, "action_names repeats 'go'"),
            ({"action_names": [[0], [1]]}, "action_names must hold strings, numbers or tuples"),
            (
                {"rewards": np.ones((3, S, A)), "terminal": np.zeros((5, S), bool)},
                r"do not broadcast: rewards \[3\], terminal \[5\]",
            ),
        ],
    )
    def test_message(self, change, message):
        with pytest.raises(ValueError, match=message):
            MDP.from_dense(**dense_arrays() | change)

    def test_one_transposed_member_is_pointed_out(self):
        table = dense_arrays(2, 3)["transitions"]
        table[1, 2] = table[1, 2].swapaxes(0, 2).copy()
        with pytest.raises(ValueError, match=r"member \(1, 2\), .* Its columns sum to 1"):
            MDP.from_dense(table)
        with pytest.raises(ValueError, match=r"member 0, .* Its columns sum to 1"):
            MDP.from_dense(table[1, 2], allowed=np.ones((5, S, A), bool))

    @pytest.mark.parametrize("successor", [0.5, np.nan, 2**32])
    def test_successors_are_never_rounded_or_wrapped(self, successor):
        with pytest.raises(ValueError, match=f"whole numbers from 0 to 0; found {successor}"):
            MDP.from_sparse([[[successor]]], [[[1]]])

    def test_a_misspelt_keyword(self):
        with pytest.raises(TypeError, match="unexpected keyword argument 'terminals'"):
            MDP.from_dense(**dense_arrays(), terminals=np.zeros(S))

    def test_a_terminal_state_needs_no_action(self):
        mdp = MDP.from_dense([[[0, 1]], [[0, 0]]], 1.0, allowed=[[1], [0]], terminal=[0, 1])
        assert_close(optimal_values(mdp), [1, 0])


class TestTracing:
    def test_concrete_input_stays_concrete_and_raises_under_jit(self):
        def build(total):
            mdp = MDP.from_dense([[[total]]], 1.0)
            assert mdp.valid is None and np.asarray(mdp.probabilities).item() == 1

        jax.jit(lambda: build(1.0))()
        with pytest.raises(ValueError, match=r"found 0\.5"):
            jax.jit(lambda: build(0.5))()

    def test_a_state_with_no_action_flags_its_member(self):
        mdp = build_under_jit(with_bad_member("allowed", 2, False))
        np.testing.assert_array_equal(mdp.valid, [True, False, True])

    def test_long_traced_rows_are_renormalised(self, precision):
        table = dense_arrays(states=150, actions=1)["transitions"]
        mdp = jax.jit(MDP.from_dense)(table * 1.00005)
        assert mdp.valid
        np.testing.assert_allclose(mdp.probabilities, table, rtol=30 * np.finfo(precision).eps)

    def test_nested_vmap(self):
        table, rewards = dense_arrays(2, 3).values()
        rewards[1, 0, 0, 0] = np.nan
        mdp = jax.jit(jax.vmap(jax.vmap(MDP.from_dense)))(table, rewards)
        np.testing.assert_array_equal(mdp.valid, np.isfinite(rewards).all((-2, -1)))

    def test_bad_input_is_named_under_grad(self):
        def total(table, rewards):
            mdp = MDP.from_dense(table, rewards, allowed=jnp.ones((1, 1), bool))
            return (mdp.probabilities * mdp.rewards).sum()

        gradient = jax.grad(total, (0, 1))
        assert gradient(np.ones((1, 1, 1)), np.full((1, 1), 2.0))[0] == 2
        with pytest.raises(ValueError, match=r"must sum to 1; found 0\.5 at state 0"):
            gradient(np.full((1, 1, 1), 0.5), np.ones((1, 1)))

    def test_gradients_stay_finite_beside_garbage(self):
        def total(table, rewards):
            mdp = MDP.from_dense(table, rewards)
            return (mdp.probabilities * mdp.rewards[..., None]).sum()

        table, rewards = dense_arrays().values()
        table[0, 1], rewards[0, 1] = np.nan, -np.inf
        by_table, by_rewards = jax.jit(jax.grad(total, (0, 1)))(table, rewards)
        assert np.isfinite(by_table).all()
        assert_close(by_rewards, np.isfinite(rewards))


class TestStorage:
    @pytest.mark.parametrize("build", [MDP.from_dense, jax.jit(MDP.from_dense)])
    @pytest.mark.parametrize("table_batch", [(), (1,)])
    def test_a_shared_table_is_stored_once(self, build, table_batch):
        table = dense_arrays(*table_batch)["transitions"]
        mdp = build(table, dense_arrays(50)["rewards"], allowed=np.ones((50, S, A), bool))
        assert mdp.batch_shape == (50,)
        assert mdp.probabilities.shape == (S, A, S)

    def test_clean_jax_arrays_are_not_copied(self):
        arrays = {name: jnp.asarray(array) for name, array in every_array(3).items()}
        arrays["next_states"] = arrays["next_states"].astype(np.int32)
        mdp = MDP.from_sparse(**arrays)
        assert {name for name in arrays if mdp.arrays[name] is not arrays[name]} <= {"allowed"}
        table = jnp.asarray(dense_arrays()["transitions"])
        assert MDP.from_dense(table).probabilities is table

    def test_no_array_is_weakly_typed(self):
        def build(rewards):
            return MDP.from_dense(jnp.full((2, 1, 2), 0.5), rewards)

        for mdp in (build(jnp.full((2, 1), 1.0)), jax.jit(build)(1.0)):
            assert not any(array.weak_type for array in mdp.arrays.values())

    def test_the_users_arrays_are_neither_changed_nor_aliased(self):
        # At this alignment JAX would adopt a buffer without copying it.
        arrays = {}
        for name, clean in MDP.from_sparse(**every_array(64)).arrays.items():
            buffer = np.empty(clean.nbytes + 64, np.uint8)
            arrays[name] = np.ndarray(clean.shape, clean.dtype, buffer, -buffer.ctypes.data % 64)
            arrays[name][...] = clean
        arrays["rewards"][0, 0, 0] = -np.inf
        before = {name: array.copy() for name, array in arrays.items()}
        mdp = MDP.from_sparse(**arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(array, before[name])
            array[...] = array == 0
        assert_same_model(mdp, MDP.from_sparse(**before))


class TestBatchAxes:
    @pytest.fixture
    def grid(self, precision):
        """Two tables by three sets of rewards, with one start distribution."""
        table, rewards = dense_arrays(2, 1)["transitions"], dense_arrays(3)["rewards"]
        return MDP.from_dense(table, rewards, initial=np.full(S, 1 / S), **NAMES)

    @pytest.mark.parametrize(
        "index",
        [
            -1,
            (1, 2),
            np.s_[:, 1],
            np.s_[..., ::-2],
            np.s_[:, None],
            np.s_[:0],
            np.s_[[1, 1]],
            np.s_[[0, 1], [2, 0]],
            np.s_[[[0, 0], [1, 1]], [[0, 1], [0, 1]]],
            np.array([[True, False, True], [False, True, False]]),
        ],
        ids=str,
    )
    def test_indexing_follows_numpy(self, grid, index):
        whole = MDP.from_dense(
            np.broadcast_to(grid.probabilities, (2, 3, S, A, S))[self.on_batch(index, 3)],
            np.broadcast_to(grid.rewards, (2, 3, S, A))[self.on_batch(index, 2)],
        )
        assert_same_model(grid[index], whole)
        assert grid[index].state_names == grid.state_names

    @staticmethod
    def on_batch(index, rank):
        return (*np.index_exp[index], *[slice(None)] * rank)

    def test_indexing_keeps_shared_arrays_shared(self, grid):
        assert grid[0].initial is grid.initial
        assert grid[0].probabilities.shape == (S, A, S)
        assert stored_shapes(grid[:]) == stored_shapes(grid)

    def test_an_index_is_never_clamped(self, grid):
        with pytest.raises(IndexError):
            grid[2]
        with pytest.raises(IndexError, match="no batch axes"):
            grid[0, 0][0]
        picked = jax.jit(lambda columns: grid[1, columns])(np.array([2, -1, 3, -4]))
        np.testing.assert_array_equal(picked.valid, [True, True, False, False])
        assert_same_model(picked[1], grid[1, 2])

    def test_iteration(self, grid):
        assert [member.batch_shape for member in grid] == [(3,), (3,)]
        with pytest.raises(TypeError, match="no batch axis"):
            list(grid[0, 0])

    def test_vmap_axes_leave_shared_arrays_whole(self, grid):
        def over_members(function):
            return lambda mdp: jax.vmap(function, (mdp[:].vmap_axes,))(mdp[:])

        def score(mdp):
            return (mdp.probabilities[..., 0] * mdp.rewards).sum((-2, -1))

        axes = grid.vmap_axes
        assert (axes.probabilities, axes.rewards, axes.initial) == (0, None, None)
        assert_close(jax.vmap(score, (axes,))(grid), score(grid))
        assert_close(over_members(over_members(score))(grid), score(grid))

    def test_vmap_mistakes_are_explained(self, grid):
        with pytest.raises(ValueError, match="no batch axis"):
            _ = grid[0, 0].vmap_axes
        with pytest.raises(ValueError, match=r"map over mdp\[:\]"):
            jax.vmap(lambda row: row.vmap_axes, (grid.vmap_axes,))(grid)
        shared = MDP.from_dense(dense_arrays()["transitions"], dense_arrays(S)["rewards"])
        with pytest.raises(ValueError, match=r"pass in_axes=mdp\.vmap_axes"):
            jax.vmap(lambda mdp: mdp.batch_shape)(shared)


class TestStack:
    @pytest.fixture
    def models(self, precision):
        small = dense_arrays(states=2, actions=3)
        # With every reward negative, a padded action left allowed would win.
        losing = dense_arrays(states=5, actions=1) | {"rewards": -1.0}
        return [
            MDP.from_dense(**small, transition_rewards=small["transitions"]),
            MDP.from_dense(**losing, terminal=[0, 0, 0, 1, 0]),
            MDP.from_sparse(**every_array()),
            MDP.from_sparse(**sparse_arrays(states=3, outcomes=6)),
        ]

    @pytest.mark.parametrize(
        ("chosen", "shape", "sparse"),
        [
            (np.s_[:2], (2, 5, 3, 5), False),
            (np.s_[2:], (2, 4, 2, 6), True),
            (np.s_[:], (4, 5, 3, 6), True),
        ],
        ids=["dense", "sparse", "mixed"],
    )
    def test_padding_changes_no_value(self, models, chosen, shape, sparse):
        batch = stack(iter(models[chosen]))
        assert batch.probabilities.shape == shape
        assert (batch.next_states is not None) == sparse
        assert batch.allowed is None or batch.allowed.any(-1).all()
        for member, mdp in zip(batch, models[chosen], strict=True):
            padding = (0, batch.num_states - mdp.num_states)
            assert_close(optimal_values(member), np.pad(optimal_values(mdp), padding))

    def test_a_missing_start_distribution_means_state_zero(self, models):
        assert_close(stack(models[2:]).initial, [[0.25] * 4, [1, 0, 0, 0]])

    def test_equal_models_need_no_masks_and_keep_their_names(self):
        mdp = MDP.from_dense(**dense_arrays(3), **NAMES)
        assert_same_model(stack(mdp), mdp)
        assert stored_shapes(stack(mdp)) == stored_shapes(mdp)
        renamed = MDP.from_dense(**dense_arrays(), **NAMES | {"action_names": "xy"})
        batch = stack([mdp[0], renamed])
        assert (batch.state_names, batch.action_names) == (mdp.state_names, None)

    def test_batches_gain_a_first_axis_and_keep_their_flags(self):
        dense = MDP.from_dense(dense_arrays()["transitions"], dense_arrays(3)["rewards"])
        batch = stack([dense, build_under_jit(with_bad_member("rewards", 0, np.nan))])
        np.testing.assert_array_equal(batch.valid, [[True, True, True], [True, False, True]])
        assert_close(optimal_values(batch[0, 2]), optimal_values(dense[2]))

    def test_bad_input(self, models, precision):
        with pytest.raises(ValueError, match="at least one"):
            stack([])
        with pytest.raises(ValueError, match="found str at 1"):
            stack([models[0], "taxi"])
        with pytest.raises(ValueError, match="one batch shape"):
            stack([models[0], stack(models)])
        with jax.enable_x64(precision == np.float32):
            other = MDP.from_dense(**dense_arrays())
        with pytest.raises(ValueError, match="one precision"):
            stack([models[0], other])


def test_a_long_column_of_members_is_indexed_in_order():
    chances = np.linspace(0, 1, 9000)
    picked = examples.taxi(chances)[:, None]
    np.testing.assert_allclose(picked.termination[:, 0, 0, 0], chances, atol=1e-6)
