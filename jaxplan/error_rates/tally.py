"""Turns the choices made in repeated trials into an error rate with a confidence interval."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxplan.error_rates.candidates import shortfalls, wrong_candidates
from jaxplan.models.status import Checked, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ErrorRate(Checked):
    """How often repeated trials chose wrongly. Every field is `[...]`.

    Attributes:
        rate: the fraction of trials that chose a wrong or a forbidden action.
        low: the lower end of a confidence interval for the true rate.
        high: its upper end, which is above 0 even if no trial went wrong.
        regret: the mean of the best value less the chosen one, whatever the tolerance. It is
            infinite if a forbidden action was ever chosen.
        status: codes of `Status`. Where it is `INVALID`, the other fields are NaN.
    """

    rate: Array
    low: Array
    high: Array
    regret: Array
    status: Array


def count_choices(
    choose: Callable[[Array], Array], num_trials: Array | int, block: int, num_actions: int
) -> Array:
    """`[..., A]`, how many trials chose each action. Integers, since a float32 count would stall.

    `choose` maps trial numbers `[block]` to actions `[..., block]`. Actions out of range are left
    uncounted.
    """

    @jax.jit
    def count_block(index: Array) -> Array:
        trials = index * block + jnp.arange(block, dtype=jnp.int32)
        actions = choose(trials)
        actions = jnp.where(jnp.broadcast_to(trials < num_trials, actions.shape), actions, -1)
        chosen = jax.nn.one_hot(actions, num_actions, dtype=jnp.int32, axis=-2)
        return chosen.sum(-1, dtype=jnp.int32)

    first, blocks = jnp.int32(0), jnp.asarray((num_trials - 1) // block + 1, jnp.int32)
    none = jnp.zeros(jax.eval_shape(count_block, first).shape, jnp.int32)
    return jax.lax.fori_loop(first, blocks, lambda index, sums: sums + count_block(index), none)


@jax.jit
def summarise(
    counts: Array,
    num_trials: Array,
    values: Array,
    allowed: Array,
    tolerance: Array,
    confidence: Array,
    valid: Array,
) -> ErrorRate:
    """The record for `counts` `[..., A]`. A member with an uncounted trial is invalid."""
    valid &= counts.sum(-1, dtype=jnp.int32) == num_trials
    mistakes = jnp.where(wrong_candidates(values, allowed, tolerance) | ~allowed, counts, 0)
    num_wrong = mistakes.sum(-1, dtype=jnp.int32)
    wrong, right, trials = (
        count.astype(values.dtype) for count in (num_wrong, num_trials - num_wrong, num_trials)
    )
    shares = counts.astype(values.dtype) / trials[..., None]
    regret = jnp.where(counts > 0, shares * shortfalls(values, allowed), 0).sum(-1)
    fields = (wrong / trials, *_interval(wrong, right, confidence), regret)
    rate, low, high, regret = (jnp.where(valid, field, jnp.nan) for field in fields)
    status = jnp.where(valid, int(Status.CONVERGED), int(Status.INVALID)).astype(jnp.int32)
    return ErrorRate(rate, low, high, regret, status)


def _interval(wrong: Array, right: Array, confidence: Array) -> tuple[Array, Array]:
    """Wilson's interval with a continuity correction, without which it misses rare errors."""
    z, trials = -ndtri((1 - confidence) / 2), wrong + right

    def far_root(hits: Array, misses: Array) -> Array:
        return hits + z**2 / 2 + z * jnp.sqrt(hits * misses / trials + z**2 / 4)

    # The lower end comes from the product of the two roots, since their difference cancels.
    low = (wrong - 0.5) ** 2 / (trials * far_root(wrong - 0.5, right + 0.5))
    high = far_root(wrong + 0.5, right - 0.5) / (trials + z**2)
    return jnp.where(wrong > 0, low, 0), jnp.where(right > 0, jnp.minimum(high, 1), 1)
