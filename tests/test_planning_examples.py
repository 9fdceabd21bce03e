"""The mazes, the racetrack and the branching tasks."""

import collections
import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxplan
from jaxplan import examples


def assert_same_model(found, expected):
    for name, array in expected.arrays.items():
        np.testing.assert_allclose(found.arrays[name], array, atol=1e-6, err_msg=name)


def shortest_path(text_map):
    mdp = examples.gridworld(text_map)
    successors, paid = np.asarray(mdp.next_states), np.asarray(mdp.transition_rewards)
    reached = np.flatnonzero(mdp.initial)
    for moves in range(1, mdp.num_states):
        if paid[reached].any():
            return moves
        reached = np.unique(successors[reached])


def test_the_changing_mazes_have_the_textbooks_paths():
    assert list(map(shortest_path, examples.BLOCKING_MAZE)) == [10, 16]
    assert list(map(shortest_path, examples.SHORTCUT_MAZE)) == [16, 10]


def test_only_a_plain_zero_slip_drops_the_sideways_outcomes():
    compact, batch = examples.gridworld(slip=0), examples.gridworld(slip=[0.0])
    assert (compact.next_states.shape, batch.next_states.shape[-1]) == ((54, 4, 1), 3)
    assert_same_model(compact.to_dense(), batch[0].to_dense())


def test_scaling_turns_cells_into_blocks():
    assert examples.scaled_maze(2, 3, "S#\n.G").split() == ["S..###", "...###", "...GGG", "...GGG"]
    assert examples.scaled_maze(1, 1).split() == examples.DYNA_MAZE.split()
    assert sum(map(examples.scaled_maze(8, 16).count, ".SG")) == 47 * 128
    with pytest.raises(ValueError, match="columns must be a positive integer"):
        examples.scaled_maze(2, 0)


class TestRandomMaze:
    SHARES = np.array([[0.0], [0.1], [0.45], [1.0]])

    @pytest.fixture(scope="class")
    @classmethod
    def keys(cls):
        return jax.random.split(jax.random.key(0), 100)

    @pytest.fixture(scope="class")
    @classmethod
    def mazes(cls, keys):
        return examples.random_maze(keys, 6, 9, wall_share=cls.SHARES)

    def test_all_open_cells_are_joined(self, mazes):
        walls = np.array(mazes.terminal).reshape(4, 100, 6, 9)
        walls[..., 0, 8] = False
        assert not walls[..., 5, 0].any()
        assert {ndimage.label(~wall)[1] for wall in walls.reshape(-1, 6, 9)} == {1}
        assert not walls[0].any()
        assert abs(walls[1].mean() - 0.1 * 52 / 54) < 5 * np.sqrt(0.09 / walls[1].size)
        assert len(np.unique(walls[2], axis=0)) == 100
        # With nothing but walls, one thin way is opened.
        assert ((~walls[3]).sum((1, 2)) <= 16).all()

    def test_is_the_gridworld_of_its_walls(self, keys, mazes, precision):
        cells = np.where(np.asarray(mazes.terminal)[2, 7].reshape(6, 9), "#", ".")
        cells[5, 0], cells[0, 8] = "SG"
        for options in ({}, {"slip": 0.2, "step_reward": -1, "goal_reward": 3}):
            maze = examples.random_maze(keys[7], 6, 9, wall_share=0.45, **options)
            assert_same_model(maze, examples.gridworld("\n".join(map("".join, cells)), **options))
            assert maze.probabilities.dtype == precision

    def test_traced_members_are_the_same_or_flagged(self, keys, mazes):
        build = jax.vmap(lambda key, share: examples.random_maze(key, 6, 9, wall_share=share))
        batch = jax.jit(build)(keys[:2], np.array([2.0, 0.45]))
        assert batch.valid.tolist() == [False, True]
        assert_same_model(batch[1], mazes[2, 1])

    def test_the_ends_can_be_placed(self, keys):
        maze = examples.random_maze(keys[0], 6, 9, wall_share=1, start=(2, 3), goal=(2, 5))
        assert np.flatnonzero(maze.initial).tolist() == [21]
        assert np.flatnonzero(~np.asarray(maze.terminal)).tolist() == [21, 22]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"height": 1, "width": 1}, "start and goal are the same cell"),
            ({"goal": (6, 0)}, r"goal must be a \(row, column\) of the 6 by 9 .* \(6, 0\)"),
            ({"start": 3}, "start must be"),
            ({"wall_share": 1.5}, "wall_share must be from 0 to 1; found 1.5"),
            ({"wall_share": [0.1, 0.2]}, r"key \[100\], wall_share \[2\]"),
        ],
    )
    def test_bad_arguments(self, keys, change, message):
        with pytest.raises(ValueError, match=message):
            examples.random_maze(keys, **{"height": 6, "width": 9} | change)


def drive(rows, row, column, down, right):
    """Where a move ends, by exact geometry: None for a crash, else the states that would do."""
    half, events = Fraction(1, 2), []
    for r, c in itertools.product(range(row - 3, row + 4), range(column - 3, column + 4)):
        kind = rows[r][c] if 0 <= r < len(rows) and 0 <= c < len(rows[0]) else "#"
        first, last = 0, 1
        for offset, speed in ((r - row, down), (c - column, right)) if kind in "#G" else ():
            edges = sorted((offset + side) / speed for side in (-half, half)) if speed else None
            enters, leaves = edges or ((1, 0) if offset else (0, 1))
            first, last = max(first, enters), min(last, leaves)
        if kind in "#G" and first <= last:
            events.append((first, kind))
    if not events:
        return row + down, column + right, down, right
    return None if min(events)[1] == "#" else "finish"


