"""What does a taxi driver's day pay, by simulation?

The driver quits with probability 0.1 after each fare, and starts at the market. 10,000 simulated
days give each policy's value to within about half a unit. But standing at the market beats cruising
there by only 0.32, and independent days show that gap at five standard errors only after some
millions. Days that share their random numbers show it after about a thousand.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, run, save_plot
from matplotlib.figure import Figure as Plot

import jaxplan

MARKET, STAND, CRUISE = 1, np.ones(3, int), np.zeros(3, int)
DAYS = 10_000
CLEARLY = 5


def figures(folder: str) -> Iterator[Figure]:
    taxi = jaxplan.examples.taxi(0.1)
    keys = jax.random.split(jax.random.key(0), 3)
    policies = np.stack([STAND, CRUISE])
    values = jaxplan.evaluate_policy(taxi, policies, 1).values
    variances = jaxplan.return_variance(taxi, policies, 1)[:, MARKET]
    errors = np.sqrt(variances[np.arange(2), policies[:, MARKET]] / DAYS)
    found = jaxplan.estimate_value(keys[:2], taxi, policies, MARKET, 1, num_rollouts=DAYS)
    print(f"Standing, cruising: {found.mean.round(2)} with errors {found.standard_error.round(2)}")
    yield Figure("exact standard errors of 10,000 days", errors, (0.58, 0.49), 2)
    yield Figure("simulated errors over exact ones", found.standard_error / errors, (1, 1), 1)
    close = (abs(found.mean - values[:, MARKET]) < 4 * errors).all()
    yield Figure("means within four standard errors", close, True)

    gap = np.diff(jaxplan.q_values(taxi, values[0], 1)[MARKET])[0]
    yield Figure("gap between the market's action values", gap, 0.320, 3)
    paired = jaxplan.estimate_q_values(
        keys[2], taxi, STAND, MARKET, 1, num_rollouts=DAYS, paired=True
    )
    assert paired.difference_error is not None
    spreads = {
        "independent": float(variances[0].sum()),
        "paired": DAYS * float(paired.difference_error[0, 1]) ** 2,
    }
    needed = {name: spread * (CLEARLY / gap) ** 2 for name, spread in spreads.items()}
    for name, days in needed.items():
        print(f"Days for each action to show the gap at {CLEARLY} errors, {name}: {days:,.0f}")
    yield Figure("millions of independent days needed", needed["independent"] / 1e6, 2, 0)
    yield Figure(
        "paired days need under a thousandth", needed["paired"] < needed["independent"] / 1000, True
    )

    plot, days = Plot(layout="constrained"), np.geomspace(10, 1e7)
    axes = plot.subplots()
    for name, spread in spreads.items():
        axes.loglog(days, np.sqrt(spread / days), label=name)
    axes.axhline(gap / CLEARLY, color="black", linestyle=":", label=f"the gap over {CLEARLY}")
    axes.set(xlabel="days for each action", ylabel="standard error of the gap")
    axes.legend()
    save_plot(plot, folder, "taxi_simulation")


if __name__ == "__main__":
    options = plot_options(__doc__).parse_args()
    run(lambda: figures(options.output))
