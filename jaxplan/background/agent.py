"""The steps of a Dyna agent, for a loop that the user runs, such as a Gymnasium environment's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.background import interaction
from jaxplan.background.dyna import Update, add_learner
from jaxplan.background.learned_model import ENDED, Transition
from jaxplan.background.learners import Learner
from jaxplan.background.records import RunState
from jaxplan.background.rules import Rules, Schedule
from jaxplan.background.task import DEFAULT_SLOTS, add_initial_values, add_rates, fresh_state
from jaxplan.models.checks import Checks, as_floats, as_numbers, common_batch
from jaxplan.models.keys import typed_keys
from jaxplan.models.numerics import is_traced
from jaxplan.models.status import Checked, Status
from jaxplan.operators.batching import Arrays, batch_shape, ranked
from jaxplan.operators.bits import key_words
from jaxplan.operators.in_place import get
from jaxplan.operators.problem import Problem, static_count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Agent(Checked):
    """A member of the Dyna family, or a batch of them. Make one with `Agent.start`.

    Given the same key and transitions, it does exactly what `dyna_q` and its kin do.

    Attributes:
        state: what it has learned. A run can go on from it as `init`.
        status: `[...]`, `Status.INVALID` once it has been given bad traced input.
    """

    state: RunState
    status: Array
    _numbers: Arrays
    _learner: Learner = dataclasses.field(metadata={"static": True})
    _schedules: tuple[tuple[str, Schedule], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def start(
        cls,
        key: Array,
        num_states: int,
        num_actions: int,
        discount: ArrayLike,
        *,
        planning_steps: ArrayLike,
        step_size: ArrayLike | Schedule = 0.1,
        epsilon: ArrayLike | Schedule = 0.1,
        bonus: ArrayLike | None = None,
        threshold: ArrayLike | None = None,
        update: Update = "expected",
        allowed: ArrayLike | None = None,
        initial_values: ArrayLike = 0,
        deterministic: ArrayLike = False,
        max_outcomes: int = DEFAULT_SLOTS,
    ) -> "Agent":
        """Dyna-Q; or with a `bonus`, Dyna-Q+; or with a `threshold`, prioritized sweeping.

        `allowed` is a mask `[..., S, A]`. The other arguments are those of `dyna_q`.
        """
        shape = (
            static_count("num_states", num_states, 1),
            static_count("num_actions", num_actions, 1),
        )
        if threshold is not None and (bonus is not None or update == "sample"):
            raise ValueError(
                "prioritized sweeping, which threshold asks for, takes no bonus or samples"
            )
        problem = _Settings(discount)
        given = {"bonus": bonus, "threshold": threshold}
        given = {name: value for name, value in given.items() if value is not None}
        given["planning_steps"] = planning_steps
        deterministic = as_numbers("deterministic", deterministic)
        learner = add_learner(problem, given, update, max_outcomes, deterministic)
        schedules = add_rates(problem, {"step_size": step_size, "epsilon": epsilon})
        add_initial_values(problem, initial_values, shape[0])
        mask = np.ones(shape, bool) if allowed is None else allowed
        mask = problem.checks.flags("allowed", mask, {"state": shape[0], "action": shape[1]})
        problem.added |= {"allowed": mask, ranked("key", 1): key_words(typed_keys(key))}
        return _start(problem.arrays(), learner, tuple(schedules.items()))

    @property
    def q_values(self) -> Array:
        """`[..., S, A]`, with -inf where the action is not allowed."""
        q = self.state.values.q
        return jnp.where(self.converged[..., None, None], q, jnp.nan)

    def act(self, state: ArrayLike) -> Array:
        """The epsilon-greedy action `[...]` in `state` `[...]`. Only `learn` renews its luck."""
        checks = Checks()
        return _act(self, self._index(checks, "state", state, -2), _valid(checks))

    def learn(
        self,
        state: ArrayLike,
        action: ArrayLike,
        reward: ArrayLike,
        next_state: ArrayLike,
        terminated: ArrayLike,
    ) -> "Agent":
        """The agent after one real transition, and the planning that follows. All are `[...]`.

        `terminated` says that nothing follows. Leave it false where a time limit cut the episode
        short, so that the value of `next_state` still counts.
        """
        checks = Checks()
        reward = as_floats("reward", self._for_each("reward", reward), self.state.values.q.dtype)
        checks.require(abs(reward) < np.inf, "reward must be finite", (), reward)
        ended = self._for_each("terminated", terminated)
        checks.require((ended == 0) | (ended == 1), "terminated must be true or false", (), ended)
        ended = ended.astype(bool)
        step = Transition(
            self._index(checks, "state", state, -2),
            self._index(checks, "action", action, -1),
            reward,
            self._index(checks, "next_state", next_state, -2, unless=ended),
        )
        agent = _learn(self, step, ended, _valid(checks))
        # The mask is on the device, so it is fetched only to explain a failure.
        if not is_traced(agent.status) and np.asarray(agent.status).any():
            self._require_allowed(step, ended)
        return agent

    def _require_allowed(self, step: Transition, ended: Any) -> None:
        allowed, checks = np.asarray(self.state.values.q) > -np.inf, Checks()
        members, failed = np.indices(self.status.shape), ~np.asarray(self.converged)
        ok = allowed[(*members, step.state, step.action)] | failed
        checks.require(ok, "action must be allowed in its state", (), step.action)
        ok = allowed[(*members, step.successor)].any(-1) | ended | failed
        checks.require(ok, "next_state must allow an action, unless terminated", (), step.successor)

    def _index(self, checks: Checks, name: str, value: Any, axis: int, unless: Any = None) -> Array:
        size = self.state.values.q.shape[axis]
        return checks.indices(name, self._for_each(name, value), size, (), unless)

    def _for_each(self, name: str, value: Any) -> Any:
        array = as_numbers(name, value)
        if (
            array.ndim
            and common_batch({name: array.shape, "agent": self.status.shape}) != self.status.shape
        ):
            raise ValueError(
                f"{name} has shape {list(array.shape)}, but the batch of agents has "
                f"{list(self.status.shape)}; start it with one key for each"
            )
        return array

    @property
    def _rules(self) -> Rules:
        return Rules(self._numbers, dict(self._schedules))


class _Settings(Problem):
    """The checks of a `Problem`, with no model."""

    def __init__(self, discount: Any) -> None:
        self._without_a_model(discount)


def _valid(checks: Checks) -> Any:
    return np.True_ if checks.valid is None else checks.valid


def _each(function: Callable[..., Any], batch: tuple[int, ...]) -> Callable[..., Any]:
    for _ in batch:
        function = jax.vmap(function)
    return function


def _stretch(tree: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, batch), tree)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _start(arrays: Arrays, learner: Learner, schedules: tuple) -> Agent:
    def start(own: Arrays) -> Agent:
        numbers = {name.partition("#")[0]: array for name, array in own.items()}
        q = jnp.where(numbers.pop("allowed"), numbers.pop("values")[:, None], -np.inf)
        status = interaction.status_unless_unsound(
            numbers.pop("valid", True), int(Status.CONVERGED)
        )
        return Agent(fresh_state(q, learner, numbers), status, numbers, learner, schedules)

    batch = batch_shape(arrays)
    whole = {
        name: jnp.broadcast_to(array, batch + array.shape[len(batch_shape({name: array})) :])
        for name, array in arrays.items()
    }
    return _each(start, batch)(whole)


@jax.jit
def _act(agent: Agent, state: Array, valid: Array) -> Array:
    def act(agent: Agent, state: Array, valid: Array) -> Array:
        rules, run = agent._rules, agent.state
        _, action = interaction.epsilon_greedy(rules)(run, state, rules.luck(run.steps), valid)
        return jnp.where(valid & agent.converged & (run.values.best(state) > -np.inf), action, -1)

    return _each(act, agent.status.shape)(agent, *_stretch((state, valid), agent.status.shape))


@jax.jit
def _learn(agent: Agent, step: Transition, ended: Array, valid: Array) -> Agent:
    def learn(agent: Agent, step: Transition, ended: Array, valid: Array) -> Agent:
        rules, run = agent._rules, agent.state
        valid &= agent.converged & rules.in_range(run.steps)
        valid &= interaction.is_sound(run, step.successor, step.reward, ended)
        valid &= get(run.values.q, step.state, step.action) > -np.inf
        step = step._replace(successor=jnp.where(ended, ENDED, step.successor))
        run = agent._learner.learn(run, rules, rules.luck(run.steps), step, valid)
        return dataclasses.replace(
            agent,
            state=run.replace(steps=jnp.where(valid, run.steps + 1, -1)),
            status=interaction.status_unless_unsound(valid, agent.status),
        )

    batch = agent.status.shape
    return _each(learn, batch)(agent, *_stretch((step, ended, valid), batch))
