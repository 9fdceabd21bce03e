"""Times the background planners beside Numba loops on every core, with the results compared."""

import argparse
import functools
import resource

import jax
import numba
import numba_agents as peers
import numpy as np
from timing import best_time, one_time

import jaxplan
from jaxplan import examples


def agents(mdp: jaxplan.MDP, steps: int) -> dict:
    """Each agent as a function of keys and a model, and its peer."""
    successors, terminal = np.asarray(mdp.next_states)[..., 0], np.asarray(mdp.terminal)
    moves, start = np.where(terminal[successors], -1, successors), int(mdp.initial.argmax())

    def pair(ours, theirs, *arguments, **options):
        ours = functools.partial(ours, discount=peers.DISCOUNT, **options)
        return ours, lambda lucks: theirs(lucks, moves, *arguments)

    def dyna(ours, theirs, planning_steps, setting=0.0, **options):
        options |= {"num_steps": steps, "planning_steps": planning_steps}
        return pair(ours, theirs, start, steps, planning_steps, setting, **options)

    updates = 50 * steps
    planning = {"num_updates": updates, "step_size": peers.STEP_SIZE}
    live = np.flatnonzero(~terminal)
    return {
        "dyna_q": dyna(jaxplan.dyna_q, peers.dyna, 50),
        "dyna_q_5": dyna(jaxplan.dyna_q, peers.dyna, 5),
        "q_learning": dyna(jaxplan.dyna_q, peers.dyna, 0),
        "dyna_q_plus": dyna(jaxplan.dyna_q_plus, peers.dyna, 50, 1e-3, bonus=1e-3),
        "sweeping": dyna(jaxplan.prioritized_sweeping, peers.sweeping, 5, 1e-4, threshold=1e-4),
        "q_planning": pair(jaxplan.q_planning, peers.q_planning, live, start, updates, **planning),
        "rtdp": pair(jaxplan.rtdp, peers.rtdp, start, steps, num_steps=steps, initial_values=1),
    }


def against_numba(names: list[str], runs: int, steps: int) -> None:
    keys, maze = jax.random.split(jax.random.key(0), runs), examples.gridworld()
    for name, (agent, peer) in agents(maze, steps).items():
        if names and name not in names:
            continue
        rates = []
        for xorshift in (False, True):
            call = functools.partial(peer, peers.seeds(runs, xorshift))
            updates, theirs = call()
            rates.append(updates.sum() / best_time(call) / 1e6)
        print(f"{name}: Numba {rates[0]:.0f} M updates/s, or {rates[1]:.0f} M with xorshift")
        for label in ("float32", "float64", "jit"):
            with jax.enable_x64(label == "float64"):
                function = jax.jit(agent) if label == "jit" else agent
                call = functools.partial(function, keys, examples.gridworld())
                first, seconds, run = one_time(call), best_time(call), jax.device_get(call())
            run.check()
            ours = run.q_values[:, maze.initial.argmax()].max(-1)
            ours = ours if run.cumulative_reward is None else run.cumulative_reward[:, -1]
            noise = np.sqrt((ours.var() + theirs.var()) / runs)
            assert abs(ours.mean() - theirs.mean()) < 5 * noise + 1e-4
            rate = run.num_updates.sum(dtype=float) / seconds / 1e6
            ratios = f"{rate / rates[0]:.2f}x and {rate / rates[1]:.2f}x"
            print(f"  {label}: {rate:.0f} M, {ratios}; first call {first:.1f} s", flush=True)


def by_size() -> None:
    """Random models with exploring starts, so that the whole table is in use."""
    print("Nanoseconds per update of one run, at 50, 5,000 and 50,000 states")
    length, key = {"num_steps": 500_000, "record_every": 1000}, jax.random.key(0)
    for agent, options in [
        (jaxplan.dyna_q, length | {"planning_steps": 10}),
        (jaxplan.dyna_q_plus, length | {"planning_steps": 10}),
        (jaxplan.prioritized_sweeping, length | {"planning_steps": 2}),
        (jaxplan.q_planning, {"num_updates": 5_000_000}),
        (jaxplan.rtdp, length),
    ]:
        costs = []
        for states in (50, 5000, 50_000):
            mdp = examples.random_mdp(key, states, 4, num_outcomes=1)
            starts = {"start": np.full(states, 1 / states), "max_episode_steps": 10}
            call = functools.partial(agent, key, mdp, 0.95, **options, **starts)
            updates = int(call().num_updates)
            costs.append(f"{1e9 * best_time(call) / updates:6.1f}")
        print(*costs, agent.__name__, flush=True)


def many_mazes() -> None:
    mazes = examples.random_maze(jax.random.split(jax.random.key(0), (1000, 1)), 6, 9)
    seeds = jax.random.split(jax.random.key(1), 30)
    seconds = one_time(
        lambda: jaxplan.dyna_q(seeds, mazes, 0.95, planning_steps=5, num_episodes=50).check()
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"1,000 mazes x 30 seeds x 50 episodes: {seconds:.1f} s; the process peaks at {peak:.2f} GB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", help="time only these, and only beside Numba")
    parser.add_argument("--runs", type=int, default=512)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    print(f"jax {jax.__version__}; Numba has {numba.get_num_threads()} threads")
    if not options.agents:
        many_mazes()
        by_size()
    against_numba(options.agents, options.runs, options.steps)
