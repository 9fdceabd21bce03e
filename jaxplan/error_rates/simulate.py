"""The error rate of success counts, by simulation."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.error_rates.arguments import MAX_ROLLOUTS, Arguments
from jaxplan.error_rates.count_tables import build_tables, draw_counts
from jaxplan.error_rates.members import each_member
from jaxplan.error_rates.tally import ErrorRate, count_choices, summarise
from jaxplan.operators.bits import key_words, random_words
from jaxplan.operators.lanes import on_cpu

_CPU_BLOCK, _GPU_BLOCK = 2**12, 2**20


def simulate_error_rate(
    key: Array,
    success_probabilities: ArrayLike,
    num_rollouts: ArrayLike,
    *,
    num_trials: ArrayLike,
    allowed: ArrayLike | None = None,
    tolerance: ArrayLike = 0,
    confidence: ArrayLike = 0.95,
) -> ErrorRate:
    """Estimates `exact_error_rate` by drawing each candidate's successes in many trials.

    Args:
        key: `[...]`. Members that share a key share their random numbers.
        success_probabilities: `[..., A]`, the chance that one rollout of each candidate succeeds.
        num_rollouts: `[...]`, for each candidate in each trial, up to 2^24.
        num_trials: `[...]`, up to 2 billion. Memory does not grow with it.
        allowed: `[..., A]` bool. The other candidates take no part and may hold anything.
        tolerance: `[...]`. A candidate this close to the best counts as right.
        confidence: `[...]`, the level of the interval from `low` to `high`.
    """
    arguments = Arguments()
    keys = arguments.keys(key)
    chances, mask = arguments.probabilities("success_probabilities", success_probabilities, allowed)
    rollouts = arguments.count("num_rollouts", num_rollouts, MAX_ROLLOUTS)
    trials = arguments.count("num_trials", num_trials)
    tolerance = arguments.tolerance(tolerance)
    confidence = arguments.fraction("confidence", confidence)
    vectors = {"words": key_words(keys), "chances": chances, "allowed": mask}
    scalars = {"num_rollouts": rollouts, "num_trials": trials}
    counts = each_member(_count_winners, vectors, scalars, entries=None)
    return summarise(counts, trials, chances, mask, tolerance, confidence, arguments.valid())


def _count_winners(
    words: Array, chances: Array, allowed: Array, num_rollouts: Array, num_trials: Array
) -> Array:
    """`[A]`, how many trials each candidate wins."""
    tables = build_tables(chances, num_rollouts)
    entrants = jnp.flatnonzero(allowed, size=len(allowed)).astype(jnp.int32)

    def winners(trials: Array) -> Array:
        def challenge(turn: Array, leader: tuple[Array, ...]) -> tuple[Array, ...]:
            candidate, (_, most, best_luck) = entrants[turn], leader
            draw, luck = random_words(words, trials, candidate)
            successes = draw_counts(tables, candidate, draw)
            wins = (successes > most) | ((successes == most) & (luck > best_luck))
            challenger = (candidate, successes, luck)
            return tuple(jnp.where(wins, *pair) for pair in zip(challenger, leader, strict=True))

        nobody = jnp.full_like(trials, -1)
        start = (nobody, nobody, jnp.zeros_like(trials, jnp.uint32))
        return jax.lax.fori_loop(jnp.int32(0), allowed.sum(dtype=jnp.int32), challenge, start)[0]

    return count_choices(winners, num_trials, _CPU_BLOCK if on_cpu() else _GPU_BLOCK, len(chances))
