"""Real-time dynamic programming against value iteration, on a racetrack.

Value iteration sweeps in place until no value moves by 1e-4. RTDP runs episodes from values of 0
until its greedy policy, with ties at random, is within 1% of the best lap time.
"""

from collections.abc import Iterator

import jax
import numpy as np
from comparison import Figure, plot_options, print_table, run, save_plot

import jaxplan
from jaxplan import examples, plot

SMALL_TRACK = "\n".join(["#.......G"] * 3 + ["#...#####"] * 5 + ["#SSS#####"])


def lap_time(track: jaxplan.MDP, q_values: jax.Array) -> np.ndarray:
    """The expected steps of the greedy policy."""
    best = q_values == q_values.max(-1, keepdims=True)
    policy = best / best.sum(-1, keepdims=True)
    # Short of 1, so that a policy that parks for ever has a time too.
    values = jaxplan.evaluate_policy(track, policy, 1 - 1e-4, rtol=1e-3).values
    return -np.asarray(values @ track.initial)


def figures(folder: str, track: jaxplan.MDP, runs: int, episodes: int) -> Iterator[Figure]:
    key, pairs = jax.random.key(0), track.num_states * track.num_actions
    sweeps = [jaxplan.q_planning(key, track, 1, num_updates=0, update="expected", order="sweep")]
    while len(sweeps) < 2 or abs(sweeps[-1].q_values - sweeps[-2].q_values).max() > 1e-4:
        options = {"update": "expected", "order": "sweep", "init": sweeps[-1].state}
        sweeps.append(jaxplan.q_planning(key, track, 1, num_updates=pairs, **options))
    swept = lap_time(track, np.stack([each.q_values for each in sweeps[1:]]))

    keys, state, updates, times = jax.random.split(key, runs), None, [], []
    while not times or times[-1].mean() > 1.01 * swept[-1]:
        result = jaxplan.rtdp(keys, track, 1, num_episodes=episodes, init=state)
        state = result.state
        updates.append(float(result.num_updates.mean()))
        times.append(lap_time(track, result.q_values))

    curves = {"RTDP": np.stack(times, 1), "value iteration": swept[None]}
    x = {"RTDP": updates, "value iteration": pairs * np.arange(1, len(sweeps))}
    axes = plot.learning_curves(curves, x=x, marker=".")
    axes.set(xlabel="updates", ylabel="steps in a lap", ylim=(0.95 * swept[-1], 2 * swept[-1]))
    save_plot(axes.figure, folder, "racetrack")

    untouched = (result.update_counts.sum(-1) == 0).mean()
    enough = pairs * (1 + np.argmax(swept <= 1.01 * swept[-1]))
    print_table(
        [
            [f"{track.num_states:,} states", "updates", "lap"],
            ["value iteration, converged", f"{int(sweeps[-1].num_updates):,}", f"{swept[-1]:.2f}"],
            ["value iteration, within 1%", f"{enough:,}", ""],
            ["RTDP, within 1%", f"{updates[-1]:,.0f}", f"{times[-1].mean():.2f}"],
        ]
    )
    share = updates[-1] / int(sweeps[-1].num_updates)
    yield Figure(f"RTDP needs fewer updates: {share:.0%} as many", share < 1, True)
    yield Figure(f"it never touches some states: {untouched:.1%}", untouched > 0, True)


if __name__ == "__main__":
    parser = plot_options(__doc__)
    parser.add_argument("--quick", action="store_true", help="a small track")
    options = parser.parse_args()
    text, *sizes = (SMALL_TRACK, 4, 200) if options.quick else (examples.RIGHT_TURN, 8, 1000)
    run(lambda: figures(options.output, examples.racetrack(text), *sizes))
