"""Error rates, against enumeration and SciPy in float64."""

import doctest
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from jaxplan import (
    Status,
    error_rates,
    exact_error_rate,
    normal_error_rate,
    planner_error_rate,
    rollouts_needed,
    simulate_error_rate,
)
from jaxplan.error_rates import tally
from jaxplan.host.cli import main

PAIR = np.array([0.70, 0.75])


def enumerated(chances, n, tolerance=0):
    """The error rate as a sum over every combination of success counts."""
    counts = np.array(list(itertools.product(range(n + 1), repeat=len(chances))))
    leaders = counts == counts.max(1, keepdims=True)
    wrong_share = (leaders & (chances < chances.max() - tolerance)).sum(1) / leaders.sum(1)
    return stats.binom.pmf(counts, n, chances).prod(1) @ wrong_share


def log_pair_rate(worse, better, n):
    wrong, right = (stats.binom.logpmf(np.arange(n + 1), n, float(p)) for p in (worse, better))
    below = np.append(-np.inf, np.logaddexp.accumulate(right)[:-1])
    return special.logsumexp(wrong + np.logaddexp(below, right - np.log(2)))


def integrated(means, deviations):
    """The normal error rate, as an integral over the best candidate's mean."""
    best = np.argmax(means)
    others = [(m, max(d, 1e-30)) for m, d in zip(means, deviations, strict=True) if m < means[best]]

    def beaten(z):
        x = means[best] + deviations[best] * z
        return -np.expm1(sum(stats.norm.logcdf(x, m, d) for m, d in others))

    if deviations[best] == 0:
        return beaten(0)
    cuts = [(m + k * d - means[best]) / deviations[best] for m, d in others for k in (-6, 0, 6)]
    points = np.clip(cuts, -19, 19)
    return integrate.quad(
        lambda z: stats.norm.pdf(z) * beaten(z), -20, 20, points=points, epsabs=0
    )[0]


def assert_within_noise(found, truth, trials):
    standard_error = np.sqrt(truth * (1 - truth) / trials)
    assert np.all(abs(np.asarray(found) - truth) <= 4.5 * standard_error)


def test_pairs_keep_their_relative_accuracy(precision):
    cases = [
        (0.70, 0.75, 16),
        (0.70, 0.75, 64),
        (0.70, 0.75, 256),
        (0.70, 0.75, 13_700),  # about 1e-20
        (0.70, 0.701, 100_000),
        (0.70, 0.719, 100_000),  # about 1e-20
        (0.5, 0.5005, 1_000_000),
        (0.1, 0.9, 45),
        (1e-5, 3e-4, 100_000),
        (0.999, 0.99999, 30_000),
        (1e-30, 0.5, 60),
        (0.0, 0.3, 100),
        (0.6, 1.0, 50),
        (0.2, 0.8, 1),
        (0.1, 0.9, 5_000),  # too small for float64, except as a logarithm
    ]
    chances = np.array([case[:2] for case in cases], precision)
    counts = [case[2] for case in cases]
    logs = np.asarray(exact_error_rate(chances, counts, log=True))
    truth = np.array([log_pair_rate(*pair, n) for pair, n in zip(chances, counts, strict=True)])
    assert logs.dtype == precision
    np.testing.assert_allclose(np.exp(logs[:3]), [0.377016, 0.263588, 0.102496], atol=7e-7)
    accuracy = 1e-4 if precision == np.float32 else 1e-8
    np.testing.assert_allclose(logs[:-1], truth[:-1], rtol=0, atol=accuracy)
    np.testing.assert_allclose(logs[-1], truth[-1], rtol=accuracy / 100)


