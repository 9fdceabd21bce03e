"""Measures the time and memory of a call."""

import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import psutil


def one_time(call: Callable[[], Any]) -> float:
    """The seconds of one call."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_time(call: Callable[[], Any]) -> float:
    """The least seconds of three warm calls, or of as many as fit in half a second."""
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < 0.5:
        seconds.append(one_time(call))
    return min(seconds)


def added_memory(call: Callable[[], Any]) -> int:
    """The most bytes by which a call raises resident memory, sampled every millisecond."""
    process, finished = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        one_time(call)
    finally:
        finished.set()
        watcher.join()
    return max(samples) - samples[0]


def copy_rate() -> float:
    """The bytes that the default device copies in a second, on arrays too large for a cache."""
    source, passes = jax.numpy.zeros(2**26, "int32"), 20
    copy = jax.jit(lambda array: jax.lax.fori_loop(0, passes, lambda _, a: a * 3 + 1, array))
    return passes * source.nbytes / best_time(lambda: copy(source))
