"""Function models: a perishable inventory against mdpax, and the memory of a very large model.

The inventory is that of De Moor and others (2022), as mdpax's documentation describes it. Install
the peer with `pip install --no-deps mdpax`, since it otherwise brings CUDA, and then
`pip install hydra-core jaxtyping loguru numpyro orbax-checkpoint`.
"""

import argparse
import functools
import os
import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from timing import added_memory, best_time, one_time

import jaxplan

TARGET = 2
DISCOUNT = 0.99
# Either side's values must be this near the truth.
ACCURACY = 1e-3
LEVELS, MOST_DEMAND = 11, 100
COSTS = {"order": 3.0, "shortage": 5.0, "wastage": 7.0, "holding": 1.0}
MEMORY_TARGET = 3e9


@functools.cache
def inventory(life: int):
    """A state's digits are the units in stock, newest first. The newest are sold first."""

    def outcomes(params, state, order):
        unmet, left = jnp.arange(MOST_DEMAND + 1, dtype=jnp.int32), []
        for age in range(life):
            stock = state // LEVELS ** (life - 1 - age) % LEVELS
            left.append(jnp.maximum(stock - unmet, 0))
            unmet = jnp.maximum(unmet - stock, 0)
        *kept, expired = left
        tomorrow = order * LEVELS ** (life - 1)
        tomorrow += sum(units * LEVELS**place for place, units in enumerate(reversed(kept)))
        cost = params["order"] * order + params["shortage"] * unmet
        cost += params["wastage"] * expired + params["holding"] * sum(kept)
        return tomorrow, params["demand"], -cost

    return outcomes


def demand() -> np.ndarray:
    """A gamma distribution of mean 4 and standard deviation 2, rounded to whole units."""
    below = scipy.stats.gamma.cdf(np.arange(MOST_DEMAND) + 0.5, 4)
    return np.diff(below, prepend=0, append=1)


def peer(name: str, life: int, batch: int):
    """A call that runs one of mdpax's solvers from its start, compiling only the first time."""
    from mdpax import solvers
    from mdpax.problems import DeMoorSingleProductPerishable

    problem = DeMoorSingleProductPerishable(max_useful_life=life)
    solver = getattr(solvers, name)(
        problem=problem, gamma=DISCOUNT, epsilon=2 * ACCURACY, max_batch_size=batch, verbose=0
    )
    start = solver.values, solver.policy

    def solve():
        (solver.values, solver.policy), solver.iteration = start, 0
        return solver.solve(max_iterations=100_000).values

    return solve


def compare(life: int, batch: int) -> None:
    """Prints both sides' times in float64, with the checking of the model counted on ours."""
    jax.config.update("jax_enable_x64", True)
    states, params = LEVELS**life, COSTS | {"demand": demand()}

    def model(params=params):
        return jaxplan.MDP.from_function(inventory(life), states, LEVELS, params=params)

    def ours(params=params):
        return jaxplan.solve(model(params), DISCOUNT, rtol=0, atol=ACCURACY).values

    def centred(values):
        """mdpax stops on the span of a step, which leaves out a shift. It gets that for free."""
        residual = jaxplan.bellman_residual(model(), values, DISCOUNT)
        return values + residual + (residual.max() + residual.min()) / 2 * DISCOUNT / (1 - DISCOUNT)

    def measure(name, call, finish=lambda values: values):
        first, memory, seconds = one_time(call), added_memory(call), best_time(call)
        return name, seconds, first, memory, finish(call())

    print(f"{model()}, to within {ACCURACY}")
    rows = [
        measure("jaxplan", ours),
        measure("jaxplan, jit", functools.partial(jax.jit(ours), params)),
    ]
    for name in ("ValueIteration", "PolicyIteration"):
        rows.append(measure(f"mdpax {name}", peer(name, life, batch), centred))
    truth = jaxplan.solve(model(), DISCOUNT, rtol=0, atol=ACCURACY / 1000).values
    for name, seconds, first, memory, values in rows:
        error = float(abs(values - truth).max())
        print(
            f"  {name:24}{seconds:8.3f} s, first call {first:6.2f} s, "
            f"{memory / 1e6:5.0f} MB added, error {error:.1e}"
        )
        if not error <= ACCURACY:
            raise SystemExit(f"{name} is further than {ACCURACY} from the reference")
    fastest = min(row[1] for row in rows[2:])
    ratios = ", ".join(f"{name} {fastest / seconds:.1f}x" for name, seconds, *_ in rows[:2])
    print(f"  against the faster of mdpax's: {ratios}; target {TARGET}x direct")


def solve_huge(states: int, discount: float, rtol: float | None) -> None:
    """Prints the peak memory of the whole process, on a model of 10 actions and 20 outcomes."""

    def outcomes(_, state, action):
        jumps = jnp.arange(20)
        weights = 1.0 + jumps * (action + 1) % 7
        rewards = (state % 101 + action * jumps % 5 - 52) / 100
        rewards = jnp.where((action == 3) & (state % 5 == 0), -jnp.inf, rewards)
        return (
            (3 * state + 1001 * action + 977 * jumps**2) % states,
            weights / weights.sum(),
            rewards,
        )

    start = time.perf_counter()
    model = jaxplan.MDP.from_function(outcomes, states, 10)
    solution = jax.block_until_ready(jaxplan.solve(model, discount, rtol=rtol))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (sys.platform == "darwin" or 1024)
    print(f"{model}, {states * 200 * 12 / 1e9:.1f} GB as tables, discount {discount}")
    print(f"  {time.perf_counter() - start:.0f} s, {solution.iterations} iterations")
    print(
        f"  peak memory {peak / 1e9:.2f} GB; target {MEMORY_TARGET / 1e9:g} GB at 5,000,000 states"
    )
    solution.check()

    # One backup in NumPy's float64, on a sample of the states.
    sample, values = (
        np.arange(0, states, max(1, states // 1000)),
        np.asarray(solution.values, float),
    )
    table = jax.vmap(jax.vmap(outcomes, (None, None, 0)), (None, 0, None))
    ahead, chances, paid = map(np.asarray, table(None, sample, np.arange(10)))
    backup = (chances * (paid + discount * values[ahead])).sum(-1).max(-1)
    residual, bound = abs(backup - values[sample]).max(), float(solution.error_bound)
    print(f"  error bound {bound:.1e}, sampled residual {residual:.1e}")
    if not residual <= 2 * bound:
        raise SystemExit("the residual is larger than the bound allows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--life", type=int, default=4, help="days that stock lasts: 11^life states")
    parser.add_argument("--batch", type=int, default=256, help="mdpax's max_batch_size")
    parser.add_argument(
        "--huge",
        type=int,
        nargs="?",
        const=5_000_000,
        metavar="STATES",
        help="measure memory instead",
    )
    parser.add_argument("--discount", type=float, default=DISCOUNT, help="for --huge")
    parser.add_argument("--rtol", type=float, help="for --huge; 1e-5 takes the larger second stage")
    options = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.default_backend()}, {os.cpu_count()} cores")
    if options.huge:
        solve_huge(options.huge, options.discount, options.rtol)
    else:
        compare(options.life, options.batch)


if __name__ == "__main__":
    main()
