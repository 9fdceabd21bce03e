"""Times simulated trials beside NumPy's binomial, and a map of exact rates. Checks the answers."""

import argparse
import functools
import os
from collections.abc import Iterator

import jax
import numpy as np
from scipy import stats
from timing import added_memory, best_time, one_time

import jaxplan

CHANCES = np.array([0.70, 0.75])
ROLLOUTS = 256
NUMPY_BLOCK = 2**16


def pair_rate(worse: float, better: float, n: int) -> float:
    """The error rate for two candidates, by SciPy."""
    counts, right = np.arange(n + 1), stats.binom(n, better)
    return stats.binom.pmf(counts, n, worse) @ (right.cdf(counts - 1) + right.pmf(counts) / 2)


def numpy_rate(trials: int) -> float:
    """The simulation in blocks that fit the cache. A tie counts as half, which saves a draw."""
    generator, wrong = np.random.default_rng(0), 0.0
    for done in range(0, trials, NUMPY_BLOCK):
        size = min(NUMPY_BLOCK, trials - done)
        worse, better = (generator.binomial(ROLLOUTS, chance, size) for chance in CHANCES)
        wrong += np.count_nonzero(worse > better) + np.count_nonzero(worse == better) / 2
    return wrong / trials


def trials_row(trials: int) -> Iterator[str]:
    truth = pair_rate(*CHANCES, ROLLOUTS)
    noise = 5 * np.sqrt(truth * (1 - truth) / trials)
    np.testing.assert_allclose(numpy_rate(trials), truth, rtol=0, atol=noise)
    peer = best_time(lambda: numpy_rate(trials))
    yield f"trials: {trials:,} of {ROLLOUTS} rollouts each; target 2x"
    yield f"  NumPy, one thread: {trials / peer / 1e6:,.1f} M trials/s"
    direct = functools.partial(jaxplan.simulate_error_rate, num_trials=trials)
    for name, simulate in {"direct": direct, "jit": jax.jit(direct), "float32": direct}.items():
        with jax.enable_x64(name != "float32"):
            call = functools.partial(simulate, jax.random.key(0), CHANCES, ROLLOUTS)
            first, memory, seconds = one_time(call), added_memory(call), best_time(call)
            np.testing.assert_allclose(call().rate, truth, rtol=0, atol=noise)
        yield (
            f"  {name}: {trials / seconds / 1e6:,.1f} M trials/s, {peer / seconds:.1f}x NumPy; "
            f"first call {first:.1f} s; adds {memory / 1e6:,.0f} MB"
        )


def map_row() -> Iterator[str]:
    gaps, rollouts = np.linspace(0.0025, 0.25, 100), np.linspace(1, 1024, 100).round().astype(int)
    pairs = np.stack([np.full_like(gaps, CHANCES[0]), CHANCES[0] + gaps], -1)
    truth = [[pair_rate(*pair, n) for n in rollouts[::11]] for pair in pairs[::11]]
    yield "map: exact rates for 100 gaps × 100 counts up to 1,024; target under 1 s"
    direct = jaxplan.exact_error_rate
    for name, rates in {"direct": direct, "jit": jax.jit(direct), "float32": direct}.items():
        with jax.enable_x64(name != "float32"):
            call = functools.partial(rates, pairs[:, None], rollouts)
            first, seconds = one_time(call), best_time(call)
            np.testing.assert_allclose(call()[::11, ::11], truth, rtol=1e-3, atol=1e-37)
        yield f"  {name}: {seconds:.3f} s; first call {first:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000_000)
    trials = parser.parse_args().trials
    print(f"jax {jax.__version__}, {os.cpu_count()} cores; float64 unless stated")
    for row in (trials_row(trials), map_row()):
        for line in row:
            print(line, flush=True)


if __name__ == "__main__":
    main()
