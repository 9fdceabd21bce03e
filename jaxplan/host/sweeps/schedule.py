"""Deals the chunks of a sweep out to processes, devices and threads, and collects the results."""

import contextlib
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxplan.host.sweeps import processes
from jaxplan.host.sweeps.chunk_shape import choose_chunk_shape, footprint
from jaxplan.host.sweeps.directory import Directory
from jaxplan.host.sweeps.grid import Box, Grid, box_shape
from jaxplan.host.sweeps.member import TracedMember
from jaxplan.host.sweeps.program import Program, useful_devices
from jaxplan.models.memory import host_memory, memory_limit, require_memory
from jaxplan.operators.threads import for_each, thread_count

# A CPU is fastest on chunks that stay near its cache, and an accelerator on the largest that fit.
_CPU_CHUNK_BYTES = 2**24
_ACCELERATOR_SHARE = 1 / 8
# Enough that workers finish together, the bar moves and an interruption loses little.
_CHUNKS_PER_WORKER = 8
# Starting a chunk is dear on an accelerator, and where it works through large shared arrays.
_DEAR_CHUNKS_PER_WORKER = 2
# Processes wait for each other after each round. For one process, rounds only bound the queue.
_CALLS_PER_ROUND = 4
_CALLS_PER_ROUND_ALONE = 256


class Results:
    """The arrays over the whole grid, and which members of them are filled in."""

    def __init__(self, grid: Grid, member: TracedMember) -> None:
        likes = {name: like for name, (_, like) in member.variables.items()}
        size = grid.size * (1 + sum(like.size * like.dtype.itemsize for like in likes.values()))
        what = f"the results of {grid.size:,} members"
        require_memory(size, what, "return less from the function", host_memory())
        self.arrays = {k: np.empty(grid.shape + v.shape, v.dtype) for k, v in likes.items()}
        self.done = np.zeros(grid.shape, bool)

    def add(self, box: Box, chunk: dict[str, np.ndarray]) -> None:
        """Fills in `box`. Members restored from chunks of another shape keep what they have."""
        done = self.done[box]
        missing = ~done if done.any() else ...
        for name, array in chunk.items():
            self.arrays[name][box][missing] = array[missing]
        done[...] = True


def restore(results: Results, directory: Directory | None) -> None:
    """Reads the stored chunks in the first process, and passes them to the others."""
    corners = []
    with processes.together():
        for box, chunk in directory.read() if directory else ():
            results.add(box, chunk)
            corners.append([(side.start, side.stop) for side in box])
    for corner in processes.gather(corners)[0]:
        box = tuple(itertools.starmap(slice, corner))
        processes.share(results.arrays, [[box], *[[]] * (jax.process_count() - 1)])
        results.done[box] = True


def prepare(
    member: TracedMember, digest: str, grid: Grid, chunk_size: int | None
) -> tuple[Program, int]:
    """The program, with the same chunk shape in every process, and how many threads call it."""
    devices = useful_devices(member)
    cpu = devices[0].platform == "cpu"
    # CPU devices share the host's memory.
    memory = min(map(memory_limit, devices)) / (len(devices) if cpu else 1)
    # On an accelerator, a second thread stores one chunk while the next is computed.
    threads = max(1, thread_count(sys.maxsize) // len(devices)) if cpu else 2
    budget = _CPU_CHUNK_BYTES if cpu else memory * _ACCELERATOR_SHARE
    allowed = memory / (2 * threads)
    workers = len(devices) * (threads if cpu else 1) * jax.process_count()
    needed = footprint(member.program.jaxpr, len(grid.shape))
    cheap = cpu and needed[frozenset()] < budget
    chunks_each = _CHUNKS_PER_WORKER if cheap else _DEAR_CHUNKS_PER_WORKER
    most_members = chunk_size or grid.size
    while True:
        shape = choose_chunk_shape(
            grid.shape,
            needed,
            budget=allowed if chunk_size else min(budget, allowed),
            most_members=most_members,
            least_chunks=1 if chunk_size else chunks_each * workers,
            workers=1 if chunk_size else workers,
        )
        shape = tuple(processes.gather(shape)[0])
        with processes.together():
            program = Program(member, digest, grid, shape, devices[: grid.num_chunks(shape)])
            if math.prod(shape) == 1:
                require_memory(program.memory, "one member", limit=memory)
        # The compiler knows better than the footprint, but asking it costs a compilation.
        excess = max(processes.gather(program.memory / allowed))
        if excess <= 1 or math.prod(shape) == 1:
            return program, 1 if program.alone else max(1, int(threads / max(1, excess)))
        most_members = max(1, int(math.prod(shape) / (2 * excess)))


def run(
    program: Program,
    threads: int,
    grid: Grid,
    results: Results,
    directory: Directory | None,
    advance: Callable[[int], Any],
) -> None:
    """Computes every chunk that has a member missing."""
    shape, me = program.chunk_shape, jax.process_index()
    chunks = (grid.chunk(shape, number) for number in range(grid.num_chunks(shape)))
    pending = (box for box in chunks if not results.done[box].all())
    calls = _CALLS_PER_ROUND if jax.process_count() > 1 else _CALLS_PER_ROUND_ALONE
    # The process that takes each chunk of a round. They alternate, so a short round is fair too.
    widths = processes.gather(program.width * threads)
    owners = [p for turn in range(max(widths)) for p, width in enumerate(widths) if turn < width]
    owners *= calls

    def finish(box: Box, missing: int) -> None:
        if directory:
            directory.write(box, results.arrays)
        advance(missing)

    def missing(box: Box) -> int:
        return math.prod(box_shape(box)) - int(np.count_nonzero(results.done[box]))

    def compute(first: int) -> None:
        boxes = shares[me][first : first + program.width]
        for box, chunk in zip(boxes, program(boxes), strict=True):
            count = missing(box)
            results.add(box, chunk)
            finish(box, count)

    while taken := list(itertools.islice(pending, len(owners))):
        shares: list[list[Box]] = [[] for _ in widths]
        for owner, box in zip(owners, taken, strict=False):
            shares[owner].append(box)
        with processes.together():
            firsts = range(0, len(shares[me]), program.width)
            if threads > 1 and firsts:
                for_each(compute, firsts, threads)
            else:
                for first in firsts:
                    compute(first)
        processes.share(results.arrays, shares)
        with processes.together():
            for box in itertools.chain(*shares[:me], *shares[me + 1 :]):
                finish(box, missing(box))
                results.done[box] = True


@contextlib.contextmanager
def progress_bar(wanted: bool | None, done: int, total: int) -> Iterator[Callable[[int], Any]]:
    """A function that any thread can call with a number of members just finished."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not wanted or jax.process_index() != 0:
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    lock = threading.Lock()
    with tqdm(desc="sweep", initial=done, total=total, unit=" members") as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
