"""Times `jaxplan.solve_average_reward` on a batch of queues beside mdpsolver, answers checked."""

import argparse
import os
import time

import jax
import mdpsolver
import numpy as np
from timing import added_memory, best_time, one_time
from workloads import ROWS, Workload

import jaxplan

TARGET = 2
RTOL = 1e-6
SECONDS_PER_METHOD = 5.0


def time_mdpsolver(work: Workload, algorithm: str, gains: np.ndarray) -> tuple[float, np.ndarray]:
    """Its seconds per member, and its policies for the first members. Building is not timed."""
    seconds, policies = 0.0, []
    for table, rewards, gain in zip(work.probabilities, work.rewards, gains, strict=False):
        columns = np.sort(np.argsort(-table, -1)[..., : (table > 0).sum(-1).max()], -1)
        model = mdpsolver.model()
        model.mdp(
            rewards=rewards.tolist(),
            tranMatProbs=np.take_along_axis(table, columns, -1).tolist(),
            tranMatColumns=columns.tolist(),
        )
        start = time.perf_counter()
        # It stops on the span of a backup, which is twice a bound on the gain's error.
        model.solve(
            algorithm=algorithm,
            criterion="average",
            tolerance=2 * RTOL * abs(gain),
            makeFinalCheck=False,
            parallel=False,
        )
        seconds += time.perf_counter() - start
        policies.append(model.getPolicy())
        if seconds > SECONDS_PER_METHOD:
            break
    return seconds / len(policies), np.array(policies)


def earned(work: Workload, policies: np.ndarray) -> np.ndarray:
    """The gain of each policy, from the balance of flow between neighbouring queue lengths."""
    taken = (*np.indices(policies.shape), policies)
    moves, rewards = work.probabilities[taken], work.rewards[taken]
    ratios = np.diagonal(moves, 1, 1, 2) / np.diagonal(moves, -1, 1, 2)
    logs = np.pad(np.log(ratios).cumsum(1), ((0, 0), (1, 0)))
    weights = np.exp(logs - logs.max(1, keepdims=True))
    return (weights * rewards).sum(1) / weights.sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1, help="multiplies the number of states")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--brief", action="store_true", help="leave out jit and float32")
    options = parser.parse_args()
    work = ROWS["queue"](np.random.default_rng(options.seed), options.size, 1)
    count = len(work.rewards)
    print(f"jax {jax.__version__}, {os.cpu_count()} cores; float64 unless stated")
    jax.config.update("jax_enable_x64", True)

    call = jax.tree_util.Partial(jaxplan.solve_average_reward, work.mdp())
    first, memory, seconds, solution = one_time(call), added_memory(call), best_time(call), call()
    solution.check()
    gains = np.asarray(solution.gain)
    np.testing.assert_allclose(earned(work, np.asarray(solution.policy)), gains, RTOL)
    print(f"queues: {work.describe()}")
    print(
        f"  jaxplan {1e6 * seconds / count:,.1f} us each; first call {first:.1f} s; "
        f"adds {memory / 1e6:,.0f} MB"
    )
    # Its policy iteration takes seconds on one queue.
    peers = {name: time_mdpsolver(work, name, gains) for name in ("mpi", "vi")}
    for rank, name in enumerate(sorted(peers, key=lambda name: peers[name][0])):
        each, policies = peers[name]
        np.testing.assert_allclose(earned(work, policies), gains[: len(policies)], 4 * RTOL)
        print(
            f"  {each * count / seconds:8.1f}x mdpsolver {name.upper()}, one core: "
            f"{1e6 * each:,.1f} us each over {len(policies):,}"
            + (f"  <- fastest peer; target {TARGET}x" if rank == 0 else "")
        )
    for name in () if options.brief else ("jit", "float32"):
        with jax.enable_x64(name != "float32"):
            solve = jaxplan.solve_average_reward
            call = jax.tree_util.Partial(jax.jit(solve) if name == "jit" else solve, work.mdp())
            first, other, solution = one_time(call), best_time(call), call()
        solution.check()
        np.testing.assert_allclose(solution.gain, gains, 2e-4)
        print(f"  {name} takes {other / seconds:.2f}x as long; first call {first:.1f} s")


if __name__ == "__main__":
    main()
