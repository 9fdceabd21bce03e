"""The error rate of any chooser, scored against known action values."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.error_rates.arguments import Arguments
from jaxplan.error_rates.tally import ErrorRate, count_choices, summarise
from jaxplan.models.numerics import is_traced


def planner_error_rate(
    key: Array,
    choose: Callable[[Array], Array],
    true_q_values: ArrayLike,
    *,
    num_trials: int,
    allowed: ArrayLike | None = None,
    tolerance: ArrayLike = 0,
    confidence: ArrayLike = 0.95,
    chunk_size: int = 256,
) -> ErrorRate:
    """How often `choose`, called with a new key in each trial, returns a wrong action.

    A forbidden action is wrong. An action out of range, such as the -1 with which a planner flags
    invalid input, makes its member `Status.INVALID`.

    Args:
        key: `[...]`. Members that share a key share their trials' keys.
        choose: maps one key to integer actions `[...]`. It is traced and run under `jax.vmap`.
        true_q_values: `[..., A]`, with -inf for forbidden actions.
        num_trials: static. Memory does not grow with it.
        allowed: `[..., A]` bool, another way to forbid actions.
        tolerance: `[...]`. An action this close to the best counts as right.
        confidence: `[...]`, the level of the interval from `low` to `high`.
        chunk_size: static, the most trials that run at once. It does not change their keys.
    """
    arguments = Arguments()
    keys = arguments.keys(key)
    values, mask = arguments.values("true_q_values", true_q_values, allowed)
    tolerance = arguments.tolerance(tolerance)
    confidence = arguments.fraction("confidence", confidence)
    trials = _static_count("num_trials", num_trials)
    chunks = -(-trials // _static_count("chunk_size", chunk_size))

    def chunk_actions(numbers: Array) -> Array:
        def trials_of(key: Array) -> Array:
            return jax.vmap(lambda n: _as_actions(choose(jax.random.fold_in(key, n))), 0, -1)(
                numbers
            )

        actions = jax.vmap(trials_of)(keys.ravel())
        chosen = actions.shape[1:-1]
        arguments.valid(choose=chosen)
        # Each member takes its own action from the call that was made with its own key.
        rows, columns = (np.arange(math.prod(s)).reshape(s) for s in (keys.shape, chosen))
        rows, columns = np.broadcast_arrays(rows, columns)
        return actions.reshape(keys.size, math.prod(chosen), len(numbers))[rows, columns]

    counts = count_choices(chunk_actions, trials, -(-trials // chunks), values.shape[-1])
    valid = arguments.valid(choose=counts.shape[:-1])
    return summarise(counts, np.int32(trials), values, mask, tolerance, confidence, valid)


def _static_count(name: str, value: int) -> int:
    if is_traced(value) or np.ndim(value):
        raise ValueError(f"{name} sets a shape, so it must be one number, static under jit")
    return int(Arguments().count(name, value))


def _as_actions(result: Array) -> Array:
    """`result` as int32, in which no action that was out of range has wrapped into range."""
    is_array = isinstance(result, int) or hasattr(result, "dtype")
    if not (is_array and jnp.issubdtype(jnp.result_type(result), jnp.integer)):
        found = getattr(result, "dtype", type(result).__name__)
        raise ValueError(f"choose must return integer actions, such as a .action; found {found}")
    actions = jnp.asarray(result)
    narrow = actions.astype(jnp.int32)
    return jnp.where(narrow.astype(actions.dtype) == actions, narrow, -1)
