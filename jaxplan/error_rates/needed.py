"""The fewest rollouts that bring the error rate down to a target.

Neither rate ever rises with the count, so bisection finds the least. For normal means, noise that
lets a wrong candidate win at one count does so at every smaller one. For success counts, taking
the highest with ties at random is the best of all rules that treat the candidates alike (the
Bahadur-Goodman theorem), and ignoring the last rollout is such a rule. That argument needs the
random ties and the equal counts.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.error_rates import exact, normal
from jaxplan.error_rates.arguments import MAX_COUNT, MAX_ROLLOUTS, Arguments
from jaxplan.error_rates.members import each_member


def rollouts_needed(
    means: ArrayLike,
    max_error_rate: ArrayLike,
    *,
    variances: ArrayLike | None = None,
    allowed: ArrayLike | None = None,
    tolerance: ArrayLike = 0,
    max_rollouts: ArrayLike = MAX_ROLLOUTS,
) -> Array:
    """The least number of rollouts for each candidate that meets `max_error_rate`.

    Args:
        means: `[..., A]`. Success probabilities, unless `variances` is given.
        max_error_rate: `[...]`, above 0 and below 1.
        variances: `[..., A]`, of one rollout's return. With them the rate is
            `normal_error_rate`, and without them `exact_error_rate`.
        allowed: `[..., A]` bool. The other candidates take no part and may hold anything.
        tolerance: `[...]`. A candidate this close to the best counts as right.
        max_rollouts: `[...]`, where to give up. Only with `variances` may it pass 2^24.

    Returns:
        `[...]`, whole numbers as floats: inf where `max_rollouts` is not enough, so that no
        budget compares as sufficient, and NaN for a member whose traced input is invalid.

    >>> int(rollouts_needed([0.70, 0.75], 0.05))
    431
    """
    arguments = Arguments()
    vectors: tuple[Array, ...]
    if variances is None:
        vectors = arguments.probabilities("means (without variances)", means, allowed)
    else:
        means, mask = arguments.values("means", means, allowed)
        vectors = (means, arguments.variances(variances, mask), mask)
    limit = MAX_ROLLOUTS if variances is None else MAX_COUNT
    scalars = (
        arguments.tolerance(tolerance),
        arguments.fraction("max_error_rate", max_error_rate),
        arguments.count("max_rollouts", max_rollouts, limit),
    )
    return _search(vectors, scalars, arguments.valid(), bernoulli=variances is None)


@functools.partial(jax.jit, static_argnames="bernoulli")
def _search(
    vectors: tuple[Array, ...], scalars: tuple[Array, ...], valid: Array, *, bernoulli: bool
) -> Array:
    dtype = vectors[0].dtype

    def member(*arrays: Array) -> Array:
        *problem, target, most = arrays

        def enough(count: Array) -> Array:
            if bernoulli:
                found = jnp.exp(exact.log_rate(*problem, count))
            else:
                found = normal.rate(*problem, count)
            # A rate that equals the target meets it, whichever way it was rounded.
            return found <= target * (1 + 8 * jnp.finfo(dtype).eps)

        count = _least(enough, most)
        return jnp.where(count > most, jnp.inf, count.astype(dtype))

    entries = (exact if bernoulli else normal).working_entries(vectors[0])
    counts = each_member(member, valid.shape, vectors, scalars, entries=entries)
    return jnp.where(valid, counts, jnp.nan)


def _least(enough: Callable[[Array], Array], most: Array) -> Array:
    """The least count that is `enough`, or `most + 1`."""

    def narrow(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        too_few, plenty = bracket
        # Doubling comes before halving, because large counts cost more to try.
        count = too_few + jnp.minimum(too_few + 1, (plenty - too_few) // 2)
        met = enough(count)
        return jnp.where(met, too_few, count), jnp.where(met, count, plenty)

    start = (jnp.zeros_like(most), most + 1)
    return jax.lax.while_loop(lambda bracket: bracket[1] - bracket[0] > 1, narrow, start)[1]
