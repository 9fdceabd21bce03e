"""Binomial probabilities that keep their digits at large counts.

Differences of log-factorials cancel: at 100,000 rollouts float32 has one digit left. This is the
saddle-point form (Loader, 2000), in which every term is small wherever the probability is not.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_SMALL_STIRLING_ERRORS = np.array(
    [0.0]
    + [
        math.lgamma(n + 1) - n * math.log(n) + n - math.log(2 * math.pi * n) / 2
        for n in range(1, 16)
    ]
)
_STIRLING_SERIES = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SERIES_RADIUS = 0.2
_HALF_BITS = 12


def log_pmf(successes: Array, num_rollouts: Array, probability: Array) -> Array:
    """The log chance of `successes` in `num_rollouts`. The arguments broadcast."""
    dtype = probability.dtype
    n, k = num_rollouts.astype(dtype), successes.astype(dtype)
    failures = (num_rollouts - successes).astype(dtype)
    whole, remainder = _split_mean(num_rollouts, probability)
    excess = (successes - whole).astype(dtype) - remainder
    stirling = _stirling_error(n) - _stirling_error(k) - _stirling_error(failures)
    peak = stirling + jnp.log(n / (2 * math.pi * k * failures)) / 2
    result = (
        jnp.where((k > 0) & (failures > 0), peak, 0)
        - _deviance(k, n * probability, excess)
        - _deviance(failures, n * (1 - probability), -excess)
    )
    return jnp.where(failures >= 0, result, -jnp.inf)


def likely_counts(
    num_rollouts: Array, probability: Array, log_chance: float
) -> tuple[Array, Array]:
    """The least and most successes, past each of which lies at most `exp(log_chance)`."""
    n = num_rollouts.astype(probability.dtype)
    reach = jnp.sqrt(-log_chance / 2 * n) + 1  # Hoeffding's inequality
    least, most = (jnp.clip(n * probability + side * reach, 0, n) for side in (-1, 1))
    return least.astype(jnp.int32), most.astype(jnp.int32)


def _split_mean(num_rollouts: Array, probability: Array) -> tuple[Array, Array]:
    """Their product as a whole number and a remainder, from halves that multiply exactly."""
    dtype = probability.dtype
    low_bits = num_rollouts % 2**_HALF_BITS
    n_high, n_low = (num_rollouts - low_bits).astype(dtype), low_bits.astype(dtype)
    p_high = jax.lax.reduce_precision(probability, jnp.finfo(dtype).nexp, _HALF_BITS - 1)
    whole = jnp.round((n_high + n_low) * probability)
    remainder = (n_high * p_high - whole) + n_low * p_high
    return whole.astype(jnp.int32), remainder + (n_high + n_low) * (probability - p_high)


def _stirling_error(n: Array) -> Array:
    """log(n!) less Stirling's approximation to it."""
    table = jnp.asarray(_SMALL_STIRLING_ERRORS, n.dtype)
    small = table[jnp.clip(n, 0, len(table) - 1).astype(jnp.int32)]
    return jnp.where(n < len(table), small, _polynomial(_STIRLING_SERIES, 1 / n**2) / n)


def _deviance(count: Array, mean: Array, excess: Array) -> Array:
    """count log(count / mean) - excess, where `excess` is an accurate count - mean."""
    ratio = excess / (count + mean)
    terms = math.ceil(math.log(jnp.finfo(mean.dtype).eps) / math.log(_SERIES_RADIUS**2))
    series = _polynomial(tuple(1 / (2 * j + 1) for j in range(terms, 0, -1)), ratio**2)
    near = excess * ratio + 2 * count * ratio**3 * series
    # In two steps, since dividing by a tiny mean could overflow.
    log_ratio = jnp.log(count / jnp.maximum(mean, 1)) - jnp.log(jnp.minimum(mean, 1))
    far = jnp.where(count > 0, count * log_ratio - excess, mean)
    return jnp.where(abs(ratio) < _SERIES_RADIUS, near, far)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Horner's rule, highest power first. Unlike `jnp.polyval` it is no loop, so it fuses."""
    total = jnp.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total
