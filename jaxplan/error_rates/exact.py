"""The exact error rate when every rollout is a success or a failure.

Breaking ties at random is the same as adding a uniform number in (0, 1) to each count. With f the
binomial probabilities and F their running sums, a wrong candidate i then wins with k successes
with probability

    f_i(k) ∫ Π_{j ≠ i} (F_j(k) − t f_j(k)) dt,    t from 0 to 1.

The rate is the sum of these over k and i. No term is negative, so the far tail keeps its digits,
as it would not in 1 − P(right).
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.error_rates.arguments import MAX_ROLLOUTS, Arguments
from jaxplan.error_rates.binomial import likely_counts, log_pmf
from jaxplan.error_rates.candidates import wrong_candidates
from jaxplan.error_rates.members import each_member
from jaxplan.error_rates.quadrature import gauss_legendre

_BLOCK = 32


def exact_error_rate(
    success_probabilities: ArrayLike,
    num_rollouts: ArrayLike,
    *,
    allowed: ArrayLike | None = None,
    tolerance: ArrayLike = 0,
    log: bool = False,
) -> Array:
    """The chance that the candidate with the most successes is not a best one.

    Each candidate gets `num_rollouts` independent rollouts, and ties are broken at random.

    Args:
        success_probabilities: `[..., A]`, the chance that one rollout of each candidate succeeds.
        num_rollouts: `[...]`, for each candidate, up to 2^24.
        allowed: `[..., A]` bool. The other candidates take no part and may hold anything.
        tolerance: `[...]`. A candidate this close to the best counts as right.
        log: whether to return the natural logarithm, which does not underflow.

    Returns:
        `[...]`, with NaN for a member whose traced input is invalid.

    >>> round(float(exact_error_rate([0.70, 0.75], 16)), 4)
    0.377
    """
    arguments = Arguments()
    chances, mask = arguments.probabilities("success_probabilities", success_probabilities, allowed)
    scalars = {
        "num_rollouts": arguments.count("num_rollouts", num_rollouts, MAX_ROLLOUTS),
        "tolerance": arguments.tolerance(tolerance),
        "valid": arguments.valid(),
    }
    vectors = {"chances": chances, "allowed": mask}
    logs = each_member(log_rate, vectors, scalars, entries=working_entries(chances))
    return logs if log else jnp.exp(logs)


def working_entries(chances: Array) -> int:
    """The size of the largest array in `log_rate`."""
    return _BLOCK * chances.shape[-1] * _num_nodes(chances.shape[-1])


def log_rate(chances: Array, allowed: Array, tolerance: Array, num_rollouts: Array) -> Array:
    """The log error rate of one set of candidates `[A]`."""
    wrong = wrong_candidates(chances, allowed, tolerance)
    negligible = math.log(jnp.finfo(chances.dtype).eps / len(chances))
    least, most = likely_counts(num_rollouts, chances, negligible)
    # A candidate far below the best of the wrong ones would only lengthen the sum.
    running = allowed & (most >= jnp.where(wrong, least, 0).max())
    first = jnp.where(running, least, num_rollouts).min()
    last = jnp.where(running, most, 0).max()

    def add_block(block: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, log_below = carry
        successes = first + block * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32)
        log_f = log_pmf(successes, num_rollouts, chances[:, None])
        log_f = jnp.where(running[:, None], log_f, -jnp.inf)
        log_cdf = _log_running_sums(log_below, log_f)
        return jnp.logaddexp(total, _log_wrong_wins(log_f, log_cdf, wrong)), log_cdf[:, -1]

    blocks = jnp.where(wrong.any(), (last - first) // _BLOCK + 1, 0)
    nothing = jnp.array(-jnp.inf, chances.dtype)
    total, _ = jax.lax.fori_loop(
        jnp.int32(0), blocks, add_block, (nothing, jnp.where(running, nothing, 0))
    )
    return jnp.minimum(total, 0)


def _log_running_sums(log_start: Array, log_terms: Array) -> Array:
    """The running sums of `[A, block]` terms from `[A]` starts, all as logarithms.

    Each sum is kept as a multiple of its largest term, which takes one exponential a term. On a
    CPU `jax.lax.cumlogsumexp` takes many.
    """

    def add(carry: tuple[Array, Array], term: Array) -> tuple[tuple, tuple]:
        largest, multiple = carry
        ratio = jnp.exp(-abs(term - largest))
        multiple = jnp.where(term > largest, multiple * ratio + 1, multiple + ratio)
        carry = (jnp.maximum(largest, term), multiple)
        return carry, carry

    start = (
        jnp.maximum(log_start, jnp.finfo(log_start.dtype).min),
        (log_start > -jnp.inf).astype(log_start.dtype),
    )
    largest, multiple = jax.lax.scan(add, start, log_terms.T)[1]
    return (largest + jnp.log(multiple)).T


def _log_wrong_wins(log_f: Array, log_cdf: Array, wrong: Array) -> Array:
    """The log chance that a wrong candidate wins with a count in this `[A, block]`."""
    log_tied = jnp.where(log_f > -jnp.inf, log_f - log_cdf, -jnp.inf)
    log_terms = jnp.where(wrong[:, None], log_tied + log_cdf.sum(0), -jnp.inf)
    scale = jnp.maximum(log_terms.max(), jnp.finfo(log_f.dtype).min)
    nodes, weights = gauss_legendre(_num_nodes(len(wrong)), log_f.dtype)
    beaten = 1 - nodes[:, None, None] * jnp.exp(log_tied)[None]
    integrand = beaten.prod(1) * (jnp.exp(log_terms - scale)[None] / beaten).sum(1)
    return scale + jnp.log((weights[:, None] * integrand).sum())


def _num_nodes(num_candidates: int) -> int:
    """A / 2 nodes are exact. Past 64 candidates, 4 sqrt(A) leave less than float64's rounding."""
    return math.ceil(min(num_candidates / 2, 4 * math.sqrt(num_candidates)))