def test_agrees_with_enumeration_for_up_to_five_candidates(precision):
    rng = np.random.default_rng(0)
    edges = [[0, 1, 1, 0.5, 0], [0, 0, 1, 0, 0], [0.4] * 5, [0, 0.3, 0.3, 0.2, 0.2]]
    chances = np.vstack([rng.random((8, 5)), edges])
    sizes, counts = np.arange(12) % 3 + 3, rng.integers(1, 7, 12)
    allowed, tolerances = np.arange(5) < sizes[:, None], np.array([0, 0.15])
    padded = np.where(allowed, chances, np.nan)
    found = exact_error_rate(padded, counts, allowed=allowed, tolerance=tolerances[:, None])
    truth = [
        [enumerated(p[:size], n, t) for p, size, n in zip(chances, sizes, counts, strict=True)]
        for t in tolerances
    ]
    np.testing.assert_allclose(found, truth, rtol=100 * np.finfo(precision).eps + 1e-12)


def test_padding_and_many_candidates():
    chances = np.array([[0.05, 0.10] + [0] * 98, [0.9] + [0.5] * 99])
    padded, crowded = exact_error_rate(chances, [4, 1], allowed=chances > 0)
    assert padded == pytest.approx(0.418, abs=5e-4)
    # With one rollout the best must succeed, and then win the draw among all that did.
    rivals = np.arange(100)
    right = 0.9 * stats.binom.pmf(rivals, 99, 0.5) @ (1 / (1 + rivals))
    assert 1 - crowded == pytest.approx(right, abs=2e-5)


def test_a_gap_equal_to_the_tolerance_is_right(precision):
    rates = normal_error_rate([[0.70, 0.75], [0.3, 0.35], [0.69, 0.75]], 1.0, 1, tolerance=0.05)
    assert (np.asarray(rates) > 0).tolist() == [False, False, True]


def test_normal_rate_agrees_with_integration(precision):
    cases = [
        ([0, 0.3, 0.5, 0.1], [1, 0.5, 2, 0.1]),
        ([0, 0, 0, 1], [1, 1, 1, 1]),
        ([0, 0, -1, 13], [1, 1, 1, 1]),  # about 1e-20
        ([0, 0.5, 0.5, 1], [1, 0, 0, 1]),
        ([0, 0.5, 0.2, 9], [1, 0, 0.5, 0]),
        ([0, 0.9, 0.5, 1], [100, 1e-6, 1e-3, 0.1]),
        ([0, 1, 2, 3], [0, 0, 0, 0]),
    ]
    means, deviations = np.array(cases).swapaxes(0, 1)
    truth = [integrated(*case) for case in zip(means, deviations, strict=True)]
    found = normal_error_rate(means, 9 * deviations**2, 9)
    np.testing.assert_allclose(found, truth, rtol=1e-4 if precision == np.float32 else 1e-7)
    # The same two candidates in closed form, and among forbidden ones.
    pair = stats.norm.cdf(-0.05 / np.sqrt(0.4 / 256))
    assert normal_error_rate(PAIR, 0.2, 256) == pytest.approx(pair, rel=1e-5)
    padded = np.tile([0.70, -np.inf, 0.75, -np.inf], (7, 1))
    np.testing.assert_allclose(normal_error_rate(padded, np.full((7, 4), 0.2), 256), pair, 1e-5)


def test_rollouts_needed_is_the_first_count_that_meets_the_target(x64):
    chances = np.array([[0.05, 0.10, 0.0], [0.5, 0.7, 0.68], [0.9, 1.0, 0.95]])
    counts, targets = np.arange(1, 601)[:, None], np.array([0.7, 0.3, 0.05, 1e-3, 1e-30])
    rates = np.asarray(jax.jit(exact_error_rate)(chances, counts, tolerance=0.03))
    assert (np.diff(rates, axis=0) <= 1e-14).all()
    met = rates <= targets[:, None, None]
    found = rollouts_needed(chances, targets[:, None], tolerance=0.03, max_rollouts=600)
    np.testing.assert_array_equal(found, np.where(met.any(1), met.argmax(1) + 1, np.inf))


