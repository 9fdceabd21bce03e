"""Checks the arguments of a background planner, and runs it on every member of the batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.background.interaction import Length, status_unless_unsound
from jaxplan.background.learned_model import UNUSED
from jaxplan.background.learners import Learner
from jaxplan.background.predecessors import no_links
from jaxplan.background.records import Run, RunState, Walk
from jaxplan.background.rules import Rules
from jaxplan.background.values import Values
from jaxplan.models.checks import as_floats, as_numbers, replace_bad, with_axes
from jaxplan.models.from_function import SOME_DONE, WIDEST
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import is_traced
from jaxplan.models.simulator import Simulator
from jaxplan.models.wide import extra_totals
from jaxplan.operators.batching import Arrays, ranked
from jaxplan.operators.problem import Problem, static_count
from jaxplan.tasks.member import Member
from jaxplan.tasks.task import Task

# (member, rules, run, hashable options) -> (run, curves and "status")
Planner = Callable[[Member, Rules, RunState, Any], tuple[RunState, Arrays]]

SCHEDULED = ("step_size", "epsilon")
# A `single_kernel` can search this many slots.
MOST_SLOTS = 256
DEFAULT_SLOTS = 16
_ENTRIES_PER_WIDTH = 256


class Background(Task):
    """The arrays and functions of one call on a model whose states are numbered."""

    def __init__(
        self, key: Array, model: MDP | Simulator, discount: Any, start: Any, num_states: Any
    ) -> None:
        if isinstance(model, Simulator) and num_states is None:
            raise ValueError("num_states is needed with a Simulator, whose states must be integers")
        if isinstance(model, Simulator):
            model = dataclasses.replace(model, step=_Numbered(model.step))
        super().__init__(key, model, np.int32(0), discount)
        states = model.num_states if isinstance(model, MDP) else num_states
        if num_states is not None and static_count("num_states", num_states, 1) != states:
            raise ValueError(f"num_states is {num_states}, but the model has {states} states")
        self.shape = (int(states), model.num_actions)
        start = getattr(model, "initial", None) if start is None else start
        self.episode_starts(self.shape[0], 0 if start is None else start)
        self.slots = min(states + 1, DEFAULT_SLOTS)
        deterministic, can_end = np.False_, np.True_
        if isinstance(model, MDP):
            spent = self.added.get(ranked("spent", 1), np.zeros(states, bool))
            widest, can_end = _survey(model.arrays, spent)
            deterministic = widest <= 1
            self.slots = model.num_outcomes + (model.termination is not None)
            if model.extra_pairs is not None:
                # Room for the widest row in every pair would take a dense table's memory.
                self.slots = max(self.slots, DEFAULT_SLOTS)
            if model.next_states is None and model.outcomes is None and not is_traced(widest):
                self.slots = int(np.max(np.asarray(widest), initial=1))
        elif jax.tree.leaves(self._state)[0].dtype != np.int32:
            raise ValueError("step must return the next state as an integer")
        self.added |= {ranked("deterministic", 0): deterministic, ranked("can_end", 0): can_end}

    def rates(self, **rates: Any) -> None:
        """Adds step sizes and epsilons, each numbers or a schedule."""
        for name, schedule in add_rates(self, rates).items():
            self._add_function(name, schedule, jax.ShapeDtypeStruct((), jnp.int32))

    def length(
        self, num_steps: Any, num_episodes: Any, max_episode_steps: Any, record_every: Any
    ) -> Length:
        """Adds the limit on an episode, and returns the static counts."""
        if (num_steps is None) == (num_episodes is None):
            raise ValueError("give exactly one of num_steps and num_episodes")
        if max_episode_steps is not None:
            self.count("max_episode_steps", max_episode_steps, 1)
        return Length(
            None if num_steps is None else static_count("num_steps", num_steps),
            None if num_episodes is None else static_count("num_episodes", num_episodes),
            static_count("record_every", record_every, 1),
        )

    def launch(
        self, planner: Planner, options: Any, init: Any, learner: Learner | None = None
    ) -> Run:
        """Runs `planner`, from `init` if that is not None."""
        kinds = tuple(name for name in ("bonus", "threshold") if ranked(name, 0) in self.added)
        if init is not None:
            if not isinstance(init, RunState):
                raise ValueError(f"init must be the state of a Run; found {type(init).__name__}")
            if learner and init.model is not None:
                learner = learner._replace(slots=max(learner.slots, init.model.slots))
        blank = _blank(self.shape, self.dtype, learner, kinds)
        if init is not None:
            self._add_init(init, blank)
        leaves, structure = jax.tree.flatten(blank)
        entries = sum(leaf.size for leaf in leaves)
        results = self.run(
            _plan,
            _Job(planner, options, self.shape, learner, structure, init is not None),
            width=-(-entries // _ENTRIES_PER_WIDTH),
            work=2**15,
            sequential=True,
        )
        state = jax.tree.unflatten(
            structure, [results.pop(f"state/{i}") for i in range(len(leaves))]
        )
        return Run(state.values.q, state.values.total, state.values.counts, state=state, **results)

    def _add_init(self, init: RunState, blank: RunState) -> None:
        if _origin(init) != _origin(blank):
            raise ValueError(f"init comes from {_origin(init)}, so {_origin(blank)} cannot use it")
        q = init.values.q
        if q.shape[-2:] != self.shape or q.dtype != self.dtype:
            raise ValueError(
                f"init holds {q.dtype} values for {list(q.shape[-2:])} states and actions, "
                f"but the model has {self.dtype} and {list(self.shape)}"
            )
        self.checks.require(as_numbers("init", init.steps) >= 0, "init comes from an invalid run")
        if init.model is not None and blank.model is not None:
            init = _with_slots(init, blank.model.slots)
        for i, (leaf, example) in enumerate(zip(*map(jax.tree.leaves, (init, blank)), strict=True)):
            self.added[ranked(f"init/{i}", example.ndim)] = leaf


def add_rates(problem: Problem, rates: dict[str, Any]) -> dict[str, Callable]:
    """Adds those of `rates` that are numbers to `problem`, and returns those that are schedules."""
    schedules = {name: rate for name, rate in rates.items() if callable(rate)}
    for name, rate in rates.items():
        if name not in schedules:
            problem.number(name, rate, "from 0 to 1, or a schedule", 1)
        elif np.shape(found := jax.eval_shape(rate, np.int32(0))) != ():
            raise ValueError(f"the schedule {name} must return one number; found {found}")
    return schedules


def add_initial_values(problem: Problem, values: Any, num_states: int) -> None:
    """Adds a number or `[..., S]` as "values", with a last axis of length 1 for the former."""
    array = as_floats("initial_values", values, problem.dtype)
    array = array[None] if array.ndim == 0 else with_axes("initial_values", array, (num_states,))
    finite = abs(array) < np.inf
    problem.checks.require(finite, "initial_values must be finite", ("state",), array)
    problem.added["values"] = replace_bad(finite, array)


def fresh_state(q: Array, learner: Learner | None, rules: Any) -> RunState:
    """The state of a run that starts from the action values `q`."""
    run = RunState(jnp.int32(0), Values.of(q), Walk.start(q.dtype))
    return learner.equip(run, rules) if learner else run


@dataclasses.dataclass(frozen=True)
class _Numbered:
    """A simulator's step with int32 states. Under float64, JAX's integers are int64 by default."""

    step: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        match returned := self.step(*arguments):
            case (Array() | int() as moved, reward, done) if jnp.result_type(moved) == np.int64:
                narrow = jnp.asarray(moved).astype(jnp.int32)
                return jnp.where(narrow == moved, narrow, -1), reward, done
        return returned


class _Job(NamedTuple):
    planner: Planner
    options: Any
    shape: tuple[int, int]
    learner: Learner | None
    structure: Any
    resumes: bool


def _plan(member: Member, job: _Job) -> Arrays:
    schedules = {name: found for name in SCHEDULED if (found := member.function(name))}
    rules, sampler = Rules(member.arrays, schedules), member.sampler
    states = jnp.arange(job.shape[0], dtype=jnp.int32)
    allowed, spent = jax.vmap(sampler.allowed)(states), jax.vmap(sampler.is_spent)(states)
    q = jnp.where(spent, 0, member.arrays["values"])[:, None]
    if job.resumes:
        leaves = (member.arrays[f"init/{i}"] for i in range(job.structure.num_leaves))
        run = job.structure.unflatten(leaves)
        # An agent with a learned model is not told that a state has become terminal.
        kept = (run.values.q > -np.inf) & (bool(job.learner) | ~spent[:, None])
        q = jnp.where(allowed, jnp.where(kept, run.values.q, q), -np.inf)
        stranded = (run.walk.position >= 0) & sampler.is_spent(jnp.maximum(run.walk.position, 0))
        restart = dataclasses.replace(Walk.start(q.dtype), total_reward=run.walk.total_reward)
        walk = jax.tree.map(lambda a, b: jnp.where(stranded, a, b), restart, run.walk)
        run = run.replace(values=Values.of(q, run.values), walk=walk)
        run = job.learner.admit(run) if job.learner else run
    else:
        run = fresh_state(jnp.where(allowed, q, -np.inf), job.learner, rules)
    run, results = job.planner(member, rules, run, job.options)
    # Overflow spoils values, and so does a policy function that names a forbidden action.
    results["status"] = status_unless_unsound(run.values.is_finite(allowed), results["status"])
    return results | {f"state/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(run))}


@functools.lru_cache(256)
def _blank(shape: tuple, dtype: np.dtype, learner: Learner | None, kinds: tuple) -> RunState:
    q = jax.ShapeDtypeStruct(shape, dtype)
    return jax.eval_shape(lambda q: fresh_state(q, learner, kinds), q)


def _origin(run: RunState) -> str:
    if run.model is None:
        return "q_planning or rtdp"
    if run.queue is not None:
        return "prioritized_sweeping"
    return "dyna_q" if run.last_tried is None else "dyna_q_plus"


def _with_slots(run: RunState, slots: int) -> RunState:
    """`run` with room for more outcomes of each pair."""
    model = run.model
    if model is None or model.slots == slots:
        return run

    def widen(array: Array, size: int, fill: int) -> Array:
        widths = [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])]
        return jnp.pad(array, widths, constant_values=fill)

    states, actions = model.counts.shape[-3:-1]
    links = len(no_links(states, actions, slots))
    model = dataclasses.replace(
        model,
        successors=widen(model.successors, slots, UNUSED),
        counts=widen(model.counts, slots, 0),
        rewards=widen(model.rewards, slots, 0),
    )
    return run.replace(
        model=model, links=None if run.links is None else widen(run.links, links, -1)
    )


@jax.jit
def _survey(arrays: Arrays, spent: Array) -> tuple[Array, Array]:
    """The most outcomes of any pair in play, and whether an episode can end at all."""
    if WIDEST in arrays:
        return arrays[WIDEST], arrays[SOME_DONE] | spent.any(-1)
    possible, stops = arrays["probabilities"] > 0, arrays.get("termination", 0) > 0
    in_play = arrays.get("allowed", True) & ~spent[..., None]
    ends = (stops | (possible & arrays.get("done", False)).any(-1)) & in_play
    counts = possible.sum(-1) + stops
    if "extra_pairs" in arrays:
        possible = arrays["extra_probabilities"] > 0
        counts += extra_totals(arrays, possible)
        ends |= in_play & (extra_totals(arrays, possible & arrays.get("extra_done", False)) > 0)
    widest = jnp.where(in_play, counts, 0).max((-2, -1))
    return widest, ends.any((-2, -1)) | spent.any(-1)
