"""Times `jaxplan.solve` beside the fastest peer, with the answers checked.

Each row runs in a process of its own, so that its first call and its memory are its own too.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os

import jax
import numpy as np
from interfaces import INTERFACES, other_interfaces, through
from peers import time_peers
from timing import added_memory, best_time, copy_rate, one_time
from workloads import ROWS, SURVEY

import jaxplan

RTOL = 1e-6
# The most iterations that a named method gets. One that needs more is not the best.
METHODS = {
    jaxplan.value_iteration: 1000,
    jaxplan.modified_policy_iteration: 200,
    jaxplan.policy_iteration: 200,
}


def solved(mdp: jaxplan.MDP, discount: jax.Array) -> jax.Array:
    return jaxplan.solve(mdp, discount).values


def measure(row: str, options: argparse.Namespace) -> str:
    """The report on one row."""
    jax.config.update("jax_enable_x64", True)
    work = (ROWS | SURVEY)[row](np.random.default_rng(options.seed), options.size, options.batch)
    count, call = len(work.discounts), through("direct", jaxplan.solve, work)
    first, memory, seconds, solution = one_time(call), added_memory(call), best_time(call), call()
    solution.check()
    held = sum(array.nbytes for array in jax.tree.leaves((call.args, solution)))
    values = np.asarray(solution.values)
    # The peers get the tolerance of each member's largest value, which is looser than ours.
    tolerances = RTOL * abs(values).max(1)

    lines = [
        f"{row}: {work.describe()}",
        f"  jaxplan {1e6 * seconds / count:,.3f} us each; first call {first:.1f} s; "
        f"adds {memory / 1e6:,.0f} MB to {held / 1e6:,.0f} MB of model and results, "
        f"and takes {seconds * copy_rate() / held:,.0f}x as long as copying those",
    ]
    peers = sorted(time_peers(work, tolerances), key=lambda peer: peer.seconds)
    for peer in peers[: None if options.all_peers else 1]:
        members = len(peer.values)
        apart = abs(peer.values - values[:members]).max(1) / tolerances[:members]
        verdict = "" if apart.max() <= 2 else f"; it is off by {apart.max():.0f} tolerances"
        lines.append(
            f"  {peer.seconds * count / seconds:8.2f}x {peer.name}: "
            f"{1e6 * peer.seconds:,.2f} us each over {members:,}{verdict}"
        )

    def check(found: np.ndarray) -> None:
        # Rounding the discount to float32 moves the values by 3e-8 / (1 - discount) of their scale.
        horizon = 1 / (1 - work.discounts)
        room = (2e-4 + 1e-7 * horizon) * horizon * abs(work.rewards).max((1, 2))
        assert (abs(found - values).max(1) <= room).all()

    for name, first, warm in other_interfaces(solved, work, options.interfaces, check):
        lines.append(f"  {name} takes {warm / seconds:.2f}x as long; first call {first:.1f} s")
    for method, most in METHODS.items() if options.methods else ():
        named = through("direct", functools.partial(method, max_iterations=most), work)
        if named().converged.all():
            lines.append(f"  {method.__name__} takes {best_time(named) / seconds:.2f}x as long")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(ROWS | SURVEY)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {names}; default the first six")
    parser.add_argument("--survey", action="store_true", help="the other rows")
    parser.add_argument("--size", type=float, default=1, help="multiplies the number of states")
    parser.add_argument("--batch", type=float, default=1, help="multiplies the number of members")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--methods", action="store_true", help="time the named methods too")
    parser.add_argument("--all-peers", action="store_true", help="show the slower peers too")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS | SURVEY):
        parser.error(f"no row is called {unknown.pop()!r}")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores; float64 unless stated")
    for row in options.rows or (SURVEY if options.survey else ROWS):
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            print(process.submit(measure, row, options).result(), flush=True)


if __name__ == "__main__":
    main()