def test_normal_rollouts_needed_has_a_closed_form(x64):
    gaps = np.array([10, 0.5, 0.01, 2e-4, 1e-6])
    truth = np.ceil(3 * (stats.norm.ppf(0.05) / gaps) ** 2)
    means = np.stack([0 * gaps, gaps], -1)
    found = rollouts_needed(means, 0.05, variances=[1, 2], max_rollouts=2 * 10**9)
    np.testing.assert_array_equal(found, np.where(truth < 2e9, truth, np.inf))


def test_simulation_agrees_with_the_exact_rate(precision):
    chances = np.array(
        [
            [0.70, 0.75, 0.9],
            [0.05, 0.10, 0.0],
            [0.0, 1.0, 1.0],
            [0.4, 0.5, 0.45],
            [0.99, 1.0, 0.0],
            [0.5, 0.5002, 0.5001],
        ]
    )
    counts, trials = np.array([256, 4, 7, 1, 100, 2**24]), 100_001
    allowed = chances != 0.9
    result = simulate_error_rate(
        jax.random.key(0), chances, counts, num_trials=trials, allowed=allowed
    )
    result.check()
    # At 2^24 rollouts the counts are normal to well within the noise of the trials.
    truth = np.array(
        [np.exp(log_pair_rate(*PAIR, 256))]
        + [enumerated(chances[row], counts[row]) for row in (1, 2, 3)]
        + [0.99**100 / 2, integrated(chances[5], np.full(3, 0.5 / 2**12))]
    )
    assert_within_noise(result.rate, truth, trials)
    assert result.regret[0] == pytest.approx(0.05 * float(result.rate[0]), rel=1e-5)
    assert result.rate[2] == result.low[2] == 0 < result.high[2]


def test_intervals_cover_also_when_errors_are_rare(precision):
    trials, errors = 2000, np.arange(2001)
    counts = np.stack([errors, trials - errors], -1).astype(np.int32)
    result = tally.summarise(counts, trials, PAIR, np.ones(2, bool), 0.0, 0.95, True)
    truth = np.geomspace(1e-6, 0.999, 300)[:, None]
    covered = (np.asarray(result.low) <= truth) & (truth <= np.asarray(result.high))
    coverage = (stats.binom.pmf(errors, trials, truth) * covered).sum(1)
    assert 0.945 < coverage.min() < 0.96


