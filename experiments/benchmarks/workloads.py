"""The batches that the exact benchmark solves. `size` stretches a row's number of states."""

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


def _stretch(states: int, size: float) -> int:
    return max(2, round(states * size))


ROWS: dict[str, Callable[[np.random.Generator, float], Workload]] = {
    "tiny": lambda rng, size: _random(rng, 65_536, _stretch(3, size), 2, 65_536),
    "dense": lambda rng, size: _random(rng, 1024, _stretch(64, size), 4, 1024),
    "queue": lambda rng, size: _queues(rng, 1024, _stretch(64, size)),
    "grids": lambda rng, size: _grids(rng, _stretch(16, size**0.5), _discounts(rng, 512)),
    "discounts": lambda rng, size: _random(rng, 1, _stretch(1000, size), 8, 1024),
    "large": lambda rng, size: _grids(rng, _stretch(300, size**0.5), np.array([0.999])),
}
