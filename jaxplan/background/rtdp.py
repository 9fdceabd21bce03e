"""Real-time dynamic programming (Barto, Bradtke and Singh, 1995)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.background.interaction import Length, interact
from jaxplan.background.records import Run, RunState
from jaxplan.background.rules import Luck, Rules
from jaxplan.background.task import Background, add_initial_values
from jaxplan.models.checks import as_numbers, replace_bad
from jaxplan.models.mdp import MDP
from jaxplan.operators.batching import Arrays
from jaxplan.operators.in_place import count_to, divide, settled
from jaxplan.operators.sampling import TableSampler
from jaxplan.tasks.member import Member


def rtdp(
    key: Array,
    mdp: MDP,
    discount: ArrayLike,
    *,
    num_episodes: int | None = None,
    initial_values: ArrayLike | None = None,
    num_steps: int | None = None,
    max_episode_steps: ArrayLike | None = None,
    record_every: int = 1,
    start: ArrayLike | None = None,
    init: RunState | None = None,
) -> Run:
    """Value iteration on just the states that the greedy policy visits.

    In each state it gives every allowed action an expected update, and then takes a best one. From
    values that are not too low, it converges to a policy that is optimal from the start.

    Args:
        key, discount, num_episodes, num_steps, max_episode_steps, record_every, start, init: as
            in `dyna_q`.
        mdp: a model or a batch of them.
        initial_values: a number or `[..., S]`, at least the optimal values. The default is the
            least number from 0 up that no backup raises. At discount 1 there is none to trust
            unless every action costs something or may end, and it must then be given.
    """
    if not isinstance(mdp, MDP):
        raise ValueError(f"mdp must be a jaxplan.MDP; found {type(mdp).__name__}")
    task = Background(key, mdp, discount, start, None)
    task.expectations()
    if initial_values is None:
        bound = _optimistic_values(mdp, discount)
        finite = bound < np.inf
        problem = (
            "initial_values must be given at discount 1, unless all actions cost or may end, "
            f"and wherever reward / (1 - discount) overflows {task.dtype}"
        )
        task.checks.require(finite, problem)
        task.added["values"] = replace_bad(finite, bound)[..., None]
    else:
        add_initial_values(task, initial_values, mdp.num_states)
    length = task.length(num_steps, num_episodes, max_episode_steps, record_every)
    return task.launch(_plan, length, init)


def _plan(member: Member, rules: Rules, run: RunState, length: Length) -> tuple[RunState, Arrays]:
    actions, sampler = jnp.arange(run.values.q.shape[1], dtype=np.int32), member.sampler
    assert isinstance(sampler, TableSampler)

    def back_up(run: RunState, state: Array, luck: Luck, active: Array) -> tuple[RunState, Array]:
        def target(action: Array) -> Array:
            return sampler.expected(state, action, lambda s: member.discount * run.values.best(s))

        state, targets = settled((state, jax.vmap(target)(actions)))
        values = run.values.update((state,), targets, None, active)
        return run.replace(values=values), values.choose(state, False, luck.noise.for_action)

    return interact(member, rules, run, length, back_up, lambda run, *_: run)


def _optimistic_values(mdp: MDP, discount: ArrayLike) -> Array:
    """`[...]`, over the batch of the model and discount alone."""
    task = Background(jax.random.key(0), mdp, discount, 0, None)
    task.expectations()
    found = task.run(_least_upper_bound, task.shape, width=1, work=2**10, sequential=True)
    return as_numbers("initial_values", found["bound"])


def _least_upper_bound(member: Member, shape: tuple[int, int]) -> Arrays:
    """The largest `reward / (1 - discount * chance of going on)` of any pair."""
    sampler, zero = member.sampler, 0 * member.discount
    assert isinstance(sampler, TableSampler)

    def include(pair: Array, bound: Array, _: Array) -> Array:
        state, action = divide(pair, shape[1])

        def backup(value: Array) -> Array:
            return sampler.expected(
                state, action, lambda s: jnp.where(sampler.is_spent(s), 0, value)
            )

        # The slope is the chance of going on. In a difference, large rewards would round it away.
        reward, going = jax.jvp(backup, (zero,), (zero + 1,))
        going = jnp.minimum(going + 64 * jnp.finfo(zero.dtype).eps, 1)
        leak = 1 - member.discount * going
        needed = jnp.where(reward < 0, 0, jnp.where(leak > 0, reward / leak, np.inf))
        in_play = sampler.permits(state, action) & ~sampler.is_spent(state)
        return jnp.where(in_play, jnp.maximum(bound, needed), bound)

    return {"bound": count_to(shape[0] * shape[1], include, zero), "status": jnp.int32(0)}
