"""The fewest rollouts that bring the error rate down to a target.

Neither rate ever rises with the count, so bisection finds the least. For normal means, noise that
lets a wrong candidate win at one count does so at every smaller one. For success counts, taking
the highest with ties at random is the best of all rules that treat the candidates alike (the
Bahadur-Goodman theorem), and ignoring the last rollout is such a rule. That argument needs the
random ties and the equal counts.
"""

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
    if variances is None:
        chances, mask = arguments.probabilities("means (without variances)", means, allowed)
        vectors = {"chances": chances, "allowed": mask}
        search, limit, entries = _least_exact, MAX_ROLLOUTS, exact.working_entries(chances)
    else:
        values, mask = arguments.values("means", means, allowed)
        spreads = arguments.variances(variances, mask)
        vectors = {"means": values, "variances": spreads, "allowed": mask}
        search, limit, entries = _least_normal, MAX_COUNT, normal.working_entries(values)
    scalars = {
        "tolerance": arguments.tolerance(tolerance),
        "target": arguments.fraction("max_error_rate", max_error_rate),
        "most": arguments.count("max_rollouts", max_rollouts, limit),
        "valid": arguments.valid(),
    }
    return each_member(search, vectors, scalars, entries=entries)


def _least_exact(target: Array, most: Array, **problem: Array) -> Array:
    return _least(lambda n: jnp.exp(exact.log_rate(num_rollouts=n, **problem)), target, most)


def _least_normal(target: Array, most: Array, **problem: Array) -> Array:
    return _least(lambda n: normal.rate(num_rollouts=n, **problem), target, most)


def _least(rate: Callable[[Array], Array], target: Array, most: Array) -> Array:
    """The least count up to `most` whose `rate` meets `target`, or inf."""
    # A rate that equals the target meets it, whichever way it was rounded.
    target *= 1 + 8 * jnp.finfo(target.dtype).eps

    def narrow(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        too_few, plenty = bracket
        # Doubling comes before halving, because large counts cost more to try.
        count = too_few + jnp.minimum(too_few + 1, (plenty - too_few) // 2)
        met = rate(count) <= target
        return jnp.where(met, too_few, count), jnp.where(met, count, plenty)

    start = (jnp.zeros_like(most), most + 1)
    _, count = jax.lax.while_loop(lambda bracket: bracket[1] - bracket[0] > 1, narrow, start)
    return jnp.where(count > most, jnp.inf, count.astype(target.dtype))
