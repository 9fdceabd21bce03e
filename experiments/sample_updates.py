"""What do t sample updates buy, beside one expected update that costs as much as b of them?

A pair has b equally likely successors, whose values are known and standard normal. Averaging t
samples leaves a root-mean-square error of sqrt((b - 1) / (b t)). An expected update leaves none.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, run, save_plot

import jaxplan
from jaxplan import plot


def averaging(updates: jax.Array) -> jax.Array:
    return 1 / (updates + 1)


def figures(folder: str, branchings: list[int], tasks: int) -> Iterator[Figure]:
    rng, squares, shares = np.random.default_rng(0), {}, {}
    for b, keys in zip(
        branchings, jax.random.split(jax.random.key(0), (len(branchings), tasks, 1)), strict=True
    ):
        # Each outcome pays its successor's value and ends.
        values, row = rng.normal(size=(tasks, 1, 1, 1, b)), np.ones((1, 1, b))
        mdp = jaxplan.MDP.from_sparse(0 * row, row / b, done=row, transition_rewards=values)
        truth, updates = values.mean(-1), np.unique(np.geomspace(1, 2 * b, 20).round())
        sampled = jaxplan.q_planning(keys, mdp, 1, num_updates=updates, step_size=averaging)
        expected = jaxplan.q_planning(keys, mdp, 1, num_updates=1, update="expected")
        errors = np.asarray(sampled.q_values - truth)[..., 0, 0] ** 2
        squares[f"b = {b}"], shares[f"b = {b}"] = errors, updates / b

        off = abs(errors.mean(0) - (b - 1) / (b * updates)) / errors.std(0) * np.sqrt(tasks)
        yield Figure(
            f"b = {b}: errors within 4 standard errors of the formula", off.max() < 4, True
        )
        yield Figure(
            f"b = {b}: error after one expected update", abs(expected.q_values - truth).max(), 0, 9
        )
    axes = plot.learning_curves(squares, x=shares)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(
        xlabel="sample updates / b (an expected update is done at 1)",
        ylabel="mean squared error",
        yscale="log",
    )
    save_plot(axes.figure, folder, "sample_updates")


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--branchings", type=int, nargs="+", default=[2, 10, 100, 1000, 10_000])
    parser.add_argument("--tasks", type=int, default=500)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.branchings, options.tasks))
