"""How many updates does prioritized sweeping save, on the Dyna maze at finer resolutions?

Both agents plan 5 steps with a step size of 1. After each episode the greedy path is followed, and
an agent has finished once that path is within a fifth of the shortest.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, print_table, run, save_plot

import jaxplan
from jaxplan import examples, plot

AGENTS = {
    "Dyna-Q": jaxplan.dyna_q,
    "prioritized sweeping": functools.partial(jaxplan.prioritized_sweeping, threshold=1e-4),
}
MOST_EPISODES = 2000


def updates_needed(agent, keys: jax.Array, maze: jaxplan.MDP) -> np.ndarray:
    """`[runs]`, with NaN for those that never finished."""
    start = int(maze.initial.argmax())
    shortest = 1 + np.log(jaxplan.solve(maze, 0.95).values[start]) / np.log(0.95)
    horizon, state, needed = int(1.2 * shortest + 1e-3), None, np.full(len(keys), np.nan)
    for _ in range(MOST_EPISODES):
        result = agent(keys, maze, 0.95, planning_steps=5, num_episodes=1, step_size=1, init=state)
        state, policy = result.state, jaxplan.greedy_policy(result.q_values)
        arrives = jaxplan.rollout(keys, maze, policy, start, horizon=horizon).done.any(-1)
        needed = np.where(arrives & np.isnan(needed), result.num_updates, needed)
        if not np.isnan(needed).any():
            break
    return needed


def figures(folder: str, doublings: int, runs: int) -> Iterator[Figure]:
    keys = jax.random.split(jax.random.key(0), runs)
    maps = [examples.scaled_maze(2 ** (k // 2), 2 ** (k - k // 2)) for k in range(doublings + 1)]
    sizes = [sum(map(text.count, ".SG")) for text in maps]
    needed = {
        name: np.stack([updates_needed(agent, keys, examples.gridworld(m)) for m in maps], 1)
        for name, agent in AGENTS.items()
    }
    axes = plot.learning_curves(needed, x=sizes, marker="o")
    axes.set(xlabel="open cells", ylabel="updates until near-optimal", xscale="log", yscale="log")
    save_plot(axes.figure, folder, "sweeping_mazes")

    dyna, sweeping = (np.nanmean(each, 0) for each in needed.values())
    unfinished = sum(np.isnan(each).sum(0) for each in needed.values())
    rows = [
        [f"{size:,}", f"{a:,.0f}", f"{b:,.0f}", f"{a / b:.1f}x", str(left)]
        for size, a, b, left in zip(sizes, dyna, sweeping, unfinished, strict=True)
    ]
    print_table([["cells", *AGENTS, "saving", "runs unfinished"], *rows])
    yield Figure("sweeping saves updates at every size", (dyna > sweeping).all(), True)
    yield Figure(
        "it saves 5 times or more at the median size", np.median(dyna / sweeping) >= 5, True
    )


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--doublings", type=int, default=7, help="of the number of cells")
    parser.add_argument("--runs", type=int, default=16)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.doublings, options.runs))
