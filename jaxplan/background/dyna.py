"""Agents that learn a model while they act, and plan with it between their steps."""

from typing import Any, Literal, TypedDict, Unpack

from jax import Array
from jax.typing import ArrayLike

from jaxplan.background.interaction import Length, epsilon_greedy, interact
from jaxplan.background.learners import Learner
from jaxplan.background.records import Run, RunState
from jaxplan.background.rules import Rules, Schedule
from jaxplan.background.task import MOST_SLOTS, Background, add_initial_values
from jaxplan.models.checks import as_numbers
from jaxplan.models.mdp import MDP
from jaxplan.models.simulator import Simulator
from jaxplan.operators.batching import Arrays, ranked
from jaxplan.operators.problem import Problem, static_count
from jaxplan.tasks.member import Member

Update = Literal["expected", "sample"]


class Extras(TypedDict, total=False):
    """The less usual keywords of the Dyna family, described under `dyna_q`."""

    record_every: int
    initial_values: ArrayLike
    start: ArrayLike | None
    deterministic: ArrayLike | None
    max_outcomes: int | None
    num_states: int | None


def dyna_q(
    key: Array,
    mdp: MDP | Simulator,
    discount: ArrayLike,
    *,
    planning_steps: ArrayLike,
    num_steps: int | None = None,
    num_episodes: int | None = None,
    step_size: ArrayLike | Schedule = 0.1,
    epsilon: ArrayLike | Schedule = 0.1,
    max_episode_steps: ArrayLike | None = None,
    init: RunState | None = None,
    update: Update = "expected",
    **extras: Unpack[Extras],
) -> Run:
    """Q-learning, with `planning_steps` more updates from a learned model after each real step.

    Each of those takes a random visited state and a random action already taken there.

    Args:
        key: `[...]`. The same key with `init` gives what one longer run would have.
        mdp: the world, which the agent only samples.
        discount: `[...]`.
        planning_steps: `[...]`. 0 gives Q-learning.
        num_steps: how many real steps to take, static under `jit`.
        num_episodes: or how many episodes to finish.
        step_size: `[...]`, or a function of the real steps so far, such as an optax schedule.
        epsilon: likewise, the chance of a random action. Ties are broken at random too.
        max_episode_steps: `[...]`, when to start afresh. The last step still counts on the value
            of the state that it reached.
        init: the `state` of an earlier run, on a model with as many states and actions.
        update: whether planning aims at the mean over the outcomes seen, or at a sample of them.
            These are the same in a deterministic world.
        **extras:
            record_every: keep the last of every so many steps or episodes in the curves.
            initial_values: a number or `[..., S]`, the first value of each action. 0 by default.
            start: states `[...]` or a distribution `[..., S]`, in place of the model's start.
            deterministic: `[...]`, whether to remember only the last outcome of a pair, and not
                count them all. By default, whether `mdp` is deterministic.
            max_outcomes: how many outcomes of a pair to tell apart, at most 256. By default as
                many as `mdp` has, or 16 for a simulator. More are merged without bias.
            num_states: S, for a `Simulator`. Its states must be integers from 0 to S - 1.
    """
    length = (num_steps, num_episodes, max_episode_steps)
    settings = {"planning_steps": planning_steps, "step_size": step_size, "epsilon": epsilon}
    return _run(key, mdp, discount, length, settings, init, update, extras)


def dyna_q_plus(
    key: Array,
    mdp: MDP | Simulator,
    discount: ArrayLike,
    *,
    planning_steps: ArrayLike,
    bonus: ArrayLike = 1e-3,
    num_steps: int | None = None,
    num_episodes: int | None = None,
    step_size: ArrayLike | Schedule = 0.1,
    epsilon: ArrayLike | Schedule = 0.1,
    max_episode_steps: ArrayLike | None = None,
    init: RunState | None = None,
    update: Update = "expected",
    **extras: Unpack[Extras],
) -> Run:
    """`dyna_q` that plans as if pairs paid more, the longer they have gone untried.

    Planning adds `bonus * sqrt(real steps since the pair was taken)` to the reward. It also draws
    the untried actions of visited states, which it takes to stay put and pay 0.
    """
    length = (num_steps, num_episodes, max_episode_steps)
    settings = {"planning_steps": planning_steps, "step_size": step_size, "epsilon": epsilon}
    return _run(key, mdp, discount, length, settings | {"bonus": bonus}, init, update, extras)


def prioritized_sweeping(
    key: Array,
    mdp: MDP | Simulator,
    discount: ArrayLike,
    *,
    planning_steps: ArrayLike,
    threshold: ArrayLike = 0.0,
    num_steps: int | None = None,
    num_episodes: int | None = None,
    step_size: ArrayLike | Schedule = 0.1,
    epsilon: ArrayLike | Schedule = 0.1,
    max_episode_steps: ArrayLike | None = None,
    init: RunState | None = None,
    **extras: Unpack[Extras],
) -> Run:
    """`dyna_q` that updates the pairs with the largest errors first, working backwards.

    A real step updates nothing itself. It queues its pair, if the error of its value under the
    learned model is above `threshold`. Then up to `planning_steps` times, the first pair in the
    queue is updated, and those predicted to lead to its state are queued likewise.
    """
    length = (num_steps, num_episodes, max_episode_steps)
    settings = {"planning_steps": planning_steps, "step_size": step_size, "epsilon": epsilon}
    settings |= {"threshold": threshold}
    return _run(key, mdp, discount, length, settings, init, "expected", extras)


def add_learner(
    problem: Problem, settings: dict[str, Any], update: str, slots: Any, deterministic: Any
) -> Learner:
    """Adds the `settings` of a learner but for its rates, and returns what is static in them."""
    if update not in ("expected", "sample"):
        raise ValueError(f"update must be 'expected' or 'sample'; found {update!r}")
    if static_count("max_outcomes", slots, 1) > MOST_SLOTS:
        raise ValueError(f"max_outcomes must be at most {MOST_SLOTS}; found {slots}")
    problem.count("planning_steps", settings["planning_steps"], 0)
    for name in {"bonus", "threshold"} & set(settings):
        problem.number(name, settings[name], "finite and not negative")
    if deterministic is not None:
        flags = as_numbers("deterministic", deterministic)
        problem.checks.require((flags == 0) | (flags == 1), "deterministic must be true or false")
        problem.added[ranked("deterministic", 0)] = flags.astype(bool)
    return Learner(int(slots), update == "sample")


def _run(
    key: Array,
    mdp: MDP | Simulator,
    discount: ArrayLike,
    counts: tuple[Any, Any, Any],
    settings: dict[str, Any],
    init: RunState | None,
    update: str,
    extras: Extras,
) -> Run:
    if unknown := sorted(set(extras) - set(Extras.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    task = Background(key, mdp, discount, extras.get("start"), extras.get("num_states"))
    length = task.length(*counts, extras.get("record_every", 1))
    task.rates(step_size=settings["step_size"], epsilon=settings["epsilon"])
    add_initial_values(task, extras.get("initial_values", 0), task.shape[0])
    slots = extras.get("max_outcomes")
    slots = min(task.slots, MOST_SLOTS) if slots is None else slots
    learner = add_learner(task, settings, update, slots, extras.get("deterministic"))
    return task.launch(_live, (learner, length), init, learner)


def _live(
    member: Member, rules: Rules, run: RunState, options: tuple[Learner, Length]
) -> tuple[RunState, Arrays]:
    learner, length = options
    return interact(
        member,
        rules,
        run,
        length,
        epsilon_greedy(rules),
        lambda run, *seen: learner.learn(run, rules, *seen),
    )
