"""Times `jaxplan.estimate_value` beside a Numba loop on every core, with the answers checked."""

import argparse
import functools

import jax
import numba
import numpy as np
from timing import best_time, one_time

import jaxplan


@numba.njit(parallel=True, fastmath=True)
def numba_returns(
    cumulative: np.ndarray, successors: np.ndarray, rewards: np.ndarray, episodes: int
) -> tuple[float, float]:
    """The mean and standard error of undiscounted returns. Beyond a row's last sum is the end."""
    total = squares = 0.0
    width = cumulative.shape[1]
    for _ in numba.prange(episodes):
        state, earned = 1, 0.0
        while True:
            earned += rewards[state]
            uniform, outcome = np.random.random(), 0
            for k in range(width):
                outcome += cumulative[state, k] <= uniform
            if outcome == width:
                break
            state = successors[state, outcome]
        total += earned
        squares += earned * earned
    mean = total / episodes
    return mean, np.sqrt((squares / episodes - mean * mean) / episodes)


def build(name: str) -> jaxplan.MDP:
    """A model whose episodes last 10 steps on average."""
    if name == "taxi":
        return jaxplan.examples.taxi(0.1)
    rng, pairs = np.random.default_rng(0), (10_000, 2)
    successors, table = rng.integers(0, 10_000, (*pairs, 5)), 0.9 * rng.dirichlet([1] * 5, pairs)
    return jaxplan.MDP.from_sparse(successors, table, rng.normal(size=pairs), termination=0.1)


def measure(name: str, episodes: int) -> None:
    mdp = build(name)
    policy = np.ones(mdp.num_states, np.int32)
    table = np.asarray(mdp.probabilities, float)[:, 1]
    successors = np.indices(table.shape)[1] if mdp.next_states is None else mdp.next_states[:, 1]
    arguments = (
        table.cumsum(1),
        np.array(successors),
        np.array(mdp.rewards[:, 1], float),
        episodes,
    )
    exact = float(jaxplan.evaluate_policy(mdp, policy, 1).values[1])
    mean, error = numba_returns(*arguments)
    assert abs(mean - exact) < 5 * error
    peer = best_time(lambda: numba_returns(*arguments))
    print(f"{name}: {episodes:,} episodes; Numba {10 * episodes / peer / 1e6:.0f} M steps/s")

    estimate = functools.partial(jaxplan.estimate_value, num_rollouts=episodes)
    for label, function in [
        ("float32", estimate),
        ("float64", estimate),
        ("jit", jax.jit(estimate)),
    ]:
        with jax.enable_x64(label == "float64"):
            call = jax.tree_util.Partial(function, jax.random.key(0), build(name), policy, 1, 1.0)
            first, seconds, found = one_time(call), best_time(call), call()
            assert abs(found.mean - exact) < 5 * found.standard_error
        print(f"  {peer / seconds:5.2f}x Numba: {label}; first call {first:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2_000_000)
    options = parser.parse_args()
    print(f"jax {jax.__version__}; Numba has {numba.get_num_threads()} threads")
    for name in ("taxi", "10,000 sparse states"):
        measure(name, options.episodes)
