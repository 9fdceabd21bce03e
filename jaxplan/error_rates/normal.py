"""The error rate when each candidate's mean return is taken to be normal.

With Φ_j the distribution function of candidate j's mean and φ_j its density, the rate is

    Σ_{i wrong} ∫ φ_i(x) Π_{j ≠ i} Φ_j(x) dx.

Every candidate cuts the axis at steps of its own standard error, so each piece is smooth however
much the variances differ.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc
from jax.typing import ArrayLike

from jaxplan.error_rates.arguments import Arguments
from jaxplan.error_rates.candidates import shortfalls, wrong_candidates
from jaxplan.error_rates.members import each_member
from jaxplan.error_rates.quadrature import gauss_legendre

_STEP = 2
_NODES = 12


def normal_error_rate(
    means: ArrayLike,
    variances: ArrayLike,
    num_rollouts: ArrayLike,
    *,
    allowed: ArrayLike | None = None,
    tolerance: ArrayLike = 0,
) -> Array:
    """The chance that the highest of independent normal sample means is not a best candidate's.

    Args:
        means: `[..., A]`, each candidate's expected return. -inf forbids a candidate.
        variances: `[..., A]`, of one rollout's return. They may be 0.
        num_rollouts: `[...]`, for each candidate.
        allowed: `[..., A]` bool. The other candidates take no part and may hold anything.
        tolerance: `[...]`. A candidate this close to the best counts as right.

    Returns:
        `[...]`, with NaN for a member whose traced input is invalid.

    >>> round(float(normal_error_rate([0.70, 0.75], [0.21, 0.1875], 256)), 3)
    0.102
    """
    arguments = Arguments()
    values, mask = arguments.values("means", means, allowed)
    vectors = {"means": values, "variances": arguments.variances(variances, mask), "allowed": mask}
    scalars = {
        "num_rollouts": arguments.count("num_rollouts", num_rollouts),
        "tolerance": arguments.tolerance(tolerance),
        "valid": arguments.valid(),
    }
    return each_member(rate, vectors, scalars, entries=working_entries(values))


def working_entries(means: Array) -> int:
    """The size of the largest array in `rate`."""
    size = means.shape[-1]
    return size if size <= 2 else size * _NODES * len(_standard_cuts(means.dtype))


def rate(
    means: Array, variances: Array, allowed: Array, tolerance: Array, num_rollouts: Array
) -> Array:
    """The error rate of one set of candidates `[A]`."""
    wrong = wrong_candidates(means, allowed, tolerance)
    centres = jnp.where(allowed, -shortfalls(means, allowed), 0)
    errors = jnp.where(allowed, jnp.sqrt(variances), 0) / jnp.sqrt(num_rollouts.astype(means.dtype))
    if len(means) <= 2:
        return jnp.where(wrong.any(), _cdf(centres.min() / jnp.hypot(errors[0], errors[-1])), 0)
    return jnp.minimum(_integrate(centres, errors, allowed, wrong), 1)


def _integrate(centres: Array, errors: Array, allowed: Array, wrong: Array) -> Array:
    size, dtype = len(centres), centres.dtype
    # A spread too narrow to be cut into pieces is as good as none.
    spread = errors > 4 * jnp.finfo(dtype).eps * abs(centres)
    units = jnp.where(spread, errors, 1)[:, None]

    def cdfs(offsets: Array) -> Array:
        smooth = jnp.where(spread[:, None], _cdf(offsets / units), offsets >= 0)
        return jnp.where(allowed[:, None], smooth, 1)

    # Staggered, so that equal candidates, whose maximum is narrow, make finer pieces.
    stagger = np.arange(size)[:, None] * _STEP / size
    steps = (_standard_cuts(dtype)[None] + stagger).astype(dtype)
    cuts = jnp.sort((centres[:, None] + jnp.where(spread, errors, 0)[:, None] * steps).ravel())
    starts, widths = cuts.reshape(size, -1), jnp.diff(cuts, append=cuts[-1:]).reshape(size, -1)
    nodes, weights = gauss_legendre(_NODES, dtype)

    def pieces(part: tuple[Array, Array]) -> Array:
        start, width = part
        # Subtracting first keeps the nodes apart in a piece that is narrow and far from 0.
        offsets = (start[None] - centres[:, None])[..., None] + (width[:, None] * nodes[None])[None]
        offsets = offsets.reshape(size, -1)
        below = cdfs(offsets)
        density = jnp.exp(-((offsets / units) ** 2) / 2) / math.sqrt(2 * math.pi)
        mass = density * (width[:, None] * weights[None]).reshape(1, -1) / units
        wins = jnp.where((wrong & spread)[:, None] & (below > 0), mass / below, 0)
        return (below.prod(0) * wins.sum(0)).sum()

    # Of the wrong candidates with no spread only the highest can win, and they have no density.
    highest_fixed = jnp.where(wrong & ~spread, centres, -jnp.inf).max()
    fixed_wins = cdfs((highest_fixed - centres)[:, None]).prod()
    return fixed_wins + jax.lax.map(pieces, (starts, widths)).sum()


def _standard_cuts(dtype: np.dtype) -> np.ndarray:
    """In standard errors, out to where the density underflows."""
    reach = math.ceil(math.sqrt(-2 * math.log(np.finfo(dtype).tiny)) / _STEP)
    return _STEP * np.arange(-reach - 1, reach + 1)


def _cdf(z: Array) -> Array:
    return erfc(-z / math.sqrt(2)) / 2
