"""Dyna-Q and Dyna-Q+ when the maze changes under them.

In the blocking maze the short way closes and a longer one opens. In the shortcut maze the old way
stays, and a shorter one opens, which an agent has no reason to look for. The book gives no
parameters, so its totals are only a guide.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, print_table, run, save_plot

import jaxplan
from jaxplan import examples, plot

# The maps, the steps before and after the change, the planning steps, the bonus, the book's totals.
MAZES = {
    "blocking": (examples.BLOCKING_MAZE, (1000, 2000), 10, 1e-4, (97, 150)),
    "shortcut": (examples.SHORTCUT_MAZE, (3000, 3000), 50, 1e-3, (308, 400)),
}


def rewards(agent, keys: jax.Array, maps: tuple, steps: tuple, **options) -> np.ndarray:
    """`[runs, T]`, the cumulative reward over both mazes."""
    state, curves = None, []
    for text, count in zip(maps, steps, strict=True):
        maze = examples.gridworld(text)
        result = agent(keys, maze, 0.95, num_steps=count, step_size=1, init=state, **options)
        state, curves = result.state, [*curves, result.cumulative_reward]
    return np.concatenate(curves, -1)


def figures(folder: str, runs: int) -> Iterator[Figure]:
    keys, rows = (
        jax.random.split(jax.random.key(0), runs),
        [["maze", "agent", "total", "the book's"]],
    )
    for name, (maps, steps, plans, bonus, published) in MAZES.items():
        plain = rewards(jaxplan.dyna_q, keys, maps, steps, planning_steps=plans)
        plus = rewards(jaxplan.dyna_q_plus, keys, maps, steps, planning_steps=plans, bonus=bonus)
        curves = {"Dyna-Q": plain, "Dyna-Q+": plus}
        for (agent, curve), total in zip(curves.items(), published, strict=True):
            rows.append([name, agent, f"{curve[:, -1].mean():.0f}", str(total)])
        axes = plot.learning_curves(curves)
        axes.axvline(steps[0], color="grey", linestyle=":")
        axes.set(xlabel="step", ylabel="cumulative reward", title=f"The {name} maze")
        save_plot(axes.figure, folder, f"{name}_maze")

        lead = plus[:, -1] - plain[:, -1]
        yield Figure(f"{name}: Dyna-Q+ earns more", lead.mean() > 4 * lead.std() / runs**0.5, True)
        late_plain, late_plus = (curve[:, -1] - curve[:, -501] for curve in (plain, plus))
        if name == "blocking":
            # The new way takes 16 steps, so 20 goals in 500 steps are out of reach by chance.
            shares = [(late >= 20).mean() for late in (late_plain, late_plus)]
            label = f"blocking: both recover, in {shares[0]:.0%} and {shares[1]:.0%} of runs"
            yield Figure(label, 0 < shares[0] < shares[1], True)
        else:
            # The old way takes 16 steps, so more than 32 goals in 500 steps need the shortcut.
            shares = [(late > 32).mean() for late in (late_plain, late_plus)]
            label = (
                f"shortcut: only Dyna-Q+ takes it, in {shares[1]:.0%} of runs to {shares[0]:.0%}"
            )
            yield Figure(label, shares[0] < 0.1 and shares[1] > 0.9, True)
    print_table(rows)


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--runs", type=int, default=300)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.runs))
