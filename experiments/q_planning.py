"""Random-sample Q-planning converges to the model's optimal action values.

Each update draws a pair and one of its outcomes. The models are the taxi at discount 0.8, and the
Dyna maze with a slippery floor at 0.95. The error is the largest over all pairs, as a share of the
largest value.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, run, save_plot

import jaxplan
from jaxplan import examples, plot


def figures(folder: str, most: int, runs: int) -> Iterator[Figure]:
    keys, updates = jax.random.split(jax.random.key(0), (runs, 1)), most // 4 ** np.arange(7)[::-1]
    errors = {}
    for name, mdp, discount in [
        ("taxi", examples.taxi(), 0.8),
        ("slippery maze", examples.gridworld(slip=0.2), 0.95),
    ]:
        exact = jaxplan.q_values(mdp, jaxplan.solve(mdp, discount).values, discount)
        learned = jaxplan.q_planning(keys, mdp, discount, num_updates=updates).q_values
        errors[name] = np.asarray(abs(learned - exact).max((-2, -1)) / exact.max())
        means = errors[name].mean(0)
        print(f"{name}: the error is {means[-1]:.2%} after {most:,} updates")
        yield Figure(f"{name}: the error keeps falling", (np.diff(means) < 0).all(), True)
        yield Figure(f"{name}: it ends below 2%", means[-1] < 0.02, True)
    axes = plot.learning_curves(errors, x=updates, marker="o")
    axes.set(xlabel="updates", ylabel="largest error, relative", xscale="log", yscale="log")
    save_plot(axes.figure, folder, "q_planning")


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--updates", type=int, default=2**21)
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.updates, options.runs))
