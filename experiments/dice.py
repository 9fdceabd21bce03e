"""The sum of 12 dice, from a distribution model and from a sample model.

A sample model only has to roll a die. A distribution model must list every outcome, and in return
gives exact answers: here the chance of each sum, which is the expected number of visits to it after
the last roll.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, run, save_plot
from matplotlib.figure import Figure as Plot
from scipy import stats

import jaxplan

DICE, SUMS, THROWS = 12, 73, 100_000


def distribution_model() -> jaxplan.MDP:
    """State `rolled * SUMS + total`. Each roll pays its face."""
    rolled, total = np.divmod(np.arange((DICE + 1) * SUMS), SUMS)
    faces = np.arange(1, 7)
    after = np.minimum(rolled + 1, DICE)[:, None] * SUMS + (total[:, None] + faces) % SUMS
    return jaxplan.MDP.from_sparse(
        after[:, None],
        np.full((len(after), 1, 6), 1 / 6),
        transition_rewards=faces[None, None],
        terminal=rolled == DICE,
    )


def roll(key: jax.Array, _: None, rolled: jax.Array, action: jax.Array) -> tuple:
    return rolled + 1, jax.random.randint(key, (), 1, 7), rolled + 1 == DICE


def figures(folder: str) -> Iterator[Figure]:
    mdp = distribution_model()
    policy = np.zeros(mdp.num_states, int)
    chances = np.asarray(jaxplan.expected_visits(mdp, policy, 1)[-SUMS:])
    yield Figure("exact mean", chances @ np.arange(SUMS), 42, 6)
    yield Figure("exact variance", jaxplan.return_variance(mdp, policy, 1)[0, 0], 35, 6)
    yield Figure("exact chance of 42", chances[42], 0.0665, 4)

    keys = jax.random.split(jax.random.key(0), THROWS)
    throws = jaxplan.rollout(
        keys, jaxplan.Simulator(roll, 1), lambda key, state: 0, 0, horizon=DICE
    )
    counts = np.bincount(np.asarray(throws.rewards.sum(-1), int), minlength=SUMS)
    common = THROWS * chances > 10
    pooled = [np.append(each[common], each[~common].sum()) for each in (counts, THROWS * chances)]
    yield Figure("samples pass a chi-squared test", stats.chisquare(*pooled).pvalue > 1e-4, True)

    plot = Plot(layout="constrained")
    axes = plot.subplots()
    axes.bar(np.arange(SUMS), counts / THROWS, color="silver", label=f"{THROWS:,} sampled throws")
    axes.plot(np.arange(DICE, SUMS), chances[DICE:], ".", label="exact")
    axes.set(xlabel="sum of 12 dice", ylabel="chance", xlim=(DICE, SUMS - 1))
    axes.legend()
    save_plot(plot, folder, "dice")


if __name__ == "__main__":
    options = plot_options(__doc__).parse_args()
    run(lambda: figures(options.output))
