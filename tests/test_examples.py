import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

from jaxplan import examples

UP, RIGHT, DOWN, LEFT = range(4)


def random_ending(termination):
    return examples.random_mdp(jax.random.key(0), 3, 2, termination=termination)


# Each parameter, a function of it, and a value that it refuses.
PARAMETERS = {
    "quit_probability": (examples.taxi, 1.5),
    "return_probability": (examples.bakery, 0.75),
    "slip": (lambda slip: examples.gridworld(slip=slip), -0.25),
    "step_reward": (lambda reward: examples.gridworld(step_reward=reward), -np.inf),
    "goal_reward": (lambda reward: examples.gridworld(goal_reward=reward), np.nan),
    "termination": (random_ending, 2.0),
}


def assert_same_arrays(found, expected):
    for name, array in expected.arrays.items():
        np.testing.assert_allclose(found.arrays[name], array, atol=1e-6)


def test_importing_starts_no_back_end_and_changes_no_setting():
    # With a platform that does not exist, starting any back end raises.
    script = (
        "import jax; jax.config.update('jax_platforms', 'absent')\n"
        "before = dict(jax.config.values)\n"
        "import jaxplan.examples\n"
        "print(before.items() <= jax.config.values.items())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "True\n", result.stderr


@pytest.mark.parametrize("name", ["taxi", "bakery", "overtime", "gridworld"])
def test_named_examples_are_single_models(name, precision):
    mdp = examples.BY_NAME[name]()
    assert (mdp.batch_shape, mdp.rewards.dtype, mdp.valid) == ((), precision, None)
    assert len(mdp.action_names) == mdp.num_actions


@pytest.mark.parametrize("name", PARAMETERS)
class TestParameters:
    def test_are_batch_axes(self, name, precision):
        build, _ = PARAMETERS[name]
        batch = build([[0, 0.1, 0.2], [0.3, 0.4, 0.5]])
        assert batch.batch_shape == (2, 3)
        assert_same_arrays(batch[1, 1], build(0.4))

    def test_bad_concrete_values_are_named(self, name):
        build, bad = PARAMETERS[name]
        with pytest.raises(ValueError, match=f"^{name} must .* found {bad} at member 1$"):
            build([0.25, bad])

    @pytest.mark.parametrize("mapped", [False, True], ids=["jit", "vmap"])
    def test_bad_traced_values_flag_their_member(self, name, mapped):
        build, bad = PARAMETERS[name]
        chex.clear_trace_counter()
        traced_once = chex.assert_max_traces(build, 1)
        compiled = jax.jit(jax.vmap(traced_once) if mapped else traced_once)
        assert compiled(np.array([0.0, 0.5])).valid.all()
        batch = compiled(np.array([bad, 0.25]))
        np.testing.assert_array_equal(batch.valid, [False, True])
        assert_same_arrays(batch[1], build(0.25))


def test_quitting_scales_the_taxis_rows():
    mdp = examples.taxi([0, 0.1, 1])
    np.testing.assert_allclose(mdp.probabilities[1], 0.9 * mdp.probabilities[0], rtol=1e-6)
    np.testing.assert_allclose(mdp.termination[:, 0, 0], [0, 0.1, 1])
    assert mdp.rewards.shape == (3, 2)


def test_parameters_are_differentiable():
    assert jax.grad(lambda chance: examples.bakery(chance).termination[1, 0])(0.3) == -1


class TestGridworld:
    def test_the_default_maze_takes_14_moves_and_pays_at_the_goal(self):
        mdp = examples.gridworld()
        successors, paid = np.asarray(mdp.next_states[..., 0]), mdp.transition_rewards[..., 0]
        reached, moves = np.flatnonzero(mdp.initial), 0
        assert reached.tolist() == [2 * 9]
        while 8 not in reached and moves < mdp.num_states:
            reached, moves = np.unique(successors[reached]), moves + 1
        assert moves == 14
        np.testing.assert_array_equal(paid, successors == 8)
        assert not mdp.rewards.any()
        assert (~mdp.terminal).sum() == 46

    def test_moves_slip_sideways_and_stop_at_walls_and_edges(self):
        mdp = examples.gridworld(".#.\n.S.\n..G", slip=0.2, step_reward=-1, goal_reward=10)
        dense = mdp.to_dense()
        for state, action, expected in [
            (4, UP, {4: 0.8, 3: 0.1, 5: 0.1}),
            (4, RIGHT, {5: 0.8, 4: 0.1, 7: 0.1}),
            (3, LEFT, {3: 0.8, 0: 0.1, 6: 0.1}),
            (5, DOWN, {8: 0.8, 5: 0.1, 4: 0.1}),
            (2, UP, {2: 1}),
        ]:
            row = [expected.get(cell, 0) for cell in range(9)]
            np.testing.assert_allclose(dense.probabilities[state, action], row, rtol=1e-6)
        np.testing.assert_allclose(dense.rewards[5], [-1, 0, 7, 0], atol=1e-6)
        assert np.flatnonzero(mdp.terminal).tolist() == [1, 8]

    def test_indentation_and_line_endings_are_ignored(self):
        mdp = examples.gridworld("\r\n    S.G  \r\n\tG.S\r\n\r\n")
        assert_same_arrays(mdp, examples.gridworld("S.G\nG.S"))
        np.testing.assert_array_equal(mdp.initial, [0.5, 0, 0, 0, 0, 0.5])

    def test_slips_share_everything_but_the_probabilities(self):
        axes = examples.gridworld(slip=np.linspace(0, 1, 100)).vmap_axes
        assert axes.arrays == {"probabilities": 0}

    def test_parameters_must_broadcast(self):
        with pytest.raises(ValueError, match=r"slip \[2\], goal_reward \[3\]"):
            examples.gridworld(slip=[0, 0.1], goal_reward=[1, 2, 3])

    def test_a_million_cells(self):
        mdp = examples.gridworld("\n".join(["S" + "." * 998 + "G"] * 1000))
        assert mdp.next_states.shape == (1_000_000, 4, 1)
        assert mdp.next_states[500_500, :, 0].tolist() == [499_500, 500_501, 501_500, 500_499]

    @pytest.mark.parametrize(
        ("text_map", "message"),
        [
            ("\nS..\n...\n.G", "line 4 has 2 cells, line 2 has 3"),
            ("...\n..G", "no start 'S' from line 1 to line 2"),
            ("S..\n.벽G", "found '벽' at line 2, cell 2"),
            (" \n", "text_map is empty"),
            (["S.G"], "must be a string; found list"),
        ],
    )
    def test_bad_maps(self, text_map, message):
        with pytest.raises(ValueError, match=message):
            examples.gridworld(text_map)


class TestRandomMdp:
    @pytest.mark.parametrize("num_outcomes", [None, 2])
    def test_a_member_depends_only_on_its_key(self, num_outcomes, precision):
        keys = jax.random.split(jax.random.key(0), (2, 3))
        batch = examples.random_mdp(keys, 3, 2, num_outcomes=num_outcomes)
        assert batch.probabilities.shape == (2, 3, 3, 2, num_outcomes or 3)
        assert batch.probabilities.dtype == precision
        assert (batch.next_states is None) == (num_outcomes is None)
        assert len(np.unique(batch.rewards)) == batch.rewards.size
        for key in (keys[1, 2], jax.random.key_data(keys[1, 2])):
            assert_same_arrays(
                batch[1, 2], examples.random_mdp(key, 3, 2, num_outcomes=num_outcomes)
            )

    def test_draws_follow_the_stated_distributions(self):
        mdp = examples.random_mdp(jax.random.key(0), 10_000, 2, num_outcomes=2)
        first_share, successor = mdp.probabilities[..., 0], mdp.next_states / mdp.num_states
        for draws, mean in [
            (mdp.rewards, 0),
            (mdp.rewards**2, 1),
            (first_share**2, 1 / 3),
            (successor**2, 1 / 3),
        ]:
            assert abs(draws.mean() - mean) < 5 * draws.std() / np.sqrt(draws.size)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"key": 0}, "key must come from jax.random.key"),
            ({"num_states": 0}, "num_states must be a positive integer.* found 0"),
            ({"num_actions": 2.5}, "num_actions must .* found 2.5"),
            ({"num_outcomes": 0}, "num_outcomes must .* found 0"),
        ],
    )
    def test_bad_arguments(self, change, message):
        arguments = {"key": jax.random.key(0), "num_states": 3, "num_actions": 2}
        with pytest.raises(ValueError, match=message):
            examples.random_mdp(**arguments | change)
