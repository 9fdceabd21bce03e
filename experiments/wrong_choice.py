"""How often do n rollouts of each candidate choose the worse one?

Two candidate tokens lead to a right answer with probability 0.70 and 0.75. This finds the chance
of choosing the first by a normal approximation, exactly and by simulation. Then it maps the exact
chance over the gap between the two and n.
"""

from collections.abc import Iterator

import jax
import matplotlib.figure
import numpy as np
from comparison import Figure, plot_options, run, save_plot

import jaxplan

CHANCES = np.array([0.70, 0.75])
ROLLOUTS = np.array([16, 64, 256])
TRIALS = 200_000
TARGET = 0.05


def table() -> Iterator[Figure]:
    variances = CHANCES * (1 - CHANCES)
    gap_errors = np.sqrt(variances.sum() / ROLLOUTS)
    yield Figure("standard error of the gap, n = 16, 64, 256", gap_errors, (0.158, 0.079, 0.039), 3)
    normal = jaxplan.normal_error_rate(CHANCES, variances, ROLLOUTS)
    yield Figure("normal approximation", normal, (0.376, 0.263, 0.102), 3)
    exact = np.asarray(jaxplan.exact_error_rate(CHANCES, ROLLOUTS))
    yield Figure("exact", exact, (0.377016, 0.263588, 0.102496), 6)
    simulated = jaxplan.simulate_error_rate(jax.random.key(0), CHANCES, ROLLOUTS, num_trials=TRIALS)
    rates = np.asarray(simulated.rate)
    close = abs(rates - exact) <= 4 * np.sqrt(exact * (1 - exact) / TRIALS)
    shown = ", ".join(f"{rate:.3f}" for rate in rates)
    yield Figure(f"simulated {shown}: within 4 standard errors", close.all(), True)


def error_map(output: str) -> Iterator[Figure]:
    gaps, rollouts = np.geomspace(0.005, 0.25, 100), np.unique(np.geomspace(1, 1024, 140).round())
    pairs = np.stack([np.full_like(gaps, CHANCES[0]), CHANCES[0] + gaps], -1)
    rates = np.asarray(jaxplan.exact_error_rate(pairs[:, None], rollouts))
    needed = np.asarray(jaxplan.rollouts_needed(pairs, TARGET))
    plot(gaps, rollouts, rates, needed, output)
    falling = (np.diff(rates, axis=0) < 0).all() and (np.diff(rates, axis=1) < 0).all()
    yield Figure("the rate falls with the gap and with n", falling, True)
    agrees = ((rates <= TARGET) == (rollouts >= needed[:, None])).all()
    yield Figure(f"the rollouts needed mark where the map passes {TARGET}", agrees, True)


def plot(
    gaps: np.ndarray, rollouts: np.ndarray, rates: np.ndarray, needed: np.ndarray, output: str
) -> None:
    # A figure made without pyplot is drawn by Agg, and needs no display.
    figure = matplotlib.figure.Figure(figsize=(7, 4.8), layout="constrained")
    axes = figure.subplots()
    jaxplan.plot.error_rate_map(
        rates.T,
        x=rollouts,
        y=gaps,
        levels=[0.001, 0.2, 0.4],
        label="chance of choosing the worse candidate",
        ax=axes,
    )
    axes.plot(needed, gaps, "k", label=f"rollouts needed for {TARGET}")
    gap = np.full(len(ROLLOUTS), np.ptp(CHANCES))
    axes.plot(ROLLOUTS, gap, "wo", markeredgecolor="k", label="0.70 against 0.75")
    axes.set(xlabel="rollouts for each candidate", ylabel="gap in success probability")
    axes.set_title(
        f"Exact error rate, when the worse candidate succeeds {CHANCES[0]:.0%} of the time"
    )
    axes.legend(loc="lower left")
    save_plot(figure, output, "wrong_choice")


def figures(output: str) -> Iterator[Figure]:
    yield from table()
    yield from error_map(output)


if __name__ == "__main__":
    options = plot_options(__doc__).parse_args()
    run(lambda: figures(options.output))
