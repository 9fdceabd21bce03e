"""Checks the arguments of a planner, and gathers them into the arrays of a job."""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.checks import Checks, as_floats, as_numbers, replace_bad, with_axes
from jaxplan.models.from_function import SURVEYED
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import is_traced, namespace, working_dtype
from jaxplan.models.status import Status
from jaxplan.operators.batching import RANKS, Arrays, batch_shape, ranked

NO_LIMIT = np.iinfo(np.int32).max


class Problem:
    """The arrays of one call. Each method checks an argument and adds it."""

    def __init__(self, mdp: MDP, discount: Any) -> None:
        if not isinstance(mdp, MDP):
            raise ValueError(f"mdp must be a jaxplan.MDP; found {type(mdp).__name__}")
        self.mdp = mdp
        self.dtype = mdp.dtype
        if self.dtype.itemsize > working_dtype().itemsize:
            raise ValueError("mdp was built in float64, which is not enabled here")
        self.checks = Checks(mdp.state_names, mdp.action_names)
        self.checks.valid = mdp.valid
        unread = ("initial", "valid", *SURVEYED)
        self.added: Arrays = {k: v for k, v in mdp.arrays.items() if k not in unread}
        if mdp.outcomes is not None:
            self.added["outcomes"] = mdp.outcomes
        self.number("discount", discount, "from 0 to 1", 1)

    def _without_a_model(self, discount: Any) -> None:
        """In place of `__init__`, for a call that has no `MDP`."""
        self.dtype, self.checks, self.added = working_dtype(), Checks(), {}
        self.number("discount", discount, "from 0 to 1", 1)

    @property
    def may_be_one(self) -> bool:
        """Whether some discount is 1, or might be."""
        return may_be_one(self.added["discount"])

    def number(self, name: str, value: Any, wanted: str, most: float = math.inf) -> None:
        """Adds `[...]` floats from 0 to `most`."""
        array = as_numbers(name, value)
        ok = (array >= 0) & (array <= most) & (array < math.inf)
        self.checks.require(ok, f"{name} must be {wanted}", (), array)
        self.added[_scalar(name)] = as_floats(name, replace_bad(ok, array), self.dtype)

    def count(self, name: str, value: Any, least: int) -> None:
        """Adds `[...]` whole numbers."""
        array = as_numbers(name, value)
        xp = namespace(array)
        ok = (array >= least) & (array == xp.floor(array))
        self.checks.require(ok, f"{name} must be a whole number, at least {least}", (), array)
        huge = array.astype(np.float32) >= NO_LIMIT
        whole = xp.where(ok & ~huge, array, least).astype(np.int32)
        self.added[_scalar(name)] = xp.where(huge, np.int32(NO_LIMIT), whole)

    def tolerances(self, rtol: Any, atol: Any) -> None:
        """Adds `rtol`, with its default for the precision, and `atol`."""
        default = 1e-6 if self.dtype == np.float64 else 1e-4
        self.number("rtol", default if rtol is None else rtol, "finite and not negative")
        self.number("atol", atol, "finite and not negative")

    def values(self, name: str, value: Any, *, infinite: bool = False, nan: bool = False) -> None:
        """Adds a value for each state, as "values". One number stands for all states."""
        array = as_floats(name, value, self.dtype)
        if array.ndim == 0:
            array = namespace(array).broadcast_to(array, (self.mdp.num_states,))
        array = with_axes(name, array, (self.mdp.num_states,))
        if not nan:
            ok = array == array if infinite else abs(array) < np.inf
            problem = f"{name} must {'not be NaN' if infinite else f'be finite in {self.dtype}'}"
            self.checks.require(ok, problem, ("state",), array)
            array = replace_bad(ok, array)
        self.added["values"] = array

    def policy(self, name: str, value: Any) -> None:
        """Adds integers `[..., S]` as "policy", or floats `[..., S, A]` as "weights"."""
        array = as_numbers(name, value)
        if array.dtype.kind in "biu":
            self.actions(name, array, "policy")
            return
        shape = (self.mdp.num_states, self.mdp.num_actions)
        if array.shape[-2:] != shape:
            raise ValueError(
                f"{name} must be integers [..., {shape[0]}] or probabilities "
                f"[..., {shape[0]}, {shape[1]}]; found floats of shape {list(array.shape)}"
            )
        axes = ("state", "action")
        self.added["weights"] = weights = as_floats(name, array, self.dtype)
        batch_shape(self.added)
        weights, _ = self.checks.distributions(name, weights, axes, unless=self.mdp.terminal)
        self.added["weights"] = weights
        if self.mdp.allowed is not None:
            ok = (weights == 0) | _local(self.mdp.allowed, weights)
            unless = None if self.mdp.terminal is None else _local(self.mdp.terminal, ok)[..., None]
            problem = f"{name} gives probability to an action that is not allowed"
            self.checks.require(ok, problem, axes, weights, unless=unless)

    def actions(self, name: str, value: Any, key: str) -> None:
        """Adds an allowed action for each state, as `key`."""
        array = with_axes(name, as_numbers(name, value), (self.mdp.num_states,))
        array = array.astype(np.int32) if array.dtype == bool else array
        policy = self.checks.indices(name, array, self.mdp.num_actions, ("state",))
        self.added[key] = policy
        if self.mdp.allowed is not None:
            batch_shape(self.added)
            taken = policy[..., None] == np.arange(self.mdp.num_actions, dtype=np.int32)
            ok = (taken & _local(self.mdp.allowed, taken)).any(-1)
            unless = None if self.mdp.terminal is None else _local(self.mdp.terminal, ok)
            problem = f"{name} holds an action that is not allowed"
            self.checks.require(ok, problem, ("state",), policy, unless=unless)

    def start(self, value: Any) -> None:
        """Adds a state `[...]` as "start_state", or a distribution `[..., S]` as "start"."""
        if value is None:
            value = 0 if self.mdp.initial is None else self.mdp.initial
        self._start_among(self.mdp.num_states, value)

    def _start_among(self, size: int, value: Any) -> None:
        array = as_numbers("start", value)
        if array.dtype.kind in "iu":
            self.added["start_state"] = self.checks.indices("start", array, size, ())
        else:
            weights = with_axes("start", as_floats("start", array, self.dtype), (size,))
            self.added["start"], _ = self.checks.distributions("start", weights, ("state",))

    def given_policy(self, status: Array, steps: tuple[int, ...] = ()) -> Array:
        """The policy that was added, for each member and each of `steps`."""
        name, blank = ("policy", -1) if "policy" in self.added else ("weights", np.nan)
        policy, rank = self.added[name], RANKS[name]
        policy = jnp.expand_dims(policy, range(-rank - len(steps), -rank))
        invalid = jnp.expand_dims(status == int(Status.INVALID), range(-rank - len(steps), 0))
        shape = status.shape + steps + policy.shape[-rank:]
        return jnp.where(invalid, blank, jnp.broadcast_to(policy, shape))

    def arrays(self) -> Arrays:
        """Everything added, with "valid" if some check could not raise."""
        arrays = dict(self.added)
        if self.checks.valid is not None:
            arrays["valid"] = self.checks.valid
        batch_shape(arrays)
        return arrays


