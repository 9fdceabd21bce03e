"""Runs tasks on every core, since XLA keeps a loop on one."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

_LEAST_THREADED_WORK = 2**15
# One batch at a time fills the cores, and two would restore each other's limit on BLAS.
_ALL_CORES = threading.Lock()


def thread_count(work: int) -> int:
    """How many threads to use for a batch that handles about `work` numbers."""
    if work < _LEAST_THREADED_WORK:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(task: Callable[[int], None], items: Sequence[int], threads: int) -> None:
    """Calls `task` on each item. LAPACK's own threads would fight ours, so it gets none."""
    if len(items) == 1:
        return task(items[0])
    with _ALL_CORES, _blas().limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
        list(pool.map(task, items))


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    # JAX borrows SciPy's LAPACK, which the controller finds only once it is loaded.
    import scipy.linalg  # noqa: F401

    return threadpoolctl.ThreadpoolController()
