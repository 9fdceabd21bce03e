"""The loop in which an agent acts, sees what happens, and learns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.background.learned_model import ENDED, Transition
from jaxplan.background.records import RunState, Walk
from jaxplan.background.rules import Luck, Rules
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays
from jaxplan.operators.block import add_exactly
from jaxplan.operators.in_place import get, put, repeat, settled
from jaxplan.operators.problem import NO_LIMIT
from jaxplan.operators.sampling import Noise, draw
from jaxplan.tasks.member import EPISODE_CAP, Member

# A random walk on a grid needs a few steps for each pair to find a far corner.
_CAP_PER_PAIR = 25
# Random words are made for this many steps at a time, in vector registers.
_BLOCK = 64

# (run, state, luck, active) -> (run, action)
Choose = Callable[[RunState, Array, Luck, Array], tuple[RunState, Array]]
# (run, luck, transition, active) -> run
Learn = Callable[[RunState, Luck, Transition, Array], RunState]


class Length(NamedTuple):
    """How long a run is, and which curves it keeps. With neither count it lasts "num_updates"."""

    steps: int | None = None
    episodes: int | None = None
    record_every: int = 1


class _Loop(NamedTuple):
    run: RunState
    curves: Arrays
    done: Array
    cut: Array
    sound: Array


def epsilon_greedy(rules: Rules) -> Choose:
    """A best action, or with probability epsilon any."""

    def choose(run: RunState, state: Array, luck: Luck, _: Array) -> tuple[RunState, Array]:
        explore = rules.explores(run.steps, luck)
        return run, run.values.choose(state, explore, luck.noise.for_action)

    return choose


def interact(
    member: Member, rules: Rules, run: RunState, length: Length, choose: Choose, learn: Learn
) -> tuple[RunState, Arrays]:
    """`run` after acting in the `member`'s model, and its curves and "status"."""
    in_episodes = length.episodes is not None
    count = length.episodes if in_episodes else length.steps
    cap = min(max(EPISODE_CAP, _CAP_PER_PAIR * run.values.q.size), NO_LIMIT)
    limit = member.arrays.get("max_episode_steps", cap if in_episodes else NO_LIMIT)
    stop = rules["num_updates"] if count is None else count

    def step(loop: _Loop, luck: Luck, active: Array) -> _Loop:
        run = loop.run
        state = _position(rules, luck, run.walk.position)
        run, action = choose(run, state, luck, active)
        seen, sound = observe(member, run, luck.noise, state, action)
        sound &= rules.in_range(run.steps)
        run = learn(run, luck, seen, active & sound)

        ended, steps = seen.successor == ENDED, run.walk.episode_steps + 1
        cut = ~ended & (steps >= limit)
        earned = add_exactly(run.walk.episode_return, seen.reward)
        total = add_exactly(run.walk.total_reward, seen.reward)
        now = {"cumulative_reward": total[0], "episode_returns": earned[0]}
        now |= {"episode_lengths": steps, "episode_truncated": cut}
        place, over = loop.done // length.record_every, ended | cut
        walk = Walk(
            jnp.where(over, -1, seen.successor),
            jnp.where(over, 0, steps),
            (jnp.where(over, 0, earned[0]), jnp.where(over, 0, earned[1])),
            total,
        )
        return _Loop(
            run.replace(steps=run.steps + 1, walk=walk),
            {
                name: put(curve, place, now[name], active) if curve.size else curve
                for name, curve in loop.curves.items()
            },
            loop.done + (over if in_episodes else 1),
            loop.cut + cut,
            sound,
        )

    def going(loop: _Loop) -> Array:
        return loop.sound & (loop.done < stop) & (loop.run.steps < NO_LIMIT)

    zero, valid = jnp.int32(0), jnp.asarray(member.arrays.get("valid", True))
    end = take_steps(rules, going, step, _Loop(run, _curves(length, member), zero, zero, valid))
    truncated = end.done < stop
    if in_episodes and "max_episode_steps" in member.arrays:
        truncated |= (end.cut == stop) & (end.cut > 0) & rules["can_end"]
    elif in_episodes:
        truncated |= end.cut > 0
    status = jnp.where(truncated, int(Status.TRUNCATED), int(Status.CONVERGED))
    return end.run, end.curves | {"status": status_unless_unsound(end.sound, status)}


def take_steps(
    rules: Rules,
    going: Callable[[Any], Array],
    step: Callable[[Any, Luck, Array], Any],
    loop: Any,
) -> Any:
    """Repeats `step(loop, luck, active)`. A loop's first item is a run, whose steps it counts."""

    def take_a_block(loop: Any, _: Array) -> Any:
        first = loop[0].steps
        words = rules.luck(first + np.arange(_BLOCK, dtype=np.int32))

        def one(loop: Any, active: Array) -> Any:
            return step(loop, Luck(*(get(each, loop[0].steps - first) for each in words)), active)

        return repeat(lambda loop: going(loop) & (loop[0].steps - first < _BLOCK), one, loop)

    return repeat(going, take_a_block, loop)


def observe(
    member: Member, run: RunState, noise: Noise, state: Array, action: Array
) -> tuple[Transition, Array]:
    """A draw from the model, and whether it `is_sound`. Reaching a spent state ends an episode."""
    moved, reward, ended = member.sampler.step(noise, state, action)
    ended |= member.sampler.is_spent(moved)
    seen = Transition(state, action, reward, jnp.where(ended, ENDED, moved))
    return settled((seen, is_sound(run, moved, reward, ended)))


def is_sound(run: RunState, moved: Array, reward: Array, ended: Array) -> Array:
    """Whether a step has a finite reward, and ends or leads to a state with an action."""
    known = (moved >= 0) & (moved < len(run.values.q)) & (run.values.best(moved) > -jnp.inf)
    return jnp.isfinite(reward) & (ended | known)


def status_unless_unsound(sound: Array, status: Array | int) -> Array:
    """`status`, or `INVALID` where not `sound`."""
    return jnp.where(sound, status, int(Status.INVALID)).astype(jnp.int32)


def _position(rules: Rules, luck: Luck, position: Array) -> Array:
    """`position`, or between episodes a start."""
    if "start_thresholds" not in rules:
        return jnp.where(position < 0, rules["start_state"], position)

    def start(nowhere: Array, _: Array) -> Array:
        # This is row 0. Were it a constant, XLA would move the search out, and run it every step.
        return draw(rules["start_thresholds"], nowhere + 1, luck.for_starting)

    return repeat(lambda position: position < 0, start, position)


def _curves(length: Length, member: Member) -> Arrays:
    """Room for the last step or episode of each `record_every`."""
    dtypes: dict = {} if length.steps is None else {"cumulative_reward": member.dtype}
    if length.episodes is not None:
        dtypes = {"episode_lengths": jnp.int32, "episode_returns": member.dtype}
        dtypes["episode_truncated"] = bool
    size = -(-(length.steps or length.episodes or 0) // length.record_every)
    return {name: jnp.zeros(size, dtype) for name, dtype in dtypes.items()}
