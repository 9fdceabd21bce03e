"""How often does each decision-time planner choose a wrong action, for a given budget?

The model is a slippery grid with a small prize near the start and a large one farther off. The best
action heads for the large prize, but a random walk rarely gets there, so under the uniform rollout
policy the small prize looks better. More rollouts then make the rollout planner surer of the wrong
action, while the searches, which improve on that policy as they look ahead, find the right one.
With the optimal policy for its rollouts, the planner's only error is sampling noise.
"""

import functools
import operator
import pathlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, print_table, run, save_plot
from matplotlib import figure, ticker

import jaxplan

MAP = """
G.S...G
.......
"""
START, FAR_GOAL, FAR_PRIZE = 2, 6, 2.0
SLIP, DISCOUNT = 0.2, 0.9
# A random walk has nearly always ended by then, and the discount leaves 1.5% of any later prize.
HORIZON = 40
DEPTHS = np.arange(1, 9)


def two_prizes() -> jaxplan.MDP:
    grid = jaxplan.examples.gridworld(MAP, slip=SLIP)
    prizes = grid.transition_rewards * np.where(grid.next_states == FAR_GOAL, FAR_PRIZE, 1)
    return jaxplan.MDP.from_sparse(
        grid.next_states, grid.probabilities, transition_rewards=prizes, terminal=grid.terminal
    )


def planners(mdp: jaxplan.MDP, policies: np.ndarray) -> dict[str, Callable]:
    """`(budget, key) -> action`, by name. A budget is a number of simulated episodes."""

    def roll_out(halving: bool, budget: int, key: jax.Array) -> jax.Array:
        options = {"num_rollouts": budget // mdp.num_actions, "sequential_halving": halving}
        return jaxplan.rollout_planner(
            key, mdp, policies, START, DISCOUNT, horizon=HORIZON, **options
        ).action

    def search(tree_policy: str, budget: int, key: jax.Array) -> jax.Array:
        options = {"num_simulations": budget, "tree_policy": tree_policy}
        return jaxplan.mcts(key, mdp, START, DISCOUNT, horizon=HORIZON, **options).action[None]

    return {
        "rollouts, equal": functools.partial(roll_out, False),
        "rollouts, halving": functools.partial(roll_out, True),
        "MCTS, UCB": functools.partial(search, "ucb"),
        "MCTS, epsilon-greedy": functools.partial(search, "epsilon_greedy"),
    }


def figures(output: str = pathlib.Path("figures"), quick: bool = False) -> Iterator[Figure]:
    budgets, trials = ([4096], 24) if quick else ([16, 64, 256, 1024, 4096], 128)
    mdp = two_prizes()
    best = jaxplan.solve(mdp, DISCOUNT)
    truth = np.asarray(jaxplan.q_values(mdp, best.values, DISCOUNT))[START]
    optimal = np.eye(mdp.num_actions)[best.policy]
    policies = np.stack([np.full_like(optimal, 1 / mdp.num_actions), optimal])
    score = functools.partial(jaxplan.planner_error_rate, jax.random.key(0), num_trials=trials)

    # Each curve is an `ErrorRate` with an axis of budgets.
    curves = {}
    for name, choose in planners(mdp, policies).items():
        found = [score(functools.partial(choose, budget), truth) for budget in budgets]
        rates = jax.tree.map(lambda *each: np.stack(each, -1), *found)
        for index, policy in enumerate(("uniform", "optimal")[: len(rates.rate)]):
            curves[f"{name} ({policy} policy)"] = jax.tree.map(operator.itemgetter(index), rates)
    # Heuristic search draws nothing, so at each depth it is always right or always wrong.
    actions = jaxplan.heuristic_search(mdp, START, DISCOUNT, depth=DEPTHS).action
    by_depth = (truth[actions] < truth.max()).astype(float)

    rows = [[name, *(f"{rate:.3f}" for rate in curve.rate)] for name, curve in curves.items()]
    print_table([["episodes", *map(str, budgets)], *rows])
    plot(output, budgets, curves, by_depth, trials)
    yield Figure("heuristic search is wrong at depths 2 and 8", by_depth[[1, -1]], (1, 0))
    for name, curve in curves.items():
        if name.startswith("rollouts") and "uniform" in name:
            yield Figure(f"{name} ends up mostly wrong", curve.low[-1] > 0.5, True)
        else:
            yield Figure(f"{name} ends up mostly right", curve.high[-1] < 0.5, True)


def plot(output: str, budgets: list[int], curves: dict, by_depth: np.ndarray, trials: int) -> None:
    # A figure made without pyplot is drawn by Agg, and needs no display.
    picture = figure.Figure(figsize=(11, 4.2), layout="constrained")
    exact, sampled = picture.subplots(1, 2, sharey=True, width_ratios=[1, 2])
    exact.plot(DEPTHS, by_depth, "o-", color="black", drawstyle="steps-mid")
    exact.set(title="Heuristic search, leaves worth 0", xlabel="depth", ylabel="wrong-action rate")
    for name, curve in curves.items():
        dashes = "--" if "optimal" in name else "-"
        jaxplan.plot.learning_curves(
            curve, x=budgets, ax=sampled, label=name, marker="o", linestyle=dashes
        )
    title = f"Sampling planners: 95% intervals from {trials} trials"
    sampled.set(title=title, xlabel="simulated episodes", xscale="log")
    sampled.set_xticks(budgets, map(str, budgets))
    sampled.xaxis.set_minor_locator(ticker.NullLocator())
    picture.legend(loc="outside right center", fontsize="small")
    save_plot(picture, output, "planner_budgets")


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--quick", action="store_true", help="one budget, and fewer trials")
    arguments = parser.parse_args()
    run(lambda: figures(arguments.output, arguments.quick))