def may_be_one(discount: Any) -> bool:
    """Whether some of `discount` is 1, or might be."""
    return is_traced(discount) or bool((discount == 1).any())


def _scalar(name: str) -> str:
    return name if name in RANKS else ranked(name, 0)


def _local(array: Any, other: Any) -> Any:
    """`array` in NumPy if both are concrete, so that a check on them can raise under `jit`."""
    return namespace(array, other).asarray(array)


def static_count(name: str, value: Any, least: int = 0) -> int:
    """A count that sets a shape, and so cannot be traced."""
    try:
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be one integer, static under jit; found {value!r}") from None
    if not least <= count <= NO_LIMIT:
        raise ValueError(f"{name} must be from {least} to {NO_LIMIT:,}; found {count}")
    return count


def blank_invalid(arrays: Arrays, results: Arrays) -> Arrays:
    """A chunk's `results`, with NaN, action -1 and `Status.INVALID` for invalid members."""
    if "valid" not in arrays:
        return results
    by_name = {"status": int(Status.INVALID), "iterations": 0}
    by_kind = {"f": np.nan, "i": -1}
    return {
        name: jnp.where(
            arrays["valid"], a, np.array(by_name.get(name, by_kind.get(a.dtype.kind, 0)), a.dtype)
        )
        for name, a in results.items()
    }
