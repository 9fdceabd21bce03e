"""One member of a batch, as a planner that samples sees it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.carried import Carried
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays
from jaxplan.operators.computed_sampling import ComputedSampler
from jaxplan.operators.sampling import (
    FunctionSampler,
    Noise,
    Sampler,
    TableSampler,
    draw,
    draw_among,
    entry,
)
from jaxplan.operators.wide_sampling import WideSampler

NEGLIGIBLE_WEIGHT = 1e-6
EPISODE_CAP = 100_000
_LONGEST = 2**31 - 256


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a job holds besides arrays. A job compiles once for equal parts.

    Attributes:
        num_actions: A.
        trees: the name and structure of each pytree whose leaves are among the arrays.
        functions: the user's functions by name. Each one's constants are the tree of that name.
    """

    num_actions: int
    trees: tuple[tuple[str, Any], ...]
    functions: tuple[tuple[str, Carried], ...]


class Member:
    """The model, start state, discount, policy and random words of one member.

    Attributes:
        arrays: everything that the `Task` added, without batch axes.
        sampler: the model.
        state: where to start.
    """

    def __init__(self, arrays: Arrays, parts: Parts) -> None:
        self.arrays = {name.partition("#")[0]: array for name, array in arrays.items()}
        self._trees = {
            name: tree.unflatten(self.arrays[f"{name}/{i}"] for i in range(tree.num_leaves))
            for name, tree in parts.trees
        }
        self._functions = dict(parts.functions)
        self.discount: Array = self.arrays["discount"]
        self.dtype = np.dtype(self.discount.dtype)
        self.words: Array = self.arrays["key"]
        self.sampler: Sampler
        if simulate := self.function("step"):
            params, mask = self._trees["params"], self.function("mask")
            self.state = self._trees["state"]
            self.sampler = FunctionSampler(
                parts.num_actions,
                lambda key, state, action: simulate(key, params, state, action),
                mask and (lambda state: mask(params, state)),
                self.dtype,
            )
        elif "outcomes" in arrays:
            self.state = self.arrays["start_state"]
            self.sampler = ComputedSampler(arrays | self.arrays, arrays["outcomes"])
        else:
            kind = WideSampler if "extra_pairs" in arrays else TableSampler
            self.state, self.sampler = self.arrays["start_state"], kind(self.arrays)

    def function(self, name: str) -> Callable[..., Any] | None:
        """The user's function that the task added as `name`, if it did."""
        if name not in self._functions:
            return None
        return lambda *arguments: self._functions[name](self._trees[name], *arguments)

    def act(self, noise: Noise, state: Any) -> tuple[Array, Array]:
        """The policy's action, and whether it is allowed. With no policy, any allowed action."""
        if choose := self.function("choose"):
            wanted = jnp.asarray(choose(noise.keys()[0], state))
            action = jnp.clip(wanted, 0, self.sampler.num_actions - 1).astype(jnp.int32)
            return action, (action == wanted) & self.sampler.permits(state, action)
        if "policy" in self.arrays:
            return entry(self.arrays["policy"], state), jnp.asarray(True)
        if "policy_thresholds" in self.arrays:
            return draw(self.arrays["policy_thresholds"], state, noise.for_action), jnp.asarray(
                True
            )
        allowed = self.sampler.allowed(state)
        return draw_among(allowed, noise.for_action), allowed.any()

    def step_limit(self) -> tuple[Array, Array]:
        """The most steps of an episode, and whether stopping there cuts off something that counts.

        It is the user's horizon; else where the discount has made the rest negligible; else a cap,
        which is raised so as not to cut off a model that has a chance to end at every step.
        """
        if "horizon" in self.arrays:
            return self.arrays["horizon"], jnp.asarray(True)
        fading = (
            jnp.floor(np.log(NEGLIGIBLE_WEIGHT).astype(self.dtype) / jnp.log(self.discount)) + 1
        )
        ending = self.arrays.get("least_ending", jnp.zeros((), self.dtype))
        cap = jnp.maximum(EPISODE_CAP, jnp.where(ending > 0, 40 / ending, 0))
        steps = jnp.where(self.discount < 1, fading, cap)
        return jnp.minimum(steps, _LONGEST).astype(jnp.int32), (self.discount == 1) | (
            steps > _LONGEST
        )

    def status(self, sound: Array, truncated: Array) -> Array:
        """The status, given whether actions and rewards were `sound` and any episode cut off."""
        capped = truncated & ("horizon" not in self.arrays)
        status = jnp.where(capped, int(Status.TRUNCATED), int(Status.CONVERGED))
        return jnp.where(sound, status, int(Status.INVALID)).astype(jnp.int32)
