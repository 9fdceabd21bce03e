"""The settings of one agent, and its random numbers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxplan.operators.bits import nth_word, random_words, scramble
from jaxplan.operators.sampling import Noise

Schedule = Callable[[Array], Any]


class Luck(NamedTuple):
    """The random words of one real step: a pure function of the key and the step's number."""

    for_action: Array
    for_outcome: Array

    @property
    def noise(self) -> Noise:
        """For the choice among actions, and for the world."""
        return Noise(*self)

    def _derived(self, use: int) -> Array:
        return scramble(nth_word(self.for_action, use) ^ self.for_outcome)

    @property
    def for_exploring(self) -> Array:
        """Whether to explore."""
        return self._derived(0)

    @property
    def for_starting(self) -> Array:
        """Where an episode starts."""
        return self._derived(1)

    @property
    def for_merging(self) -> Array:
        """What a learned model that is out of slots keeps."""
        return self._derived(2)

    @property
    def for_planning(self) -> Array:
        """The seed of the planning that follows."""
        return self._derived(3)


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
        """The words of a step, or of each of several."""
        return Luck(*random_words(self["key"], step, 0))

    def explores(self, step: Array, luck: Luck) -> Array:
        """True with probability epsilon."""
        epsilon = self.at("epsilon", step)
        return (luck.for_exploring >> 8).astype(epsilon.dtype) < epsilon * 2**24
