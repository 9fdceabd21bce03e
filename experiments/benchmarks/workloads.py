"""The batches that the benchmarks solve. `size` and `batch` multiply states and members."""

import dataclasses
from collections.abc import Callable

import numpy as np

import jaxplan


@dataclasses.dataclass(frozen=True)
class Workload:
    """NumPy arrays with a first axis of members, which has length 1 where they share an array."""

    probabilities: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_states: np.ndarray | None = None

    def mdp(self) -> jaxplan.MDP:
        table, rewards = (a[0] if len(a) == 1 else a for a in (self.probabilities, self.rewards))
        if self.next_states is None:
            return jaxplan.MDP.from_dense(table, rewards)
        return jaxplan.MDP.from_sparse(self.next_states[0], table, rewards)

    def member(self, index: int) -> tuple[np.ndarray, np.ndarray, float]:
        table, rewards = (a[index % len(a)] for a in (self.probabilities, self.rewards))
        return table, rewards, float(self.discounts[index])

    def describe(self) -> str:
        states, actions = self.rewards.shape[1:]
        return f"{len(self.discounts):,} x S={states:,}, A={actions}"


def _discounts(rng: np.random.Generator, count: int) -> np.ndarray:
    return 1 - 10 ** rng.uniform(-3, -1, count)


def _random(
    rng: np.random.Generator, models: int, states: int, actions: int, discounts: int
) -> Workload:
    table = rng.exponential(size=(models, states, actions, states))
    table /= table.sum(-1, keepdims=True)
    return Workload(table, rng.normal(size=table.shape[:3]), _discounts(rng, discounts))


def _queues(rng: np.random.Generator, count: int, states: int) -> Workload:
    """Choose one of four service rates. Faster service costs more, and so does a longer queue."""
    length, effort = np.arange(states), np.linspace(0.1, 0.55, 4)
    arrival = rng.uniform(0.2, 0.4, (count, 1))
    table = np.zeros((count, states, len(effort), states))
    table[:, length, :, np.minimum(length + 1, states - 1)] += arrival
    table[:, length, :, np.maximum(length - 1, 0)] += effort
    table[:, length, :, length] += 1 - arrival - effort
    holding, serving = rng.uniform(0.02, 0.2, (count, 1, 1)), rng.uniform(1, 10, (count, 1, 1))
    return Workload(table, -holding * length[:, None] - serving * effort**2, _discounts(rng, count))


def _grids(rng: np.random.Generator, side: int, discounts: np.ndarray) -> Workload:
    """A move slips to either side. Three cells pay, all steps cost a little, and nothing ends."""
    count, states = len(discounts), side * side
    moves = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
    moves = np.stack([np.roll(moves, -turn, 0) for turn in (0, 1, 3)], 1)
    cells = np.stack(np.divmod(np.arange(states), side), -1)
    next_states = np.clip(cells[:, None, None] + moves, 0, side - 1) @ [side, 1]
    slip = rng.uniform(0.05, 0.6, (count, 1, 1))
    table = np.stack([1 - slip, slip / 2, slip / 2], -1) + np.zeros(next_states.shape)
    rewards = -rng.uniform(0, 0.02, (count, states, 4))
    for member in rewards:
        member[rng.choice(states, 3, replace=False)] += rng.uniform(0.5, 1, (3, 1))
    return Workload(table, rewards, discounts, next_states[None].astype(np.int32))


def _sparse(rng: np.random.Generator, count: int, shape: tuple[int, int, int]) -> Workload:
    table = rng.dirichlet(np.ones(shape[-1]), (count, *shape[:2]))
    successors = rng.integers(0, shape[0], (1, *shape), np.int32)
    return Workload(table, rng.normal(size=table.shape[:3]), _discounts(rng, count), successors)


def _long_moves(rng: np.random.Generator, count: int, states: int) -> Workload:
    """Drift along a line by one of five speeds, with noise of up to ten places either way."""
    moves = np.arange(-2, 3)[:, None] + np.arange(-10, 11)
    successors = np.clip(np.arange(states)[:, None, None] + moves, 0, states - 1)[None]
    table = rng.dirichlet(np.ones(21), (count, states, 5))
    rewards = np.sin(np.arange(states) / 50)[:, None] + 0.1 * rng.normal(size=table.shape[:3])
    return Workload(table, rewards, _discounts(rng, count), successors)


