"""What Dyna-Q, Dyna-Q+ and prioritized sweeping do with one real transition.

After Sutton and Barto, Reinforcement Learning: An Introduction, 2nd edition, chapter 8.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.background.learned_model import ENDED, UNUSED, LearnedModel, Transition
from jaxplan.background.predecessors import for_predecessors, no_links, relink
from jaxplan.background.priority_queue import Queue
from jaxplan.background.records import RunState
from jaxplan.background.rules import Luck, Rules
from jaxplan.background.values import Values
from jaxplan.operators.bits import nth_word
from jaxplan.operators.in_place import Flag, count_to, divide, get, put, repeat, settled

_UNROLL_ON_ACCELERATORS = 8


class Learner(NamedTuple):
    """A member of the Dyna family, which its `rules` pick: a "bonus", a "threshold" or neither.

    Attributes:
        slots: how many outcomes of a pair its model tells apart.
        samples: whether a planning update draws one of them, instead of taking their mean.
    """

    slots: int
    samples: bool = False

    def equip(self, run: RunState, rules: Any) -> RunState:
        """`run` with an empty model, and whatever else the `rules` need."""
        q = run.values.q
        states, actions = q.shape
        run = run.replace(model=LearnedModel.empty(states, actions, self.slots, q.dtype))
        if "bonus" in rules:
            run = run.replace(last_tried=jnp.zeros(q.shape, jnp.int32))
        if "threshold" in rules:
            links = no_links(states, actions, self.slots)
            run = run.replace(queue=Queue.empty(q.size, q.dtype), links=links)
        return run

    def admit(self, run: RunState) -> RunState:
        """`run` on a model that may allow new actions, which Dyna-Q+ must be drawn to try."""
        if run.model is None or run.last_tried is None:
            return run
        ranks = run.model.ranks

        def in_state(state: Array, model: LearnedModel, active: Array) -> LearnedModel:
            return _assume_staying(model, run.values, state, active & (get(ranks, state) >= 0))

        return run.replace(model=count_to(len(ranks), in_state, run.model))

    def learn(
        self, run: RunState, rules: Rules, luck: Luck, step: Transition, active: Flag
    ) -> RunState:
        """`run` after learning from the real `step`, and planning."""
        if "threshold" in rules:
            return _sweep_by_priority(run, rules, luck, step, active)
        return _dyna(run, rules, luck, step, self.samples, active)


def _worth(values: Values, rules: Rules) -> Callable[[Array], Array]:
    return lambda state: rules["discount"] * values.best(state)


def _dyna(
    run: RunState, rules: Rules, luck: Luck, step: Transition, samples: bool, active: Flag
) -> RunState:
    """One Q-learning update, one record, and then updates of random pairs from the model."""
    assert run.model is not None
    step_size = rules.at("step_size", run.steps)
    ahead = jnp.where(step.successor == ENDED, 0, _worth(run.values, rules)(step.successor))
    values = run.values.update((step.state, step.action), step.reward + ahead, step_size, active)

    model, last_tried, forget = run.model, run.last_tried, rules["deterministic"]
    if last_tried is not None:
        first_visit = active & (get(model.ranks, step.state) < 0)
        model = _assume_staying(model, values, step.state, first_visit)
        action, first_try = settled((step.action, get(last_tried, step.state, step.action) == 0))
        last_tried = put(last_tried, (step.state, action), run.steps + 1, active)
        forget |= first_try
    model, _ = model.record(step, forget, luck.for_merging, active)

    def draw(update: Array) -> Array:
        return model.draw_pair(nth_word(luck.for_planning, update))

    def plan(update: Array, carry: tuple, active: Array) -> tuple:
        values, (state, action) = carry[0], divide(carry[1], run.values.q.shape[1])
        word = nth_word(luck.for_planning, ~update) if samples else None
        target = model.target(state, action, _worth(values, rules), word)
        if last_tried is not None:
            waited = run.steps + 1 - get(last_tried, state, action)
            target += rules["bonus"] * jnp.sqrt(waited.astype(target.dtype))
        # Drawing a turn ahead lets the processor overlap the draw with the update.
        return values.update((state, action), target, step_size, active), draw(update + 1)

    wanted = jnp.where(active, rules["planning_steps"], 0)
    planned, _ = count_to(wanted, plan, (values, draw(jnp.int32(0))), _UNROLL_ON_ACCELERATORS)
    # Counting at once lets the compiler drop the count from the loop.
    values = dataclasses.replace(planned, total=values.total_after(wanted))
    return run.replace(values=values, model=model, last_tried=last_tried)


def _assume_staying(
    model: LearnedModel, values: Values, state: Array, active: Flag
) -> LearnedModel:
    """Models each action of `state` that has no outcome yet as staying there for nothing."""

    def assume(action: Array, model: LearnedModel, active: Array) -> LearnedModel:
        stay = Transition(state, action, jnp.zeros((), values.q.dtype), state)
        allowed = get(values.q, state, action) > -np.inf
        unknown = get(model.successors, state, action, 0) == UNUSED
        _, wanted = settled((action, active & allowed & unknown))
        return model.record(stay, True, jnp.uint32(0), wanted)[0]

    return count_to(settled(active * jnp.int32(values.q.shape[1])), assume, model)


def _sweep_by_priority(
    run: RunState, rules: Rules, luck: Luck, step: Transition, active: Flag
) -> RunState:
    """One record, and then updates of the pairs whose values are furthest from their targets."""
    assert run.model is not None and run.queue is not None and run.links is not None
    step_size, actions = rules.at("step_size", run.steps), run.values.q.shape[1]
    model, change = run.model.record(step, rules["deterministic"], luck.for_merging, active)
    links = relink(run.links, model, step, change, active)

    def enqueue(values: Values) -> Callable[[Array, Array, Queue, Flag], Queue]:
        def by_error(state: Array, action: Array, queue: Queue, active: Flag) -> Queue:
            old = get(values.q, state, action)
            error = abs(model.target(state, action, _worth(values, rules)) - old)
            wanted = active & (error > rules["threshold"]) & (old > -np.inf)
            return queue.push(state * actions + action, error, wanted)

        return by_error

    def update_first(loop: tuple, active: Array) -> tuple:
        done, values, queue = loop
        queue, pair = queue.pop(active)
        state, action = divide(pair, actions)
        target = model.target(state, action, _worth(values, rules))
        values = values.update((state, action), target, step_size, active)
        return (
            done + 1,
            values,
            for_predecessors(links, model, state, enqueue(values), queue, active),
        )

    _, values, queue = repeat(
        lambda loop: active & (loop[0] < rules["planning_steps"]) & (loop[2].size > 0),
        update_first,
        (jnp.int32(0), run.values, enqueue(run.values)(step.state, step.action, run.queue, active)),
    )
    return run.replace(values=values, model=model, queue=queue, links=links)
