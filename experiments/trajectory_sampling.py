"""Should expected updates follow the policy's own episodes, or cycle over all pairs?

The tasks are undiscounted and random, with two actions and b successors for each pair. The score is
the true value of the greedy policy from the start.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, run, save_plot
from matplotlib.figure import Figure as Plot

import jaxplan
from jaxplan import examples, plot

ORDERS = {"on-policy": "trajectory", "uniform": "sweep"}
# Updates for each state.
CHECKPOINTS = np.array([0, 0.25, 0.5, 1, 2, 3, 5, 8, 12, 16, 20])


def scores(keys: jax.Array, tasks: jaxplan.MDP, order: str) -> np.ndarray:
    """`[tasks, checkpoints]`."""
    state, found = None, []
    for updates in np.diff(np.round(CHECKPOINTS * tasks.num_states), prepend=0):
        result = jaxplan.q_planning(
            keys, tasks, 1, num_updates=updates, update="expected", order=order, init=state
        )
        state, policy = result.state, jaxplan.greedy_policy(result.q_values)
        found.append(jaxplan.evaluate_policy(tasks, policy, 1, atol=1e-3).values[:, 0])
    return np.stack(found, 1)


def figures(folder: str, cases: list[tuple[int, int]], num_tasks: int) -> Iterator[Figure]:
    picture = Plot(figsize=(4 * len(cases), 3.6), layout="constrained")
    for_tasks, for_episodes = jax.random.split(jax.random.key(0), (2, num_tasks))
    panels = picture.subplots(1, len(cases), squeeze=False)[0]
    for (states, b), axes in zip(cases, panels, strict=True):
        tasks, name = examples.branching_task(for_tasks, states, b), f"{states:,} states, b = {b}"
        curves = {label: scores(for_episodes, tasks, order) for label, order in ORDERS.items()}
        plot.learning_curves(curves, x=CHECKPOINTS * states, ax=axes)
        axes.set(xlabel="expected updates", ylabel="value of the start", title=name)

        lead = curves["on-policy"] - curves["uniform"]
        mean, noise = lead.mean(0), 3 * lead.std(0) / np.sqrt(num_tasks)
        print(f"{name}: on-policy leads by {', '.join(f'{each:.2f}' for each in mean[1:])}")
        yield Figure(f"{name}: on-policy leads early", mean[1] > noise[1], True)
        if states <= 1000:
            yield Figure(f"{name}: it trails later", mean[-1] < -noise[-1], True)
        else:
            early = slice(1, np.searchsorted(CHECKPOINTS * states, 20_000, "right"))
            lasts = (mean[early] > noise[early]).all()
            yield Figure(f"{name}: it still leads at 20,000 updates", lasts, True)
    save_plot(picture, folder, "trajectory_sampling")


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--quick", action="store_true", help="1,000 states and b = 3 alone")
    options = parser.parse_args()
    chosen = [(1000, 3)] if options.quick else [(1000, 1), (1000, 3), (1000, 10), (10_000, 1)]
    run(lambda: figures(options.output, chosen, 60 if options.quick else 200))