class TestRacetrack:
    TRACK = "....#.G\n......G\n..#....\n...#..#\nSS.S..."

    def test_every_transition_follows_the_rules(self, precision):
        rows = self.TRACK.split()
        mdp = examples.racetrack(self.TRACK, max_speed=2, noise=[0, 0.25])[1]
        assert (mdp.next_states.shape[1:], mdp.probabilities.dtype) == ((9, 4), precision)
        names = ["finish" if rows[n[0]][n[1]] == "G" else n for n in mdp.state_names]
        np.testing.assert_array_equal(mdp.terminal, [name == "finish" for name in names])
        starts = [names[state] for state in np.flatnonzero(mdp.initial)]
        assert starts == [(4, 0, 0, 0), (4, 1, 0, 0), (4, 3, 0, 0)]
        tables = zip(names, mdp.next_states.tolist(), mdp.probabilities.tolist(), strict=True)
        reached, ends = set(starts), {}
        for name, successors, chances in (each for each in tables if each[0] != "finish"):
            for action, change in enumerate(itertools.product((-1, 0, 1), repeat=2)):
                balance = collections.Counter()
                for push, chance in ((change, 0.75), ((0, 0), 0.25)):
                    move = (*name[:2], *(max(-2, min(2, name[2 + i] + push[i])) for i in (0, 1)))
                    end = ends[move] = ends[move] if move in ends else drive(rows, *move)
                    balance.update({end: chance} if end else dict.fromkeys(starts, chance / 3))
                reached |= set(balance)
                for state, chance in zip(successors[action], chances[action], strict=True):
                    balance[names[state]] -= chance
                assert max(map(abs, balance.values())) < 1e-6, (name, change)
        assert reached == set(names)

    def test_the_default_track_can_be_finished_from_everywhere(self):
        mdp = examples.racetrack()
        assert 3000 < mdp.num_states < 10_000
        states = np.array(mdp.state_names)
        after = states[np.asarray(mdp.next_states)]
        moving = after[..., 2:].any(-1)
        origins = after[..., :2] - after[..., 2:]
        assert (origins == states[:, None, None, :2])[moving].all()
        solution = jaxplan.solve(mdp, 1)
        solution.check()
        assert -20 < solution.values @ mdp.initial < -10

    def test_a_limit_that_cannot_be_reached_changes_nothing(self):
        straight = "S" + "." * 15 + "G"
        mdp = examples.racetrack(straight, max_speed=10**9)
        assert (0, 15, 0, 5) in mdp.state_names
        assert_same_model(mdp, examples.racetrack(straight, max_speed=6))

    def test_noise_may_be_traced(self):
        batch = jax.jit(lambda noise: examples.racetrack("S..G", noise=noise))(np.array([-1, 0.1]))
        assert batch.valid.tolist() == [False, True]
        assert_same_model(batch[1], examples.racetrack("S..G"))

    @pytest.mark.parametrize(
        ("text_map", "message"),
        [
            ("S..\n.G", "line 2 has 2 cells, line 1 has 3"),
            ("...\n..G", "no start 'S' from line 1 to line 2"),
            ("S..", "no finish 'G' that a car can reach"),
            ("S....#G", "no finish 'G' that a car can reach"),
            ("S#\n#G", "no finish 'G' that a car can reach"),
        ],
    )
    def test_bad_maps(self, text_map, message):
        with pytest.raises(ValueError, match=message):
            examples.racetrack(text_map)


class TestBranchingTask:
    def test_draws_follow_the_stated_distributions(self, precision):
        keys = jax.random.split(jax.random.key(0), 2)
        tasks = examples.branching_task(keys, 1000, 3)
        assert (tasks.batch_shape, tasks.initial) == ((2,), None)
        assert set(tasks.vmap_axes.arrays) == {"next_states", "transition_rewards"}
        assert tasks.transition_rewards.dtype == precision
        np.testing.assert_allclose(tasks.probabilities, np.full((1000, 2, 3), 0.3), rtol=1e-6)
        np.testing.assert_allclose(tasks.termination, 0.1, rtol=1e-6)
        paid, successors = np.asarray(tasks.transition_rewards), np.asarray(tasks.next_states)
        for draws, mean in [(paid, 0), (paid**2, 1), (successors, 499.5)]:
            assert abs(draws.mean() - mean) < 5 * draws.std() / np.sqrt(draws.size)

    def test_a_member_depends_only_on_its_key(self):
        keys = jax.random.split(jax.random.key(0), 2)
        build = jax.jit(lambda key, end: examples.branching_task(key, 1000, 3, termination=end))
        batch = build(keys, np.array([2.0, 0.1]))
        assert batch.valid.tolist() == [False, True]
        assert_same_model(batch[1], examples.branching_task(keys[1], 1000, 3))

    def test_branching_must_be_a_size(self):
        with pytest.raises(ValueError, match="branching must be a positive integer"):
            examples.branching_task(jax.random.key(0), 10, 0)
