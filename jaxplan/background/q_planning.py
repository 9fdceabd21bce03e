"""One-step updates of action values from a given model, in an order of the user's choice."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.background import interaction
from jaxplan.background.learned_model import ENDED, Transition
from jaxplan.background.records import Run, RunState
from jaxplan.background.rules import Luck, Rules, Schedule
from jaxplan.background.task import Background, add_initial_values
from jaxplan.models.mdp import MDP
from jaxplan.models.simulator import Simulator
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays
from jaxplan.operators.bits import nth_word, uniform_below
from jaxplan.operators.in_place import Flag, divide, get, repeat, settled
from jaxplan.operators.lanes import total
from jaxplan.operators.problem import NO_LIMIT, Problem
from jaxplan.operators.sampling import Noise, TableSampler
from jaxplan.tasks.member import Member
from jaxplan.tasks.task import example_key

# Step sizes of 1 / n ** this converge far sooner than 1 / n where values depend on each other.
_DECAY = 0.7


class _Options(NamedTuple):
    expected: bool
    order: str
    follows: bool


def q_planning(
    key: Array,
    model: MDP | Simulator,
    discount: ArrayLike,
    *,
    num_updates: ArrayLike,
    step_size: ArrayLike | Schedule | None = None,
    update: Literal["sample", "expected"] = "sample",
    order: Literal["random", "sweep", "trajectory"] = "random",
    policy: ArrayLike | None = None,
    epsilon: ArrayLike | Schedule = 0.1,
    max_episode_steps: ArrayLike | None = None,
    initial_values: ArrayLike = 0,
    start: ArrayLike | None = None,
    num_states: int | None = None,
    init: RunState | None = None,
) -> Run:
    """Moves one action value at a time toward its reward plus the value of what follows.

    Args:
        key, discount, initial_values, start, num_states, init: as in `dyna_q`.
        model: an `MDP`, or for sample updates a `Simulator`.
        num_updates: `[...]`.
        step_size: `[...]`, or a function of the updates so far. The default is 1 for expected
            updates, and `n ** -0.7` for the nth sample update of a pair, which converges. A policy
            function that reads its key can only be sampled, so it gets the latter in either case.
        update: whether to draw one outcome, or to take the mean over all of them.
        order: pairs at random; or each in turn; or along episodes. Terminal states and forbidden
            actions are passed over.
        policy: to evaluate, in any form that `rollout` takes. By default the values are optimal.
        epsilon: how often episodes leave the policy, or the greedy action, for a random one.
        max_episode_steps: `[...]`, when an episode starts afresh.
    """
    if update not in ("sample", "expected"):
        raise ValueError(f"update must be 'sample' or 'expected'; found {update!r}")
    if order not in ("random", "sweep", "trajectory"):
        raise ValueError(f"order must be 'random', 'sweep' or 'trajectory'; found {order!r}")
    task = Background(key, model, discount, start, num_states)
    if update == "expected":
        if isinstance(model, Simulator):
            raise ValueError("expected updates need an MDP; a Simulator can only be sampled")
        task.expectations()
    task.count("num_updates", num_updates, 0)
    if max_episode_steps is not None:
        task.count("max_episode_steps", max_episode_steps, 1)
    add_initial_values(task, initial_values, task.shape[0])
    if policy is not None:
        task.policy("policy", policy)
        if not callable(policy):
            # The task keeps a stochastic policy only in a form to draw from.
            Problem.policy(task, "policy", policy)
    if step_size is None and update == "expected" and not _draws(policy):
        step_size = 1
    task.rates(epsilon=epsilon, **{} if step_size is None else {"step_size": step_size})
    return task.launch(_plan, _Options(update == "expected", order, policy is not None), init)


def _plan(
    member: Member, rules: Rules, run: RunState, options: _Options
) -> tuple[RunState, Arrays]:
    def learn(run: RunState, luck: Luck, step: Transition, active: Flag) -> RunState:
        def worth(state: Array) -> Array:
            return rules["discount"] * _state_value(member, run, luck, state, options.follows)

        pair = (step.state, step.action)
        if options.expected:
            assert isinstance(member.sampler, TableSampler)
            target = member.sampler.expected(*pair, worth)
        else:
            ahead = worth(jnp.maximum(step.successor, 0))
            target = step.reward + jnp.where(step.successor == ENDED, 0, ahead)
        if "step_size" in rules:
            step_size = rules.at("step_size", run.values.total)
        else:
            step_size = (get(run.values.counts, *pair) + 1).astype(target.dtype) ** -_DECAY
        pair, target, step_size = settled((pair, target, step_size))
        return run.replace(values=run.values.update(pair, target, step_size, active))

    def follow(run: RunState, state: Array, luck: Luck, _: Array) -> tuple[RunState, Array]:
        action, allowed = member.act(luck.noise, state)
        anything = run.values.choose(state, True, luck.noise.for_action)
        return run, jnp.where(rules.explores(run.steps, luck) | ~allowed, anything, action)

    if options.order != "trajectory":
        return _visit_pairs(member, rules, run, options, learn)
    choose = follow if options.follows else interaction.epsilon_greedy(rules)
    return interaction.interact(member, rules, run, interaction.Length(), choose, learn)


def _draws(policy: Any) -> bool:
    """Whether `policy` is a function that reads its key."""
    if not callable(policy):
        return False
    key = jax.eval_shape(example_key)
    trace = jax.make_jaxpr(policy)(key, jax.ShapeDtypeStruct((), jnp.int32)).jaxpr
    return any(read is trace.invars[0] for equation in trace.eqns for read in equation.invars)


def _state_value(member: Member, run: RunState, luck: Luck, state: Array, follows: bool) -> Array:
    if not follows:
        return run.values.best(state)
    if "weights" in member.arrays:
        weights = get(member.arrays["weights"], state)
        return total(jnp.where(weights > 0, weights * get(run.values.q, state), 0))
    action, allowed = member.act(Noise(nth_word(luck.for_planning, state), luck.for_merging), state)
    return jnp.where(allowed, get(run.values.q, state, action), jnp.nan)


def _visit_pairs(
    member: Member, rules: Rules, run: RunState, options: _Options, learn: interaction.Learn
) -> tuple[RunState, Arrays]:
    """Updates pairs in turn or at random. `run.steps` counts those passed over as well."""
    pairs, actions, sampler = run.values.q.size, run.values.q.shape[1], member.sampler

    def in_play(pair: Array) -> Array:
        state, action = divide(pair, actions)
        return sampler.permits(state, action) & ~sampler.is_spent(state)

    def visit(loop: tuple, luck: Luck, active: Array) -> tuple:
        run, done, _ = loop
        pair = divide(run.steps, pairs)[1]
        if options.order == "random":
            pair = uniform_below(pairs, luck.for_action)[0]
        state, action = divide(pair, actions)
        if options.expected:
            seen, sound = Transition(state, action, member.discount, state), jnp.asarray(True)
        else:
            seen, sound = interaction.observe(member, run, luck.noise, state, action)
        wanted = active & in_play(pair)
        sound = ~wanted | (sound & rules.in_range(run.values.total))
        run = learn(run, luck, seen, wanted & sound)
        return run.replace(steps=run.steps + 1), done + wanted, sound

    first = repeat(
        lambda pair: (pair < pairs) & ~in_play(jnp.minimum(pair, pairs - 1)),
        lambda pair, _: pair + 1,
        jnp.int32(0),
    )
    stop = jnp.where(first < pairs, rules["num_updates"], 0)
    run, done, sound = interaction.take_steps(
        rules,
        lambda loop: loop[2] & (loop[1] < stop) & (loop[0].steps < NO_LIMIT),
        visit,
        (run, jnp.int32(0), jnp.asarray(member.arrays.get("valid", True))),
    )
    status = jnp.where(done < stop, int(Status.MAX_ITERATIONS), int(Status.CONVERGED))
    return run, {"status": interaction.status_unless_unsound(sound, status)}
