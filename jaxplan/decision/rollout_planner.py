"""The rollout algorithm: act on Monte-Carlo estimates of a fixed policy's action values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.decision.records import Decision
from jaxplan.decision.returns import (
    TYPICAL_STEPS,
    Moments,
    lanes_for,
    play_each,
    rollout_task,
)
from jaxplan.models.mdp import MDP
from jaxplan.models.simulator import Simulator
from jaxplan.operators.batching import Arrays
from jaxplan.operators.problem import static_count
from jaxplan.operators.sampling import Noise, draw_best, stream
from jaxplan.tasks.member import Member


def rollout_planner(
    key: Array,
    model: MDP | Simulator,
    policy: Any,
    state: Any,
    discount: ArrayLike,
    *,
    num_rollouts: int,
    horizon: ArrayLike | None = None,
    paired: bool = False,
    sequential_halving: bool = False,
) -> Decision:
    """The first action with the best mean return under `policy`, ties at random.

    With exact means this would be one step of policy improvement on `policy`.

    Args:
        key, model, policy, state, discount, horizon, paired: as in `estimate_q_values`.
        num_rollouts: for each allowed action.
        sequential_halving: spend the same total in rounds, and drop the worse half of the actions
            after each (Karnin, Koren and Somekh, 2013). The choice is the last one left.
    """
    count = static_count("num_rollouts", num_rollouts, 1)
    task = rollout_task(key, model, policy, state, discount, horizon)
    if sequential_halving:
        static_count("num_rollouts times the number of actions", count * model.num_actions)
    options, work = (count, paired, sequential_halving), TYPICAL_STEPS * count * model.num_actions
    return Decision(
        **task.run(_decide, options, width=lanes_for(count), work=work, sequential=True)
    )


class _Contest(NamedTuple):
    alive: Array
    moments: Moments
    budget: Array
    rounds_left: Array
    truncated: Array
    sound: Array


def _decide(member: Member, options: tuple[int, bool, bool]) -> Arrays:
    count, paired, halving = options
    allowed = member.sampler.allowed(member.state)
    actions = jnp.arange(len(allowed), dtype=jnp.int32)
    entrants = allowed.sum(dtype=jnp.int32)
    ties = stream(member.words, len(allowed))

    def play_round(state: _Contest) -> _Contest:
        left = jnp.maximum(state.alive.sum(dtype=jnp.int32), 1)
        played = state.moments.size.max()
        # Every action is tried, even if that leaves nothing for later rounds.
        share = jnp.maximum(state.budget // (state.rounds_left * left), played == 0)
        each = share if halving else jnp.int32(count)
        found = play_each(member, paired, played, jnp.where(state.alive, each, 0), lanes_for(count))
        both = jax.tree.map(lambda *pair: jnp.stack(pair), state.moments, found.moments)
        moments = both.pooled(0)
        lots = Noise.at(ties, state.rounds_left, actions).for_action
        mean, rival = moments.mean, moments.mean[:, None]
        ahead = (rival > mean) | ((rival == mean) & (lots[:, None] > lots))
        rank = (ahead & state.alive[:, None]).sum(0, jnp.int32)
        return _Contest(
            state.alive & (rank < (left + 1) // 2) if halving else state.alive,
            moments,
            state.budget - each * left,
            state.rounds_left - 1,
            state.truncated | found.truncated.any(),
            state.sound & found.sound,
        )

    rounds = jnp.maximum(32 - jax.lax.clz(entrants - 1), 1) if halving else jnp.int32(1)
    zeros = jnp.zeros(len(allowed), member.dtype)
    nothing = Moments(0 * actions, zeros, zeros)
    start = _Contest(allowed, nothing, count * entrants, rounds, jnp.asarray(False), allowed.any())
    end = jax.lax.while_loop(lambda state: state.rounds_left > 0, play_round, start)
    return {
        "action": draw_best(end.moments.mean, end.alive, Noise.at(ties, 0, 0).for_action),
        "q_values": jnp.where(allowed, end.moments.mean, -jnp.inf),
        "visits": end.moments.size,
        "status": member.status(end.sound, end.truncated),
    }
