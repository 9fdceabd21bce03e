"""How many updates does prioritized sweeping save, on the Dyna maze at finer resolutions?

Both agents plan 5 steps with a step size of 1. The threshold is 0, as far values in the largest
maze are themselves near 1e-4. After each episode the greedy path is followed, and an agent
has finished once that path is within a fifth of the shortest. A few settle on a longer
route for hundreds of episodes, so the table has medians, and the plot the runs that finish.

A real step counts as an update for both, since each works out its error. Prioritized sweeping
changes no value there, so by changes alone it saves far more.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, print_table, run, save_plot

import jaxplan
from jaxplan import examples, plot

AGENTS = {
    "Dyna-Q": (jaxplan.dyna_q, {"planning_steps": 5}),
    "sweeping": (jaxplan.prioritized_sweeping, {"planning_steps": 5, "threshold": 0}),
}
MOST_EPISODES = 100


def cost(agent, options: dict, keys: jax.Array, maze: jaxplan.MDP) -> np.ndarray:
    """`[2, runs]`: the changes to values, and the real steps. NaN if a run never finished."""
    moves, ends = np.asarray(maze.next_states)[..., 0], np.asarray(maze.terminal)
    start, runs = int(np.argmax(maze.initial)), np.arange(len(keys))
    shortest, reached = 0, np.array([start])
    while not ends[reached].any():
        shortest, reached = shortest + 1, np.unique(moves[reached])

    state = jaxplan.Agent.start(keys, *moves.shape, 0.95, max_outcomes=1, **options).state
    needed = np.full((2, len(keys)), np.nan)
    for _ in range(MOST_EPISODES):
        result = agent(keys, maze, 0.95, num_episodes=1, step_size=1, init=state, **options)
        state, q_values, at = result.state, np.asarray(result.q_values), np.full(len(keys), start)
        for _ in range(int(1.2 * shortest)):
            at = np.where(ends[at], at, moves[at, q_values[runs, at].argmax(-1)])
        needed = np.where(ends[at] & np.isnan(needed), [result.num_updates, state.steps], needed)
        if not np.isnan(needed).any():
            break
    return needed


def figures(folder: str, doublings: list[int], runs: int) -> Iterator[Figure]:
    keys = jax.random.split(jax.random.key(0), runs)
    maps = [examples.scaled_maze(2 ** (k // 2), 2 ** (k - k // 2)) for k in doublings]
    sizes = [sum(map(text.count, ".SG")) for text in maps]
    (dyna, _), (changes, steps) = (
        np.stack([cost(*agent, keys, examples.gridworld(text)) for text in maps], -1)
        for agent in AGENTS.values()
    )
    curves = {"Dyna-Q": dyna, "prioritized sweeping": changes + steps, "its changes alone": changes}
    axes = plot.learning_curves(curves, x=sizes, marker="o")
    axes.set(xlabel="open cells", ylabel="updates until near-optimal", xscale="log", yscale="log")
    save_plot(axes.figure, folder, "sweeping_mazes")

    medians = np.median(np.nan_to_num([*curves.values()], nan=np.inf), 1)
    savings, left = medians[0] / medians[1], np.isnan([dyna, changes]).sum(1).T
    rows = [
        [f"{size:,}", *(f"{each:,.0f}" for each in column), f"{saving:.1f}x", f"{a} and {b}"]
        for size, column, saving, (a, b) in zip(sizes, medians.T, savings, left, strict=True)
    ]
    print_table([["cells", *curves, "saving", "unfinished"], *rows])
    yield Figure("sweeping saves updates at every size", (savings > 1).all(), True)
    yield Figure("the median saving is 5 to 10 times", 5 <= np.median(savings) <= 10, True)


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument(
        "--doublings", type=int, nargs="+", default=[0, 2, 4, 6, 7], help="of cells"
    )
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.doublings, options.runs))
