"""The scheduler: runs a kernel written for a few lanes over a whole broadcast batch.

A job's arrays are a dictionary. Each has its own leading batch axes, and `RANKS` says from its
name how many trailing axes belong to one member. What members share is never copied. A function
model adds "outcomes", which is no array but a pytree without leaves.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models import validate
from jaxplan.models.checks import common_batch
from jaxplan.models.memory import require_memory
from jaxplan.models.numerics import is_traced, working_dtype
from jaxplan.models.validate import ranked as ranked
from jaxplan.operators.footprint import require_room
from jaxplan.operators.lanes import on_cpu
from jaxplan.operators.layout import Layout
from jaxplan.operators.threads import for_each, thread_count

Arrays = dict[str, Any]
# Takes arrays with lanes last and a hashable set of options, and returns arrays with lanes last.
Kernel = Callable[[Arrays, Any], Arrays]

RANKS = validate.RANKS | {
    **dict.fromkeys(["discount", "rtol", "atol", "max_iterations", "sweeps"], 0),
    **dict.fromkeys(["error_bound", "iterations", "start_state"], 0),
    **dict.fromkeys(["values", "policy", "incumbent", "start"], 1),
    "weights": 2,
}

_SPOKEN = {"weights": "policy", "incumbent": "initial_policy", "start_state": "state"}

_TASKS_PER_THREAD = 2
_MOST_MEMBERS_CUT_UNCHECKED = 2**24


def _rank(name: str) -> int:
    return validate.rank_of(name, RANKS)


def split_static(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The entries that are arrays, and those that are not."""
    static = {name: value for name, value in arrays.items() if name == "outcomes"}
    return {name: array for name, array in arrays.items() if name not in static}, static


def batch_shape(arrays: Arrays) -> tuple[int, ...]:
    """The shape that the batch axes of `arrays` broadcast to."""
    return common_batch(
        {
            _SPOKEN.get(name, name.partition("#")[0]): _own_batch(name, array)
            for name, array in split_static(arrays)[0].items()
        }
    )


def _own_batch(name: str, array: Any) -> tuple[int, ...]:
    return array.shape[: array.ndim - _rank(name)]


def run_job(job: Kernel, arrays: Arrays, options: Any, *, differentiable: bool) -> Arrays:
    """Calls `job`, which takes and returns arrays with batch axes first, and uses `map_members`.

    A caller's `vmap` becomes one more batch axis, so it is scheduled like any other. Outside any
    transformation the job runs step by step, and may look at its results to skip work.
    """
    if not is_traced(arrays, _probe()):
        return _to_device(job(arrays, options))
    return _transformable(job, options, differentiable)(arrays)


def _to_device(arrays: Arrays) -> Arrays:
    """Like `jax.device_put`, in a tenth of its time on small arrays."""
    return arrays | _identity({k: v for k, v in arrays.items() if not isinstance(v, Array)})


@jax.jit
def _identity(arrays: Arrays) -> Arrays:
    return arrays


@jax.jit
def _probe() -> Array:
    """Traced under a caller's `jit`, even when every argument of ours is a constant there."""
    return jnp.zeros((), bool)


@functools.lru_cache(256)
def _transformable(job: Kernel, options: Any, differentiable: bool) -> Callable[[Arrays], Arrays]:
    compiled = jax.jit(lambda arrays: job(arrays, options))
    mappable = jax.custom_batching.custom_vmap(compiled)

    @mappable.def_vmap
    def add_batch_axis(_: int, mapped: list, arrays: Arrays) -> tuple[Arrays, Any]:
        arrays, static = split_static(arrays)
        depths = {name: len(_own_batch(name, a)) - mapped[0][name] for name, a in arrays.items()}
        aligned = {
            name: jnp.expand_dims(array, range(1, 1 + max(depths.values()) - depths[name]))
            if mapped[0][name]
            else array
            for name, array in arrays.items()
        }
        results = run_job(job, aligned | static, options, differentiable=differentiable)
        return results, dict.fromkeys(results, True)

    function = jax.custom_jvp(lambda arrays: mappable(arrays))

    @function.defjvp
    def differentiate(primals: tuple, tangents: tuple) -> tuple:
        if not differentiable:
            raise NotImplementedError(
                "this planner has no derivative; pass its arguments through jax.lax.stop_gradient"
            )
        return jax.jvp(compiled, primals, tangents)

    return function


