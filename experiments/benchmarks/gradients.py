"""Times `jax.value_and_grad` through `jaxplan.solve` beside the solve alone, with answers checked.

The loss is the sum of all values. Each row runs in a process of its own. The last two parts show
that memory does not grow with the iterations, and compare with differentiating an unrolled loop.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from timing import added_memory, best_time, one_time
from workloads import ROWS, Workload

import jaxplan

RTOL = 1e-6
MOST_COST, LEAST_LEAD = 2.5, 10
UNROLLED_DISCOUNT = 0.99


def total_value(changed: dict, mdp: jaxplan.MDP, discounts: jax.Array) -> jax.Array:
    return jaxplan.solve(dataclasses.replace(mdp, **changed), discounts).values.sum()


def check(work: Workload, solution: jaxplan.Solution, slopes: np.ndarray) -> None:
    """Compares a few members' derivatives by the discount with SciPy's sparse solver."""
    solution.check()
    for index in np.unique(np.linspace(0, len(work.discounts) - 1, 3).astype(int)):
        table, rewards, discount = work.member(index)
        states, policy = np.arange(len(rewards)), np.asarray(solution.policy[index])
        rows = table[states, policy]
        successors = states if work.next_states is None else work.next_states[0][states, policy]
        places = [np.broadcast_to(a, rows.shape).ravel() for a in (states[:, None], successors)]
        chain = scipy.sparse.csc_array((rows.ravel(), places), shape=(len(states),) * 2)
        solve = scipy.sparse.linalg.splu(
            scipy.sparse.eye_array(len(states), format="csc") - discount * chain
        ).solve
        ahead = chain @ solve(rewards[states, policy])
        allowed = 4 * RTOL * solve(chain @ solve(abs(rewards[states, policy]))).sum()
        np.testing.assert_allclose(slopes[index], solve(ahead).sum(), rtol=0, atol=allowed)


def measure(row: str, options: argparse.Namespace) -> str:
    """The report on one row."""
    work = ROWS[row](np.random.default_rng(options.seed), options.size, 1)
    mdp, discounts = work.mdp(), jax.device_put(work.discounts)
    rewards, table = {"rewards": mdp.rewards}, {"probabilities": mdp.probabilities}
    both = jax.value_and_grad(total_value, (0, 2))
    cases = [("by rewards and discount", jaxplan.solve, both, rewards)]
    cases.append(("and by the table too", jaxplan.solve, both, rewards | table))
    if options.jit:
        cases.append(("both under jit", jax.jit(jaxplan.solve), jax.jit(both), rewards))

    lines = [f"{row}: {work.describe()}"]
    solution = jaxplan.solve(mdp, discounts)
    alone = functools.cache(lambda solve: best_time(lambda: solve(mdp, discounts)))
    for label, solve, function, changed in cases:
        call = functools.partial(function, changed, mdp, discounts)
        first, memory = one_time(call), added_memory(call)
        gradient = call()[1]
        check(work, solution, np.asarray(gradient[1]))
        size = sum(array.nbytes for array in jax.tree.leaves(gradient))
        lines.append(
            f"  {best_time(call) / alone(solve):5.2f}x the solve's {1e3 * alone(solve):,.1f} ms, "
            f"{label}; first call {first:.1f} s more; adds {memory / 1e6:,.0f} MB, "
            f"of which {size / 1e6:,.0f} MB is the gradient"
        )
    lines[1] += f"  <- target {MOST_COST}x"
    return "\n".join(lines)


def unrolled_value(rewards: jax.Array, table: jax.Array, steps: int) -> jax.Array:
    """The sum of all values after `steps` of textbook value iteration."""

    def back_up(values: jax.Array, _: None) -> tuple[jax.Array, None]:
        ahead = jnp.einsum("...sat,...t->...sa", table, values)
        return (rewards + UNROLLED_DISCOUNT * ahead).max(-1), None

    return jax.lax.scan(back_up, jnp.zeros(rewards.shape[:-1]), length=steps)[0].sum()


def against_unrolling(row: str, options: argparse.Namespace) -> str:
    """The report on a row's first members, with both gradients under `jit`."""
    mdp = ROWS[row](np.random.default_rng(options.seed), options.size, 1).mdp()[: options.members]
    # What is left of the rewards, and of the visits, after this many steps is within the tolerance.
    steps = int(np.ceil(np.log(RTOL) / np.log(UNROLLED_DISCOUNT)))
    unrolled = jax.jit(jax.value_and_grad(unrolled_value), static_argnums=2)
    implicit = jax.jit(jax.value_and_grad(total_value))
    theirs = functools.partial(unrolled, mdp.rewards, mdp.probabilities, steps)
    ours = functools.partial(implicit, {"rewards": mdp.rewards}, mdp, UNROLLED_DISCOUNT)
    visits = ours()[1]["rewards"]
    apart = abs(theirs()[1] - visits).sum((1, 2)) / visits.sum((1, 2))
    assert np.median(apart) < 100 * RTOL, apart

    def working_memory(function: jax.stages.Wrapped, *arguments: object) -> str:
        size = function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        return f"{size / 1e6:,.1f} MB"

    def by_value_iteration(rewards: jax.Array, cap: int) -> jax.Array:
        model = dataclasses.replace(mdp, rewards=rewards)
        return jaxplan.value_iteration(model, UNROLLED_DISCOUNT, max_iterations=cap).values.sum()

    capped = jax.jit(jax.value_and_grad(by_value_iteration), static_argnums=1)
    lines = [
        f"{row}: {options.members} members at discount {UNROLLED_DISCOUNT}",
        f"  {best_time(theirs) / best_time(ours):5.1f}x as fast as differentiating {steps:,} "
        f"unrolled backups  <- target {LEAST_LEAD}x",
    ]
    if row == "queue":
        lines += [
            f"  working memory for {count:,} backups: "
            f"{working_memory(capped, mdp.rewards, count)} through value_iteration, "
            f"{working_memory(unrolled, mdp.rewards, mdp.probabilities, count)} unrolled"
            for count in (steps, 10 * steps)
        ]
    return "\n".join(lines)


def use_float64() -> None:
    jax.config.update("jax_enable_x64", True)


def main() -> None:
    parts = [*ROWS, "unrolled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(parts)}; default all"
    )
    parser.add_argument("--size", type=float, default=1, help="multiplies the number of states")
    parser.add_argument("--members", type=int, default=32, help="for the unrolled loop")
    parser.add_argument("--jit", action="store_true", help="time each row under jit too")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(parts):
        parser.error(f"no row is called {unknown.pop()!r}")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores; float64")
    tasks = [(measure, row) for row in options.rows or parts if row in ROWS]
    if "unrolled" in (options.rows or parts):
        tasks += [(against_unrolling, row) for row in ("dense", "queue")]
    for task, row in tasks:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context, use_float64) as process:
            print(process.submit(task, row, options).result(), flush=True)


if __name__ == "__main__":
    main()
