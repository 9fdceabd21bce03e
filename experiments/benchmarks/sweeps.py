"""Times `jaxplan.sweep` beside direct calls and a QuantEcon loop, and measures its memory.

Everything is in float64, and every answer is checked.
"""

import argparse
import ctypes
import functools
import math
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import scipy.special
from timing import added_memory, best_time, one_time

import jaxplan

jax.config.update("jax_enable_x64", True)

Job = tuple[Callable[..., jaxplan.Solution], dict[str, np.ndarray]]
CAPACITY, PRICE, UNIT_COST, ORDER_COST = 20, 5.0, 2.0, 4.0
SECONDS_PER_PEER = 2.0


def discounts(count: int) -> np.ndarray:
    return 1 - np.geomspace(0.1, 0.001, count)


def inventory(scale: float) -> Job:
    def plan(demand: Any, holding_cost: Any, discount: Any) -> jaxplan.Solution:
        return jaxplan.solve(jaxplan.examples.inventory(demand, holding_cost), discount)

    return plan, {
        "demand": np.linspace(1, 10, math.ceil(50 * scale)),
        "holding_cost": np.linspace(0.05, 2, 40),
        "discount": np.linspace(0.9, 0.99, 10),
    }


def taxis(scale: float) -> Job:
    def plan(quits: Any, discount: Any) -> jaxplan.Solution:
        return jaxplan.solve(jaxplan.examples.taxi(quits), discount)

    side = round(1000 * math.sqrt(scale))
    return plan, {"quits": np.linspace(0, 0.5, side), "discount": discounts(side)}


def mazes(scale: float) -> Job:
    def plan(slip: Any, discount: Any) -> jaxplan.Solution:
        return jaxplan.solve(jaxplan.examples.gridworld(slip=slip, step_reward=-0.01), discount)

    return plan, {"slip": np.linspace(0, 0.6, math.ceil(128 * scale)), "discount": discounts(64)}


def shared_table(scale: float) -> Job:
    mdp = jaxplan.examples.random_mdp(jax.random.key(0), 1000, 8)
    return functools.partial(jaxplan.solve, mdp), {"discount": discounts(math.ceil(1024 * scale))}


JOBS = {job.__name__: job for job in (inventory, taxis, mazes, shared_table)}


def beside_direct_calls(name: str, scale: float) -> None:
    function, axes = JOBS[name](scale)
    grids = dict(zip(axes, np.ix_(*axes.values()), strict=True))
    swept = functools.partial(jaxplan.sweep, function, axes, progress=False)
    direct = functools.partial(function, **grids)
    first, direct_first = one_time(swept), one_time(direct)
    found, expected = swept(), direct()
    expected.check()
    error = abs(found["values"].values - expected.values).max(-1)
    assert found.num_failed == 0
    assert (error <= found.error_bound.values + expected.error_bound + 1e-9).all()
    seconds, direct_seconds = best_time(swept), best_time(direct)
    with tempfile.TemporaryDirectory() as folder:
        stored = one_time(functools.partial(swept, directory=folder))
    print(
        f"{name}, {found.status.size:,} members: {seconds / direct_seconds:.2f}x the time of a "
        f"direct call ({seconds:.3f} s and {direct_seconds:.3f} s; first calls {first:.1f} s and "
        f"{direct_first:.1f} s); {stored:.3f} s with a directory"
    )
    if name == "inventory":
        peer, label = quantecon_loop(axes, found["values"].values)
        print(
            f"  {peer / seconds:.1f}x as fast as QuantEcon {label} on one core ({peer:.1f} s), "
            f"models built by both; {peer / first:.2f}x on the first call, which compiles"
        )


def quantecon_loop(axes: dict[str, np.ndarray], expected: np.ndarray) -> tuple[float, str]:
    """The seconds for the whole grid by QuantEcon's best form and method, from a random sample."""
    from quantecon.markov import DiscreteDP

    units = np.arange(CAPACITY + 1)
    stocked, sold = units[:, None] + units, units[:, None] - units
    level, allowed = np.minimum(stocked, CAPACITY), stocked <= CAPACITY
    pairs, log_factorials = np.nonzero(allowed), scipy.special.gammaln(units + 1)
    buying = UNIT_COST * units + ORDER_COST * (units > 0)

    def solve(demand: float, holding_cost: float, discount: float, form: str, method: str) -> Any:
        exactly = np.exp(units * np.log(demand) - demand - log_factorials)
        evening = np.where(sold >= 0, exactly[sold], 0)
        evening[:, 0] = 1 - evening[:, 1:].sum(1)
        left = evening @ units
        rewards = (PRICE * (units - left) - holding_cost * left)[level] - buying
        if form == "pairs":
            model = DiscreteDP(rewards[pairs], evening[level[pairs]], discount, *pairs)
        else:
            model = DiscreteDP(np.where(allowed, rewards, -np.inf), evening[level], discount)
        return model.solve(method, epsilon=1e-5, max_iter=100_000).v

    shape, timings = expected.shape[:-1], {}
    order = np.random.default_rng(0).permutation(math.prod(shape))
    for form, method in [(f, m) for f in ("pairs", "dense") for m in ("pi", "mpi")]:
        solve(4.0, 0.5, 0.9, form, method)
        seconds: list[float] = []
        spent = 0.0
        for member in zip(*np.unravel_index(order, shape), strict=True):
            point = [axis[index] for axis, index in zip(axes.values(), member, strict=True)]
            start = time.perf_counter()
            values = solve(*point, form, method)
            seconds.append(time.perf_counter() - start)
            np.testing.assert_allclose(values, expected[member], rtol=1e-5, atol=1e-4)
            if (spent := spent + seconds[-1]) > SECONDS_PER_PEER:
                break
        timings[f"{method.upper()} ({form})"] = float(np.mean(seconds)) * len(order)
    return min((seconds, label) for label, seconds in timings.items())


def working_memory(members: int) -> str:
    """What a warm sweep adds to a process of its own."""
    function, axes = taxis(members / 1e6)
    jaxplan.sweep(function, axes, progress=False)
    # Memory that the first call freed would otherwise be reused, and hide what this one needs.
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    kept = []
    peak = added_memory(lambda: kept.append(jaxplan.sweep(function, axes, progress=False)))
    assert kept[0].num_failed == 0
    return (
        f"{kept[0].status.size:>9,} members: {(peak - kept[0].nbytes) / 1e6:.0f} MB "
        f"besides {kept[0].nbytes / 1e6:.0f} MB of results"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(JOBS)} and memory")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the members")
    options = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.device_count()} {jax.default_backend()} device(s)")
    for row in options.rows or [*JOBS, "memory"]:
        if row != "memory":
            beside_direct_calls(row, options.scale)
            continue
        print("working memory on the taxis")
        for members in (10_000, 1_000_000):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(" ", pool.submit(working_memory, round(members * options.scale)).result())