def map_members(
    kernel: Kernel, arrays: Arrays, options: Any, layout: Layout, wanted: Any = None
) -> Arrays:
    """The results of `kernel` for every member, with batch axes first.

    Args:
        kernel: sees lanes of length 1 in the arrays that they share, except those of rank 0.
        arrays: with batch axes first.
        options: passed on to the kernel. New options compile again.
        layout: how to cut the batch into chunks.
        wanted: `[...]`, the members to run, if not all. The others get arbitrary results.
            It needs a layout with no shared arrays.
    """
    batch = batch_shape(arrays)
    run = functools.partial(_run_chunks, kernel, options, layout.shared)
    if (size := math.prod(batch)) > _MOST_MEMBERS_CUT_UNCHECKED:
        # Even numbering so many takes room, so trace one first to see whether they can fit.
        require_memory(8 * size, f"a batch of {size:,} members")
        jax.eval_shape(run, arrays, np.zeros((1, 1), np.int32), None)
    on_host = on_cpu() and not is_traced(arrays)
    xp: Any = np if on_host else jnp
    threads = thread_count(size * layout.work) if on_host else 1
    members, place = _cut(xp, arrays, batch, layout, threads)
    count = len(members)
    if wanted is not None:
        # Moving the wanted members to the front leaves whole chunks that need not run.
        wanted = wanted.ravel()
        place = xp.maximum(xp.cumsum(wanted) - 1, 0)
        count = -(-wanted.sum() // members.shape[1])
        found = np.flatnonzero(wanted) if on_host else jnp.flatnonzero(wanted, size=wanted.size)
        order = xp.minimum(xp.arange(members.size), wanted.sum() - 1)
        members = found[order].astype(np.int32).reshape(members.shape)

    if on_host:
        stacked = _run_on_threads(run, arrays, members, int(count), threads)
    else:
        stacked = run(arrays, members, None if wanted is None else count)
    return {name: a[place].reshape(batch + a.shape[1:]) for name, a in stacked.items()}


def _cut(
    xp: Any, arrays: Arrays, batch: tuple[int, ...], layout: Layout, threads: int
) -> tuple[Any, Any]:
    """The members of each chunk `[chunks, lanes]`, and where each member's results will lie."""
    size = math.prod(batch)
    if size == 0:
        return xp.zeros((0, 1), np.int32), slice(0)
    shared = [_own_batch(name, arrays[name]) for name in layout.shared]
    varying = np.broadcast_shapes((1,) * len(batch), *shared)
    order = sorted(range(len(batch)), key=lambda axis: varying[axis] == 1)
    groups = math.prod(varying)
    group = size // groups
    chunks = min(group, max(-(-group // layout.lanes), -(-threads // groups)))
    lanes = -(-group // chunks)

    members = xp.arange(size, dtype=np.int32).reshape(batch).transpose(order).reshape(groups, -1)
    if chunks * lanes > group:
        members = xp.pad(members, ((0, 0), (0, chunks * lanes - group)), mode="edge")
    if groups == 1:
        return members.reshape(-1, lanes), slice(size)
    place = xp.arange(members.size).reshape(groups, -1)[:, :group]
    place = place.reshape([batch[axis] for axis in order]).transpose(np.argsort(order))
    return members.reshape(-1, lanes), place.ravel()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_chunks(
    kernel: Kernel,
    options: Any,
    shared: tuple[str, ...],
    arrays: Arrays,
    members: Array,
    count: Any,
) -> Arrays:
    """The results of the first `count` chunks (all, if None), one member to a row."""
    batch = batch_shape(arrays)
    arrays, static = split_static(arrays)

    def lanes_of(name: str, chunk: Array) -> Array:
        array, own = arrays[name], _own_batch(name, arrays[name])
        flat = array.reshape(math.prod(own), *array.shape[len(own) :])
        if len(flat) == 0:
            flat = jnp.zeros((1, *flat.shape[1:]), flat.dtype)
        if len(flat) > 1:
            index = chunk[:1] if name in shared else chunk
            if len(flat) < math.prod(batch):
                place = jnp.unravel_index(index, batch)[-len(own) :]
                index = jnp.ravel_multi_index(place, own, mode="clip")
            if len(index) == 1:
                flat = jax.lax.dynamic_slice_in_dim(flat, index[0], 1)
            else:
                flat = flat.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.moveaxis(flat, 0, -1) if _rank(name) else jnp.broadcast_to(flat, chunk.shape)

    @jax.jit
    def run(chunk: Array) -> Arrays:
        results = kernel({name: lanes_of(name, chunk) for name in arrays} | static, options)
        return {
            name: jnp.moveaxis(jnp.broadcast_to(array, array.shape[:-1] + chunk.shape), -1, 0)
            for name, array in results.items()
        }

    def store(index: Array, stacked: Arrays) -> Arrays:
        results = run(members[index])
        return {
            name: jax.lax.dynamic_update_index_in_dim(stacked[name], results[name], index, 0)
            for name in results
        }

    require_room(run, jax.ShapeDtypeStruct(members.shape[1:], jnp.int32), math.prod(batch), arrays)
    if count is None:
        stacked = jax.lax.map(run, members)
    else:
        shapes = jax.eval_shape(run, members[0])
        empty = {name: jnp.zeros((len(members), *s.shape), s.dtype) for name, s in shapes.items()}
        stacked = jax.lax.fori_loop(0, count, store, empty)
    return {name: a.reshape(members.size, *a.shape[2:]) for name, a in stacked.items()}


def _run_on_threads(
    run: Callable[..., Arrays], arrays: Arrays, members: np.ndarray, count: int, threads: int
) -> Arrays:
    """Deals the first `count` chunks out to threads."""
    if threads == 1 or len(members) == 1:
        results = run(arrays, members, np.int32(count) if len(members) else None)
        return {name: np.asarray(array) for name, array in results.items()}

    # Every task has the same shape, whatever `count` is, so that there is one compilation.
    capacity = -(-len(members) // (threads * _TASKS_PER_THREAD))
    length = -(-count // (threads * _TASKS_PER_THREAD))
    arrays, x64 = _to_device(arrays), working_dtype() == np.float64
    lanes = members.shape[1]

    def task(first: int, chunks: int) -> Arrays:
        part = members.take(np.arange(first, first + capacity), 0, mode="clip")
        with jax.enable_x64(x64):
            return run(arrays, part, np.int32(chunks))

    # Running no chunks compiles on this thread, and shows the shapes of the results.
    stacked = {
        name: np.empty((count * lanes, *array.shape[1:]), array.dtype)
        for name, array in task(0, 0).items()
    }

    def fill(first: int) -> None:
        chunks = min(length, count - first)
        for name, array in task(first, chunks).items():
            stacked[name][first * lanes :][: chunks * lanes] = np.asarray(array)[: chunks * lanes]

    for_each(fill, range(0, count, length), threads)
    return stacked
