"""Episodes of a policy, and Monte-Carlo estimates of its values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.decision.records import Estimate, Trajectory
from jaxplan.decision.returns import (
    TYPICAL_STEPS,
    Moments,
    lanes_for,
    play,
    play_each,
    rollout_task,
)
from jaxplan.models.mdp import MDP
from jaxplan.models.simulator import Simulator
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays, ranked
from jaxplan.operators.lanes import where_lanes
from jaxplan.operators.problem import static_count
from jaxplan.operators.sampling import Noise
from jaxplan.tasks.member import Member
from jaxplan.tasks.task import Task

_EPISODES_PER_LANE = 1024


def rollout(
    key: Array, model: MDP | Simulator, policy: Any, state: Any, *, horizon: int
) -> Trajectory:
    """One episode of `horizon` steps, which is static under `jit`.

    Args:
        key: `[...]`.
        model: an `MDP` or a `Simulator`.
        policy: integers `[..., S]`, probabilities `[..., S, A]`, or `(key, state) -> action`.
        state: integers `[...]` for an `MDP`; one pytree for a `Simulator`.
        horizon: T.
    """
    horizon = static_count("horizon", horizon)
    task = Task(key, model, state, 1.0)
    task.policy("policy", policy)
    fields = task.run(_trajectory, horizon, width=1, work=horizon)
    leaves = [fields.pop(f"state {i}") for i in range(len(fields) - 4)]
    return Trajectory(task.state_tree(leaves), **fields)


def _trajectory(member: Member, horizon: int) -> Arrays:
    def advance(carry: tuple, step: Array) -> tuple[tuple, tuple]:
        state, over = carry
        noise = Noise.at(member.words, 0, step)
        action, sound = member.act(noise, state)
        moved, reward, done = member.sampler.step(noise, state, action)
        row = where_lanes(over, (state, -1, 0, True, True), (moved, action, reward, done, sound))
        return (row[0], row[3]), row

    start = (member.state, jnp.asarray(False))
    states, actions, rewards, done, sound = jax.lax.scan(advance, start, jnp.arange(horizon))[1]
    visited = jax.tree.map(
        lambda first, rest: jnp.concatenate([first[None], rest]), member.state, states
    )
    status = member.status(sound.all() & jnp.isfinite(rewards).all(), jnp.asarray(False))
    fields = {"actions": actions, "rewards": rewards, "done": done, "status": status}
    return fields | {f"state {i}": leaf for i, leaf in enumerate(jax.tree.leaves(visited))}


def estimate_value(
    key: Array,
    model: MDP | Simulator,
    policy: Any,
    state: Any,
    discount: ArrayLike,
    *,
    num_rollouts: int,
    horizon: ArrayLike | None = None,
) -> Estimate:
    """The mean discounted return of `policy` from `state`, with its standard error.

    Args:
        key, model, policy, state: as in `rollout`.
        discount: `[...]`.
        num_rollouts: static under `jit`.
        horizon: `[...]`, the most steps. By default an episode runs until it ends or
            `discount ** t < 1e-6`. At discount 1 it is capped at 100,000 steps, and reaching the
            cap gives `Status.TRUNCATED`.
    """
    return _estimate(
        rollout_task(key, model, policy, state, discount, horizon), num_rollouts, "value"
    )


def estimate_q_values(
    key: Array,
    model: MDP | Simulator,
    policy: Any,
    state: Any,
    discount: ArrayLike,
    *,
    num_rollouts: int,
    horizon: ArrayLike | None = None,
    paired: bool = False,
) -> Estimate:
    """The mean return of each first action, with `policy` after it: `[..., A]`.

    Args:
        key, model, policy, state, discount, horizon: as in `estimate_value`.
        num_rollouts: for each action.
        paired: whether all actions meet the same random numbers, step for step. Each mean is as
            noisy as before, but `difference_error` is often far smaller.
    """
    task = rollout_task(key, model, policy, state, discount, horizon)
    return _estimate(task, num_rollouts, "paired" if paired else "independent")


class _Plan(NamedTuple):
    kind: str
    episodes: int
    part_size: int
    lanes: int


def _estimate(task: Task, num_rollouts: int, kind: str) -> Estimate:
    """Splits the episodes into parts, along a new first batch axis, and pools the parts."""
    count = static_count("num_rollouts", num_rollouts, 1)
    lanes = lanes_for(count)
    parts = -(-count // (lanes * _EPISODES_PER_LANE))
    plan = _Plan(kind, count, -(-count // parts), lanes)
    index = np.arange(parts, dtype=np.int32).reshape(-1, *[1] * len(task.batch_shape))
    task.added[ranked("part", 0)] = index
    return _pool(
        task.run(
            _play_part, plan, width=lanes, work=TYPICAL_STEPS * plan.part_size, sequential=True
        ),
        kind,
    )


def _play_part(member: Member, plan: _Plan) -> Arrays:
    first = member.arrays["part"] * plan.part_size
    count = jnp.minimum(plan.part_size, plan.episodes - first)
    allowed = member.sampler.allowed(member.state)
    if plan.kind == "independent":
        found = play_each(member, False, first, jnp.where(allowed, count, 0), plan.lanes)
    else:
        actions = (
            jnp.where(allowed, jnp.arange(len(allowed)), -2) if plan.kind == "paired" else [-1]
        )
        found = play(
            member, member.words, jnp.asarray(actions, jnp.int32), first, count, plan.lanes
        )
    fields = found.moments._asdict() | {"truncated": found.truncated, "allowed": allowed}
    if found.differences is not None:
        fields |= {"gaps": found.differences.mean, "gap_squares": found.differences.squares}
    return fields | {"status": member.status(found.sound & allowed.any(), found.truncated.any())}


@functools.partial(jax.jit, static_argnums=1)
def _pool(parts: Arrays, kind: str) -> Estimate:
    invalid = (parts["status"] == int(Status.INVALID)).any(0)
    status = jnp.where(invalid, int(Status.INVALID), parts["status"].max(0))
    moments = Moments(parts["size"], parts["mean"], parts["squares"]).pooled(0)
    count = jnp.maximum(moments.size, 1).astype(moments.mean.dtype)
    truncated = jnp.where(invalid[..., None], jnp.nan, parts["truncated"].sum(0) / count)
    mean, error = moments.mean, moments.standard_error
    if kind == "value":
        return Estimate(mean[..., 0], error[..., 0], truncated[..., 0].astype(mean.dtype), status)

    shown = parts["allowed"][0] | invalid[..., None]
    mean, error = jnp.where(shown, mean, -jnp.inf), jnp.where(shown, error, 0)
    if "gaps" in parts:
        gaps = Moments(parts["size"][..., None], parts["gaps"], parts["gap_squares"]).pooled(0)
        apart = gaps.standard_error
    else:
        apart = jnp.hypot(error[..., None], error[..., None, :]) * (
            1 - jnp.eye(mean.shape[-1], dtype=mean.dtype)
        )
    apart = jnp.where(shown[..., None] & shown[..., None, :], apart, 0)
    return Estimate(mean, error, truncated.astype(mean.dtype), status, apart)
