"""Times `jaxplan.solve` beside the fastest peer, with the answers checked.

Each row runs in a process of its own, so that its first call and its memory are its own too.
"""

import argparse
import concurrent.futures
import multiprocessing
import os

import jax
import numpy as np
from peers import time_peers
from timing import added_memory, best_time, one_time
from workloads import ROWS, Workload

import jaxplan

TARGETS = {"tiny": 5, "dense": 4, "queue": 2, "grids": 5, "discounts": 10, "large": 2}
RTOL = 1e-6


def measure(row: str, size: float, seed: int, brief: bool) -> str:
    """The report on one row."""
    work = ROWS[row](np.random.default_rng(seed), size)
    count = len(work.discounts)
    jax.config.update("jax_enable_x64", True)
    mdp, discounts = work.mdp(), jax.device_put(work.discounts)

    first = one_time(lambda: jaxplan.solve(mdp, discounts))
    memory = added_memory(lambda: jaxplan.solve(mdp, discounts))
    seconds = best_time(lambda: jaxplan.solve(mdp, discounts))
    solution = jaxplan.solve(mdp, discounts)
    solution.check()
    held = sum(array.nbytes for array in jax.tree.leaves((mdp, discounts, solution)))
    values = np.asarray(solution.values)
    # The peers get the tolerance of each member's largest value, which is looser than ours.
    tolerances = RTOL * abs(values).max(1)

    peers = sorted(time_peers(work, tolerances), key=lambda peer: peer.seconds)
    lines = [
        f"{row}: {work.describe()}",
        f"  jaxplan {1e6 * seconds / count:,.3f} us each; first call {first:.1f} s; "
        f"adds {memory / 1e6:,.0f} MB to {held / 1e6:,.0f} MB of model and results",
    ]
    for peer in peers:
        apart = (
            abs(peer.values - values[: len(peer.values)]).max(1) / tolerances[: len(peer.values)]
        )
        verdict = "" if apart.max() <= 2 else f"; it is off by {apart.max():.0f} tolerances"
        lines.append(
            f"  {peer.seconds * count / seconds:8.1f}x {peer.name}: "
            f"{1e6 * peer.seconds:,.2f} us each over {len(peer.values):,}{verdict}"
        )
    lines[2] += f"  <- fastest peer; target {TARGETS[row]}x"
    return "\n".join(lines[:3] if brief else lines + _other_interfaces(work, values, seconds))


def _other_interfaces(work: Workload, values: np.ndarray, direct: float) -> list[str]:
    lines = []
    for name in ("jit", "jit(vmap)", "float32"):
        with jax.enable_x64(name != "float32"):
            mdp, discounts = work.mdp(), jax.device_put(work.discounts)
            axes = mdp.vmap_axes if mdp.batch_shape else None
            solve = {
                "jit": jax.jit(jaxplan.solve),
                "jit(vmap)": jax.jit(jax.vmap(jaxplan.solve, (axes, 0))),
                "float32": jaxplan.solve,
            }[name]
            call = jax.tree_util.Partial(solve, mdp, discounts)
            first, seconds, solution = one_time(call), best_time(call), call()
        solution.check()
        # Rounding the discount to float32 moves the values by up to 3e-5 of their scale.
        np.testing.assert_allclose(solution.values, values, atol=1e-3 * abs(values).max())
        lines.append(f"  {name} takes {seconds / direct:.2f}x as long; first call {first:.1f} s")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; default all")
    parser.add_argument("--size", type=float, default=1, help="multiplies the number of states")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--brief", action="store_true", help="the direct call and fastest peer")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()!r}")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores; float64 unless stated")
    for row in options.rows or ROWS:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            report = process.submit(measure, row, options.size, options.seed, options.brief)
            print(report.result(), flush=True)


if __name__ == "__main__":
    main()
