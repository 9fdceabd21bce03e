"""How often does policy iteration get worse, if its evaluation is n rollouts?

The taxi driver, who quits with probability 0.1 after each fare, starts by always cruising. In each
step, every zone takes the action with the best mean over n rollouts of the current policy. With
exact action values no step could lower a zone's value. Here, count the steps that do.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, print_table, run, save_plot
from matplotlib.figure import Figure as Plot

import jaxplan

STEPS = 4


def share_worse(key: jax.Array, rollouts: int, runs: int, paired: bool) -> np.ndarray:
    """For each run, the share of its steps that lower some zone's value."""
    taxi = jaxplan.examples.taxi(0.1)
    policies = [np.zeros((runs, 3), np.int32)]
    for keys in jax.random.split(key, (STEPS, runs, 3)):
        decision = jaxplan.rollout_planner(
            keys, taxi, policies[-1][:, None], np.arange(3), 1, num_rollouts=rollouts, paired=paired
        )
        policies.append(np.asarray(decision.action))
    values = jaxplan.evaluate_policy(taxi, np.stack(policies), 1).values
    return (np.diff(values, axis=0) < -1e-3).any(-1).mean(0)


def figures(folder: str, budgets: list[int], runs: int) -> Iterator[Figure]:
    plot, rates, errors = Plot(layout="constrained"), {}, {}
    axes = plot.subplots()
    keys = iter(jax.random.split(jax.random.key(0), 2 * len(budgets)))
    for name in ("independent", "paired"):
        shares = np.array([share_worse(next(keys), n, runs, name == "paired") for n in budgets])
        rates[name], errors[name] = shares.mean(1), shares.std(1) / np.sqrt(runs)
        jaxplan.plot.learning_curves({name: shares.T}, x=budgets, marker="o", ax=axes)
    axes.set(
        xlabel="rollouts for each action", ylabel="share of steps that lower a value", xscale="log"
    )
    save_plot(plot, folder, "noisy_improvement")
    rows = [[str(n), *(f"{r[i]:.3f}" for r in rates.values())] for i, n in enumerate(budgets)]
    print_table([["rollouts", *rates], *rows])

    noisy, paired = rates.values()
    noise = 4 * np.hypot(*errors.values())
    yield Figure("noise makes steps that lose", noisy[0] > noise[0], True)
    yield Figure(
        "pairing loses less, at the most rollouts", paired[-1] < noisy[-1] - noise[-1], True
    )


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--rollouts", type=int, nargs="+", default=[4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()
    run(lambda: figures(options.output, options.rollouts, options.runs))