def test_counts_do_not_stall_in_float32():
    trials = 2**24 + 3
    counts = tally.count_choices(lambda numbers: numbers // 2**25, trials, 2**16, 2)
    assert counts.tolist() == [trials, 0]


def test_planner_is_scored_member_by_member():
    def choose(key):
        action = jax.random.randint(key, (), 0, 3)
        return jnp.stack([action, action, action - 1, action + 1])

    values = np.array([[0, 1, 0.99], [-np.inf, 1, 1], [1, 1, 1], [1, 1, 1]])
    result = planner_error_rate(jax.random.key(0), choose, values, num_trials=3001, tolerance=0.02)
    assert_within_noise(result.rate[0], 1 / 3, 3001)
    assert result.rate[1] == result.rate[0] < result.regret[0] < result.rate[0] + 0.01
    assert result.regret[1] == np.inf
    assert np.isnan(result.rate[2:]).all()
    with pytest.raises(RuntimeError, match="INVALID at member 2, member 3"):
        result.check()


def test_planner_members_use_their_own_keys_whatever_the_chunks():
    def choose(key):
        return jax.random.bernoulli(key, jnp.array([0.2, 0.6])).astype(int)

    def rates(key, **options):
        return planner_error_rate(key, choose, [1, 0], num_trials=500, **options).rate

    keys = jax.random.split(jax.random.key(1))
    crossed = jax.jit(jax.vmap(rates))(keys)
    np.testing.assert_allclose(
        jax.jit(lambda keys: rates(keys, chunk_size=7))(keys), np.diag(crossed), rtol=1e-6
    )


def test_a_traced_bad_member_leaves_the_others_alone():
    def everything(chances, count):
        simulated = simulate_error_rate(jax.random.key(0), chances, count, num_trials=5000)
        return simulated.status, [
            exact_error_rate(chances, count),
            normal_error_rate(chances, chances * (1 - chances), count),
            rollouts_needed(chances, 0.05, max_rollouts=count),
            simulated.rate,
        ]

    chances = np.array([PAIR, [0.5, 1.5], [np.nan, 0.5], PAIR])
    status, results = jax.jit(jax.vmap(everything))(chances, np.array([500, 500, 500, 0]))
    assert status.tolist() == [Status.CONVERGED] + [Status.INVALID] * 3
    assert np.isnan(np.array(results)[:, 1:]).all()
    exact, normal, needed, simulated = np.array(results)[:, 0]
    assert exact == pytest.approx(np.exp(log_pair_rate(*PAIR, 500)), rel=1e-4)
    assert normal == pytest.approx(exact, rel=0.01)
    assert log_pair_rate(*PAIR, int(needed)) <= np.log(0.05) < log_pair_rate(*PAIR, int(needed) - 1)
    assert_within_noise(simulated, exact, 5000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exact_error_rate([PAIR, [0.5, 1.5]], 4), "found 1.5 at member 1, candidate 1"),
        (lambda: exact_error_rate(0.5, 4), "success_probabilities must have shape"),
        (lambda: exact_error_rate(PAIR, [4, 0]), "num_rollouts .* found 0 at member 1"),
        (lambda: exact_error_rate(PAIR, 2.5), "num_rollouts must be a whole number"),
        (lambda: exact_error_rate(PAIR, 2**32 + 4), "num_rollouts .* to 16,777,216"),
        (lambda: exact_error_rate(PAIR, 4, allowed=[False, False]), "allowed must leave"),
        (lambda: exact_error_rate(PAIR, 4, tolerance=-1), "tolerance"),
        (lambda: exact_error_rate([PAIR] * 2, [1, 2, 3]), "do not broadcast"),
        (lambda: normal_error_rate(PAIR, [1, -1], 4), "variances .* candidate 1"),
        (lambda: normal_error_rate([-np.inf] * 2, 1, 4), "means must leave"),
        (lambda: rollouts_needed(PAIR, 0), "max_error_rate"),
        (lambda: rollouts_needed([3, 4], 0.1), "without variances"),
        (lambda: simulate_error_rate(0, PAIR, 4, num_trials=9), "key"),
        (lambda: simulate_error_rate(jax.random.key(0), PAIR, 4, num_trials=0), "num_trials"),
        (
            lambda: planner_error_rate(jax.random.key(0), lambda _: 0.5, PAIR, num_trials=1),
            "integer",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_command_prints_the_table_and_the_rollouts_needed(capsys):
    assert main(["error-rate", "0.70", "0.75", "--rollouts", "16", "256", "--target", "0.05"]) == 0
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    assert ["16", "0.158", "0.376", "0.377016"] in rows
    assert ["256", "0.039", "0.102", "0.102496"] in rows
    assert rows[-1][:2] == ["0.05", "431"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("0.7", "at least two"),
        ("70 75", "from 0 to 1; found 70"),
        ("0.7 0.8 --rollouts 0", "--rollouts must be"),
        ("0.7 0.8 --target 5", "--target must be"),
        ("0.7 0.8 --seed -1", "--seed must be"),
        ("0.7 x", "invalid float"),
    ],
)
def test_command_fails_in_one_line(arguments, message, capsys):
    assert main(["error-rate", *arguments.split()]) != 0
    printed = capsys.readouterr()
    assert not printed.out and message in printed.err and printed.err.count("\n") == 1


@pytest.mark.parametrize("module", [error_rates.exact, error_rates.normal, error_rates.needed])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed
