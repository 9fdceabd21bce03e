"""How many episodes does Dyna-Q need on the Dyna maze, with 0, 5 and 50 planning steps?

The shortest path is 14 steps, and exploring adds about 3. An agent counts as near-optimal from the
first episode whose mean length is under twice the shortest.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, run, save_plot

import jaxplan
from jaxplan import examples, plot

PUBLISHED = {0: 25, 5: 5, 50: 3}


def figures(folder: str, runs: int) -> Iterator[Figure]:
    keys, plans = jax.random.split(jax.random.key(0), runs), np.array([*PUBLISHED])[:, None]
    result = jaxplan.dyna_q(keys, examples.gridworld(), 0.95, planning_steps=plans, num_episodes=50)
    lengths = dict(zip(PUBLISHED, np.asarray(result.episode_lengths), strict=True))

    curves = {f"{n} planning steps": each[:, 1:] for n, each in lengths.items()}
    axes = plot.learning_curves(curves, x=np.arange(2, 51))
    axes.set(xlabel="episode", ylabel="steps in the episode")
    save_plot(axes.figure, folder, "dyna_maze")

    first = lengths[0][:, 0]
    near = abs(first.mean() - 868.7) < 4 * first.std() / np.sqrt(runs)
    yield Figure(
        f"the first episode, {first.mean():.0f} steps, is a random walk of 868.7", near, True
    )
    for n, published in PUBLISHED.items():
        episode = 1 + np.argmax(lengths[n].mean(0) < 28)
        label = f"n = {n}: near-optimal in episode {episode}, within a third of {published}"
        yield Figure(label, abs(episode - published) <= published / 3, True)


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.runs))
