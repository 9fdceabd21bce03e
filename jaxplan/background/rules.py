"""The settings of one agent, and its random numbers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.operators.bits import random_words
from jaxplan.operators.sampling import Noise

Schedule = Callable[[Array], Any]

_DRAWS_OF_A_REAL_STEP = 2


class Luck(NamedTuple):
    """The random words of one real step.

    Attributes:
        noise: for the choice among actions, and the outcome.
        for_exploring: whether to explore.
        spare: for a learned model that is out of slots.
    """

    noise: Noise
    for_exploring: Array
    spare: Array


@dataclasses.dataclass(frozen=True)
class Rules:
    """One member's numbers by name, some of which may follow schedules instead."""

    numbers: dict[str, Array]
    schedules: dict[str, Schedule]

    def __contains__(self, name: str) -> bool:
        return name in self.numbers or name in self.schedules

    def __getitem__(self, name: str) -> Array:
        return self.numbers[name]

    def at(self, name: str, count: Array) -> Array:
        """The step size or epsilon after `count` steps."""
        if name in self.schedules:
            return jnp.asarray(self.schedules[name](count), self["discount"].dtype)
        return self[name]

    def in_range(self, count: Array) -> Array:
        """Whether the schedules give numbers from 0 to 1 after `count` steps."""
        sound = jnp.asarray(True)
        for name in self.schedules:
            sound &= (self.at(name, count) >= 0) & (self.at(name, count) <= 1)
        return sound

    def luck(self, step: Array) -> Luck:
        """The words of a real step: a pure function of the key and its number."""
        draws = np.arange(_DRAWS_OF_A_REAL_STEP, dtype=np.uint32)
        first, second = random_words(self["key"], step, draws)
        return Luck(Noise(first[0], second[0]), first[1], second[1])

    def planning_words(self, step: Array, updates: Array) -> tuple[Array, Array]:
        """Two words for each of the planning `updates` that follow a real step."""
        return random_words(self["key"], step, updates + _DRAWS_OF_A_REAL_STEP)

    def explores(self, step: Array, luck: Luck) -> Array:
        """True with probability epsilon."""
        epsilon = self.at("epsilon", step)
        return (luck.for_exploring >> 8).astype(epsilon.dtype) < epsilon * 2**24
