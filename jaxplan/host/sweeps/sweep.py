"""A parameter grid in, labelled results out."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxplan.host.sweeps import labels, processes, schedule
from jaxplan.host.sweeps.directory import Directory, difference, identify
from jaxplan.host.sweeps.fingerprint import fingerprint
from jaxplan.host.sweeps.grid import Grid
from jaxplan.host.sweeps.member import trace_member
from jaxplan.operators.problem import static_count

if TYPE_CHECKING:
    import xarray


def sweep(
    function: Callable[..., Any],
    axes: Mapping[str, Any],
    *,
    key: Array | None = None,
    dims: Mapping[str, str | Sequence[str]] | None = None,
    chunk_size: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> "xarray.Dataset":
    """`function` at every combination of the values in `axes`, on every core, device and process.

    Args:
        function: takes one scalar keyword for each axis, and `key` if one is given. It is traced.
            It returns a result record, an array, or a dict of those.
        axes: a list of numbers for each name.
        key: gives each member a key of its own, by `jax.random.fold_in` of its index on each axis
            in turn.
        dims: for some results, the names of their own dimensions, as in `{"values": "stock"}`.
        chunk_size: the most members computed in one piece. The default is chosen to fit memory.
        directory: keeps each finished chunk, so that the same call goes on after an interruption.
            A directory made with other axes, another key or another function is refused.
        progress: whether to show a bar. The default is to, on a terminal or in a notebook.

    Returns:
        A variable for each array that `function` returns, with the axes as its first dimensions.
        Members whose `status` is not 0 are kept, counted in the attribute `num_failed`, and named
        in the attribute `failures` and in a `RuntimeWarning`.

    >>> import jaxplan
    >>> taxi = jaxplan.examples.taxi()
    >>> found = sweep(lambda discount: jaxplan.solve(taxi, discount), {"discount": [0.5, 0.95]})
    >>> found.policy.sel(discount=0.95).values.tolist()
    [1, 1, 1]
    """
    with processes.together():
        if chunk_size is not None:
            chunk_size = static_count("chunk_size", chunk_size, 1)
        if not (directory is None or isinstance(directory, str | os.PathLike)) or directory == "":
            raise ValueError(f"directory must be a path; found {directory!r}")
        grid = Grid.of(axes)
        member = trace_member(function, grid, key)
        dimensions = labels.trailing_dimensions(dims, grid, member)
        results = schedule.Results(grid, member)
        digest = fingerprint(member.program, list(member.variables))

    store = None
    if directory is not None or jax.process_count() > 1:
        identity = identify(grid, member, digest)
        identities = processes.gather(identity)
        for process, theirs in enumerate(identities):
            if how := difference(identities[0], theirs):
                raise ValueError(f"process {process} called sweep with {how}, unlike process 0")
        with processes.together():
            # One process owns the directory, so machines need not share a file system.
            if directory is not None and jax.process_index() == 0:
                store = Directory(Path(directory).expanduser(), grid, member, identity)
        schedule.restore(results, store)

    if (done := int(np.count_nonzero(results.done))) < grid.size:
        with schedule.progress_bar(progress, done, grid.size) as advance:
            program, threads = schedule.prepare(member, digest, grid, chunk_size)
            schedule.run(program, threads, grid, results, store, advance)

    dataset = labels.labelled(results.arrays, grid, member, dimensions)
    if failed := dataset.attrs["num_failed"]:
        message = f"{failed:,} of {grid.size:,} members failed. {dataset.attrs['failures']}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return dataset
