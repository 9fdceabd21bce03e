"""Soft policy iteration, which is Newton's method on the soft Bellman equation.

As in `refine`, values are two floats and each step solves for the change that the residual asks
for. Advantages come from differences between states, so a temperature far below the values is safe.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxplan.operators.block import Block, add_exactly, finite_part
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import chosen, every, largest, some, total, where_lanes
from jaxplan.operators.linear import ROUNDS, solve_chain

_IDLE_LIMIT = 6
# A residual this small a share of `leak * value` cannot add up along any path that a float spans.
_SHARE_OF_VALUE = 1e-3
# Covers exp, log1p and the products in `soften`, outside its sum over actions.
_FIXED_ROUNDINGS = 16


class Softened(NamedTuple):
    """A soft maximum over actions.

    Attributes:
        maximum: `[S, L]`, `temperature * log(sum(exp(scores / temperature)))`.
        log_policy: `[A, S, L]`.
        policy: `[A, S, L]`.
        bonus: `[S, L]`, the temperature times the policy's entropy.
        rounding: `[S, L]`, the most that rounding has moved `maximum`.
    """

    maximum: Array
    log_policy: Array
    policy: Array
    bonus: Array
    rounding: Array

    def mean(self, pairs: Array) -> Array:
        """The mean of `pairs` under the policy, whatever they hold where it is 0."""
        return total(jnp.where(self.policy > 0, self.policy * pairs, 0))


def soften(scores: Array, temperature: Array) -> Softened:
    """The soft maximum of `scores` `[A, S, L]`, which are -inf where an action is not allowed."""
    best, limits = largest(scores), jnp.finfo(scores.dtype)
    behind = (scores - best) / temperature
    # Leaving out the best action's 1 keeps a small entropy accurate.
    spread = jnp.log1p(total(jnp.where(chosen(greedy(scores), len(scores)), 0, jnp.exp(behind))))
    log_policy = behind - spread
    policy = jnp.exp(log_policy)
    bonus = -temperature * total(policy * finite_part(log_policy))
    roundings = len(scores) + _FIXED_ROUNDINGS
    lost = some((scores > -jnp.inf) & (policy < limits.tiny))
    underflow = jnp.where(lost, jnp.maximum(temperature, 1) * limits.tiny, 0)
    rounding = roundings * (limits.eps / 2 * (abs(best) + bonus) + underflow)
    return Softened(best + temperature * spread, log_policy, policy, bonus, rounding)


class Iterate(NamedTuple):
    """Where the iteration ended.

    Attributes:
        values: the nearest floats `[S, L]`, and what they leave over.
        soft: of the advantages, so its `maximum` is the residual.
        advantages: `[A, S, L]`.
        error: `[A, S, L]`, the most that rounding has moved each advantage.
        iterations: `[L]`, linear solves.
    """

    values: tuple[Array, Array]
    soft: Softened
    advantages: Array
    error: Array
    iterations: Array

    @classmethod
    def blank(cls, block: Block, values: tuple[Array, Array]) -> "Iterate":
        """`values`, of which nothing is known yet."""
        zeros, pairs = 0 * values[0], jnp.zeros(block.shape, values[0].dtype)
        soft = Softened(zeros, pairs, pairs, zeros, zeros)
        return cls(values, soft, pairs, pairs, jnp.zeros(block.shape[-1], jnp.int32))


def iterate(
    block: Block,
    temperature: Array,
    values: tuple[Array, Array],
    *,
    tolerance: Array,
    share: Array,
    bias: Array | float = 0.0,
    held: tuple[Array, Softened] | None = None,
) -> Iterate:
    """Improves `values` until no residual exceeds its tolerance and rounding, or none falls.

    Args:
        block: the models.
        temperature: `[L]`.
        values: where to start.
        tolerance: `[S, L]`, the residual that is acceptable.
        share: `[L]`, the relative error in the values that is also acceptable.
        bias: 1 for values that are surely too high, -1 for surely too low, 0 for the nearest.
            The advantages are moved that way by their rounding error.
        held: a flag, and a policy to evaluate without any bonus if it is set.
    """
    _, states, lanes = block.shape
    unit, tiny = block.unit, jnp.finfo(values[0].dtype).tiny

    def body(state: tuple) -> tuple:
        old, least_excess, idle, active = state
        advantages, error = block.advantages(old.values)
        height = abs(old.values[0])
        error += jnp.where((height > 0) | (block.size > 0), tiny * block.sum_roundings, 0)
        scores = advantages + bias * error
        soft = soften(scores, temperature)
        if held is not None:
            rounding = (len(scores) + _FIXED_ROUNDINGS) * unit * held[1].mean(abs(scores))
            fixed = held[1]._replace(
                maximum=held[1].mean(scores), bonus=0 * rounding, rounding=rounding
            )
            soft = where_lanes(held[0], fixed, soft)

        noise = soft.mean(error) + soft.rounding
        slack = tolerance + noise
        slack += (_SHARE_OF_VALUE * share * soft.mean(block.leak) + 64 * unit**2) * height
        residual = soft.maximum + bias * (1.25 * slack + soft.rounding)
        gain = soft.maximum - old.soft.mean(scores) - old.soft.bonus
        changed = some(gain > 4 * slack) | (old.iterations == 0)
        excess = largest(abs(residual) / (slack + tiny))
        nearer = changed | (excess < least_excess / 2)
        least_excess = jnp.where(changed, jnp.inf, jnp.where(nearer, excess, least_excess))
        idle = jnp.where(nearer | (excess == jnp.inf), 0, idle + 1)
        active &= ~every(abs(residual) <= slack) & every(jnp.isfinite(residual))
        active &= (idle < _IDLE_LIMIT) & (old.iterations < 1000 + 8 * states)

        def step() -> tuple[Array, Array]:
            # While the policy is on the move, a few sweeps do as much good as an exact solve.
            steady = ~changed | (largest(gain) < 0.1 * largest(abs(residual)))
            thorough = (active & (steady | (old.iterations % 8 == 7))).any()
            enough = slack / 2 + jnp.where(changed, 0.01 * largest(abs(residual)), tiny)
            change = solve_chain(
                block.mix(soft.policy),
                # Solving for mere rounding would keep disturbing the states that have less of it.
                jnp.where(abs(residual) > noise / 2, residual, 0),
                jnp.where(active, enough, jnp.inf),
                rounds=jnp.where(thorough, ROUNDS, 0),
                guarded=True,
            )
            usable = active & every(jnp.isfinite(old.values[0] + change))
            return where_lanes(usable, add_exactly(old.values, change), old.values)

        moved = jax.lax.cond(active.any(), step, lambda: old.values)
        new = Iterate(moved, soft, advantages, error, old.iterations + active)
        return new, least_excess, idle, active

    count = jnp.zeros(lanes, jnp.int32)
    unknown = jnp.full(lanes, jnp.inf, values[0].dtype)
    start = (Iterate.blank(block, values), unknown, count, count == 0)
    return jax.lax.while_loop(lambda state: state[3].any(), body, start)[0]
