"""Times the functions that have no benchmark of their own, through every interface.

The baseline is a Python loop over the code in baselines.py. Answers are checked against it.
"""

import argparse
import subprocess
import sys
import time

import baselines
import jax
import jax.numpy as jnp
import numpy as np
from baselines import DEPTH, HORIZON, ROLLOUTS, TEMPERATURE, guess
from interfaces import INTERFACES, other_interfaces, through
from timing import added_memory, best_time, one_time
from workloads import ROWS

import jaxplan


def first_action(mdp: jaxplan.MDP) -> np.ndarray:
    return np.zeros(mdp.num_states, np.int32)


def sampled(function, field: str, **options):
    def call(mdp, discount):
        arguments = (jax.random.key(0), mdp, first_action(mdp), 0, discount)
        return getattr(function(*arguments, horizon=HORIZON, **options), field)

    return call


def one_episode(mdp, _):
    return jaxplan.rollout(
        jax.random.key(0), mdp, first_action(mdp), 0, horizon=HORIZON
    ).rewards.sum(-1)


# The baseline's name, and the call. The discount stands in for a success rate too.
CASES = {
    "q_values": lambda m, d: jaxplan.q_values(m, guess(m.num_states), d),
    "bellman_residual": lambda m, d: jaxplan.bellman_residual(m, guess(m.num_states), d),
    "evaluate_policy": lambda m, d: jaxplan.evaluate_policy(m, first_action(m), d).values,
    "expected_visits": lambda m, d: jaxplan.expected_visits(m, first_action(m), d),
    "return_variance": lambda m, d: jaxplan.return_variance(m, first_action(m), d),
    "stationary_distribution": lambda m, _: jaxplan.stationary_distribution(m, first_action(m)),
    "backward_induction": lambda m, d: jaxplan.backward_induction(m, HORIZON, d).values[..., 0, :],
    "soft_solve": lambda m, d: jaxplan.soft_solve(m, d, TEMPERATURE).values,
    "heuristic_search": lambda m, d: jaxplan.heuristic_search(m, 0, d, depth=DEPTH).q_values,
    "rollout": one_episode,
    "estimate_value": sampled(jaxplan.estimate_value, "mean", num_rollouts=ROLLOUTS),
    "estimate_q_values": sampled(jaxplan.estimate_q_values, "mean", num_rollouts=ROLLOUTS),
    "rollout_planner": sampled(jaxplan.rollout_planner, "q_values", num_rollouts=ROLLOUTS),
    "exact_error_rate": lambda _, d: jaxplan.exact_error_rate(jnp.stack([d - 0.05, d], -1), 256),
    "normal_error_rate": lambda _, d: jaxplan.normal_error_rate(jnp.stack([d, d**0], -1), 1, 256),
}
# What two estimates may differ by, at about six standard errors.
NOISE = {"rollout": 60, "estimate_value": 5, "estimate_q_values": 5, "rollout_planner": 5}


def measure(name: str, work, interfaces: list[str]) -> None:
    baseline = getattr(baselines, name.replace("rollout_planner", "estimate_q_values"))
    members = min(len(work.discounts), 50)

    def loop() -> list:
        return [baseline(*work.member(index)) for index in range(members)]

    expected, peer = np.array(loop()), best_time(loop) / members

    def check(found: np.ndarray) -> None:
        room = NOISE.get(name, 2e-3 * abs(expected).max())
        np.testing.assert_allclose(found[:members], expected, rtol=0, atol=room)

    call = through("direct", CASES[name], work)
    first, memory, seconds = one_time(call), added_memory(call), best_time(call)
    check(np.asarray(call()))
    others = [
        f"{interface} {warm / seconds:.1f} ({cold:.1f} s)"
        for interface, cold, warm in other_interfaces(CASES[name], work, interfaces, check)
    ]
    ratio = peer * len(work.discounts) / seconds
    print(
        f"{ratio:7.2f}x {name}: {1e3 * seconds:.2f} ms ({first:.1f} s), {memory / 1e6:.0f} MB; "
        + ", ".join(others),
        flush=True,
    )


def command_line() -> None:
    """Whole processes, beside one that only imports JAX."""
    for arguments in (
        "-c import jax",
        "-m jaxplan solve FrozenLake8x8-v1 --discount 0.5:0.999:1000",
        "-m jaxplan error-rate 0.7 0.75 --rollouts 256",
    ):
        words = arguments.split(maxsplit=1 if arguments.startswith("-c") else -1)
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        print(f"{time.perf_counter() - start:7.1f} s python {arguments}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}; default all")
    parser.add_argument("--states", type=int, default=37)
    parser.add_argument("--members", type=int, default=1001)
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    work = ROWS["dense"](np.random.default_rng(0), options.states / 64, options.members / 1024)
    print(
        f"{work.describe()}. Speed-up, time (first call), added memory; others' multiples of time"
    )
    for name in options.names or CASES:
        measure(name, work, options.interfaces)
    if not options.names:
        command_line()
