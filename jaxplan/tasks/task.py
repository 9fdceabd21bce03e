"""Checks the arguments of a planner that samples, and runs it on every member of the batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.carried import Carried, carry
from jaxplan.models.checks import as_numbers
from jaxplan.models.from_function import LEAST_ENDING, SPENT
from jaxplan.models.keys import typed_keys
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import is_traced
from jaxplan.models.simulator import Simulator
from jaxplan.models.status import Status
from jaxplan.models.wide import extra_totals
from jaxplan.operators.batching import Arrays, batch_shape, map_members, ranked, run_job
from jaxplan.operators.bits import key_words
from jaxplan.operators.lanes import on_cpu
from jaxplan.operators.layout import Layout
from jaxplan.operators.members import over_lanes
from jaxplan.operators.problem import Problem, blank_invalid
from jaxplan.operators.sampling import sampling_tables, thresholds
from jaxplan.operators.wide_sampling import extra_thresholds
from jaxplan.tasks.member import Member, Parts

# (one member, hashable options) -> its results, with a "status"
Planner = Callable[[Member, Any], Arrays]

_ACCELERATOR_WIDTH = 2**18


class Task(Problem):
    """The arrays and functions of one call on an `MDP` or a `Simulator`."""

    def __init__(self, key: Array, model: MDP | Simulator, state: Any, discount: Any) -> None:
        self._trees: dict[str, Any] = {}
        self._functions: dict[str, Carried] = {}
        self._key = jax.eval_shape(example_key)
        words = key_words(typed_keys(key))
        if isinstance(model, Simulator):
            self._without_a_model(discount)
            self._add_simulator(model, state)
        elif isinstance(model, MDP):
            super().__init__(model, discount)
            self._add_tables(model, state)
        else:
            raise ValueError(f"model must be an MDP or a Simulator; found {type(model).__name__}")
        self.model = model
        self.added[ranked("key", 1)] = words

    def _add_tables(self, mdp: MDP, state: Any) -> None:
        state = as_numbers("state", state)
        self.added["start_state"] = self.checks.indices("state", state, mdp.num_states, ())
        self._state: Any = jax.ShapeDtypeStruct((), jnp.int32)
        if mdp.outcomes is None:
            table, spent, least_ending = _tables(mdp.arrays)
            del self.added["probabilities"]
            self.added[ranked("thresholds", 3)] = table
            if mdp.extra_pairs is not None:
                table = extra_thresholds(mdp.extra_pairs, self.added.pop("extra_probabilities"))
                self.added[ranked("extra_thresholds", 2)] = table
        else:
            spent, least_ending = mdp.arrays[SPENT], mdp.arrays[LEAST_ENDING]
        self.added[LEAST_ENDING] = least_ending
        if is_traced(spent) or np.asarray(spent).any():
            self.added[SPENT] = spent

    def _add_simulator(self, simulator: Simulator, state: Any) -> None:
        params = self._add_tree("params", simulator.params)
        given = self._add_tree("state", state)
        action = jax.ShapeDtypeStruct((), jnp.int32)
        returned = jax.eval_shape(simulator.step, self._key, params, given, action)
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise ValueError("step must return (next_state, reward, done)")
        moved, *scalars = returned
        if jax.tree.map(jnp.shape, moved) != jax.tree.map(jnp.shape, given):
            raise ValueError(f"step must return a state shaped like {given}; found {moved}")
        if any(getattr(scalar, "shape", None) != () for scalar in scalars):
            raise ValueError(
                f"step must return one reward and one flag; found {scalars}. "
                "For a batch of states or params, use jax.vmap"
            )
        if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(given)):
            raise ValueError("state must not hold a typed key; keep its jax.random.key_data")
        # A start of 0 is a float if the first step makes it one.
        widened = jax.tree.map(lambda a, b: a.astype(jnp.result_type(a, b)), given, moved)
        self._state = self._add_tree("state", widened)
        self._add_function("step", simulator.step, self._key, params, self._state, action)
        if simulator.allowed is not None:
            mask = self._add_function("mask", simulator.allowed, params, self._state)
            if getattr(mask, "shape", None) != (simulator.num_actions,):
                raise ValueError(f"allowed must return [{simulator.num_actions}]; found {mask}")

    def _add_tree(self, name: str, tree: Any) -> Any:
        leaves, self._trees[name] = jax.tree.flatten(tree)
        leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]
        self.added |= {ranked(f"{name}/{i}", leaf.ndim): leaf for i, leaf in enumerate(leaves)}
        return self._trees[name].unflatten(leaves)

    def _add_function(self, name: str, function: Callable[..., Any], *examples: Any) -> Any:
        self._functions[name], constants, shapes = carry(function, *examples)
        self._add_tree(name, constants)
        return shapes

    def state_function(self, name: str, function: Callable[[Any], Any]) -> None:
        """Adds `state -> number`, for `Member.function(name)`."""
        shape = self._add_function(name, function, self._state)
        if getattr(shape, "shape", None) != ():
            raise ValueError(f"{name} must return one number for a state; found {shape}")

    def policy(self, name: str, value: Any) -> None:
        """Adds the policy that `Member.act` follows: a table, or `(key, state) -> action`."""
        if callable(value):
            shape = self._add_function("choose", value, self._key, self._state)
            if getattr(shape, "shape", None) != () or shape.dtype.kind not in "biu":
                raise ValueError(f"{name} must return one integer action; found {shape}")
        elif isinstance(self.model, Simulator):
            raise ValueError(f"{name} must be a function (key, state) -> action for a Simulator")
        else:
            super().policy(name, value)
            if "weights" in self.added:
                self.added[ranked("policy_thresholds", 2)] = _thresholds(self.added.pop("weights"))

    def episode_starts(self, num_states: int, value: Any) -> None:
        """Adds states `[...]` as "start_state", or a distribution as "start_thresholds"."""
        self._start_among(num_states, value)
        if "start" in self.added:
            self.added[ranked("start_thresholds", 1)] = _thresholds(self.added.pop("start"))

    def expectations(self) -> None:
        """Adds what the sampler's `expected` needs. The model must be an `MDP`."""
        self.added |= {k: v for k, v in self.mdp.arrays.items() if k.endswith("probabilities")}

    def horizon(self, value: Any) -> None:
        """Adds the most steps of an episode, for `Member.step_limit`, unless it is None."""
        if value is not None:
            self.count("horizon", value, 1)

    def state_tree(self, leaves: list) -> Any:
        """`leaves`, arranged like a state."""
        return jax.tree.unflatten(jax.tree.structure(self._state), leaves)

    def run(
        self,
        planner: Planner,
        options: Any,
        *,
        width: int,
        work: int,
        cpu_width: int = 128,
        sequential: bool = False,
    ) -> Arrays:
        """The results of `planner` for every member, with batch axes first.

        Args:
            planner: written for one member.
            options: passed on to it. New options compile again.
            width: how many episodes or nodes one member holds at a time.
            work: roughly how many steps one member takes.
            cpu_width: members go side by side under `vmap` until they are this wide together.
            sequential: they go in turn instead, where the planner can be a `single_kernel`.
        """
        lanes = max(1, (cpu_width if on_cpu() else _ACCELERATOR_WIDTH) // width)
        parts = Parts(
            self.model.num_actions, tuple(self._trees.items()), tuple(self._functions.items())
        )
        functions = [*self._functions.values()]
        if "outcomes" in self.added:
            functions.append(self.added["outcomes"].function)
        if any(function.calls_lapack for function in functions):
            # Batched LAPACK calls from several threads can deadlock, so ask for no threads.
            work = 0
        job = _Job(planner, options, parts, Layout(lanes, work), sequential)
        return run_job(_run, self.arrays(), job, differentiable=False)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch axes of everything added so far."""
        return batch_shape(self.arrays())


class _Job(NamedTuple):
    planner: Planner
    options: Any
    parts: Parts
    layout: Layout
    sequential: bool


def _run(arrays: Arrays, job: _Job) -> Arrays:
    return map_members(_each_lane, arrays, job, job.layout)


def _each_lane(arrays: Arrays, job: _Job) -> Arrays:
    def plan(own: Arrays) -> Arrays:
        return job.planner(Member(own, job.parts), job.options)

    results = over_lanes(plan, arrays, job.sequential)
    valid = arrays.get("valid", True) & (results["status"] != int(Status.INVALID))
    return blank_invalid({"valid": valid}, results)


def example_key() -> Array:
    """A key of the kind that users' functions are given."""
    return jax.random.key(0, impl="threefry2x32")


_thresholds = jax.jit(thresholds)


@jax.jit
def _tables(arrays: Arrays) -> tuple[Array, Array, Array]:
    """`sampling_tables`, and the least chance that any allowed action has of ending."""
    ending = arrays.get("termination", 0 * arrays["rewards"])
    if "done" in arrays:
        ending += jnp.where(arrays["done"], arrays["probabilities"], 0).sum(-1)
    if "extra_done" in arrays:
        ending += extra_totals(arrays, arrays["extra_done"] * arrays["extra_probabilities"])
    table, spent = sampling_tables(arrays)
    in_play = arrays.get("allowed", True) & ~spent[..., None]
    return table, spent, jnp.where(in_play, ending, 1).min((-2, -1))