def _ring(rng: np.random.Generator, count: int, states: int) -> Workload:
    """Step one or three places round a ring. If it is even, every policy is periodic."""
    successors = (np.arange(states)[:, None] + [1, 3]) % states
    rewards, table = rng.normal(size=(count, states, 2)), np.ones((1, states, 2, 1))
    return Workload(table, rewards, _discounts(rng, count), successors[None, ..., None])


def _absorbing(mdp: jaxplan.MDP, discounts: np.ndarray) -> Workload:
    """A deterministic model, with its endings as one more state, for peers that have no others."""
    successors, last = np.asarray(mdp.next_states), mdp.num_states
    ended = np.zeros(last, bool) if mdp.terminal is None else np.asarray(mdp.terminal)
    ends = ended[:, None, None] | (False if mdp.done is None else np.asarray(mdp.done))
    rewards = np.asarray(jaxplan.q_values(mdp, 0, 0), float)
    successors = np.pad(
        np.where(ends, last, successors), [(0, 1), (0, 0), (0, 0)], constant_values=last
    )
    rewards = np.pad(rewards, [(0, 1), (0, 0)])
    return Workload(np.ones((1, *successors.shape)), rewards[None], discounts, successors[None])


def _taxi(rng: np.random.Generator, count: int) -> Workload:
    import gymnasium

    name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
    return _absorbing(jaxplan.MDP.from_gymnasium(gymnasium.make(name)), _discounts(rng, count))


def _maze(rng: np.random.Generator, rows: int, columns: int) -> Workload:
    maze = jaxplan.examples.gridworld(jaxplan.examples.scaled_maze(rows, columns))
    return _absorbing(maze, _discounts(rng, 7))


def _times(count: int, factor: float, least: int = 2) -> int:
    return max(least, round(count * factor))


def _own_tables(rng: np.random.Generator, count: int, states: int, actions: int) -> Workload:
    return _random(rng, count, states, actions, count)


Row = Callable[[np.random.Generator, float, float], Workload]

ROWS: dict[str, Row] = {
    "tiny": lambda rng, size, batch: _own_tables(rng, _times(65_536, batch), _times(3, size), 2),
    "dense": lambda rng, size, batch: _own_tables(rng, _times(1024, batch), _times(64, size), 4),
    "queue": lambda rng, size, batch: _queues(rng, _times(1024, batch), _times(64, size)),
    "grids": lambda rng, size, batch: _grids(
        rng, _times(16, size**0.5), _discounts(rng, _times(512, batch))
    ),
    "discounts": lambda rng, size, batch: _random(
        rng, 1, _times(1000, size), 8, _times(1024, batch)
    ),
    "large": lambda rng, size, _: _grids(rng, _times(300, size**0.5), np.array([0.999])),
}

# Shapes away from those above. They ignore `size` and `batch`.
SURVEY: dict[str, Row] = {
    "states-5": lambda rng, *_: _own_tables(rng, 100_000, 5, 3),
    "states-11": lambda rng, *_: _own_tables(rng, 10_000, 11, 3),
    "states-17": lambda rng, *_: _own_tables(rng, 5000, 17, 5),
    "states-131": lambda rng, *_: _own_tables(rng, 300, 131, 3),
    "short-queues": lambda rng, *_: _queues(rng, 5000, 19),
    "actions-100": lambda rng, *_: _own_tables(rng, 7, 101, 100),
    "few-states": lambda rng, *_: _own_tables(rng, 1000, 7, 100),
    "outcomes-50": lambda rng, *_: _sparse(rng, 7, (2003, 5, 50)),
    "long-moves": lambda rng, *_: _long_moves(rng, 7, 3001),
    "small-sparse": lambda rng, *_: _sparse(rng, 2000, (41, 3, 5)),
    "lone-dense": lambda rng, *_: _own_tables(rng, 1, 1001, 3),
    "lone-queue": lambda rng, *_: _queues(rng, 1, 501),
    "one-slow": lambda rng, *_: _grids(rng, 15, np.array([0.9] * 255 + [0.99999])),
    "maze": lambda rng, *_: _maze(rng, 11, 13),
    "periodic": lambda rng, *_: _ring(rng, 7, 998),
    "taxi": lambda rng, *_: _taxi(rng, 1),
    "taxis": lambda rng, *_: _taxi(rng, 1000),
    "huge": lambda rng, *_: _grids(rng, 949, np.array([0.99])),
}
