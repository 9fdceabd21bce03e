"""The compiled program that computes one chunk on each of this process's devices."""

import collections
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxplan.host.sweeps.fingerprint import calls_back
from jaxplan.host.sweeps.grid import Box, Grid, box_shape
from jaxplan.host.sweeps.member import TracedMember
from jaxplan.models.numerics import working_dtype
from jaxplan.models.traces import equations, is_lapack

_CHUNKS = "chunks"
_MOST_KEPT = 16


class _Compiled(NamedTuple):
    """`alone` says that no two chunks may run at once from threads."""

    executable: Any
    devices: list[Any]
    memory: int
    alone: bool


# The latest programs, by fingerprint, so that a second sweep of a function does not compile.
_kept: collections.OrderedDict[Any, _Compiled] = collections.OrderedDict()
_keeping = threading.Lock()


class Program:
    """Computes chunks of one shape.

    Attributes:
        width: the chunks in one call, which is the number of devices used.
        memory: the bytes that a call needs on each device, besides its arguments.
        alone: whether calls must be made one at a time.
    """

    def __init__(
        self,
        member: TracedMember,
        digest: str,
        grid: Grid,
        chunk_shape: tuple[int, ...],
        devices: list[Any],
    ) -> None:
        self.chunk_shape = chunk_shape
        self._member, self._grid = member, grid
        self._x64 = working_dtype() == np.float64
        identity = digest, chunk_shape, tuple(devices)
        with _keeping:
            compiled = _kept.pop(identity, None)
        compiled = compiled or self._compile(devices)
        # The fingerprint cannot see all that a callback does.
        if not compiled.alone or not any(map(calls_back, equations(member.program.jaxpr))):
            with _keeping:
                _kept[identity] = compiled
                if len(_kept) > _MOST_KEPT:
                    _kept.popitem(last=False)
        self._executable, self._devices, self.memory, self.alone = compiled
        self.width = len(self._devices)
        whole = _shardings(self._devices)[0]
        self._shared = jax.device_put((member.program.consts, member.key), whole)

    def __call__(self, boxes: Sequence[Box]) -> list[dict[str, np.ndarray]]:
        """The results in each of at most `width` boxes. Any thread may call this."""
        with jax.enable_x64(self._x64):
            outputs = self._executable(self._shared, self._inputs(boxes, self._devices))
        arrays = dict(zip(self._member.variables, map(np.asarray, outputs), strict=True))
        return [
            {name: array[row][tuple(map(slice, box_shape(box)))] for name, array in arrays.items()}
            for row, box in enumerate(boxes)
        ]

    def _inputs(self, boxes: Sequence[Box], devices: list[Any]) -> list[tuple[Any, Any]]:
        """The values and indices `[devices, length]` on each axis, padded by repeating the last."""
        boxes = [*boxes, *[boxes[-1]] * (len(devices) - len(boxes))]
        inputs = []
        for axis, values in enumerate(self._grid.values.values()):
            starts = np.array([[box[axis].start] for box in boxes])
            indices = np.minimum(starts + np.arange(self.chunk_shape[axis]), len(values) - 1)
            inputs.append((values[indices], indices.astype(np.uint32)))
        # With several processes, JAX does not split NumPy arguments over devices by itself.
        return inputs if len(devices) == 1 else jax.device_put(inputs, _shardings(devices)[1])

    def _compile(self, devices: list[Any]) -> _Compiled:
        function: Callable = functools.partial(_chunk, self._member.program.jaxpr)
        whole, split = _shardings(devices)
        if len(devices) > 1:
            # Members are independent, so the devices never communicate.
            function = jax.shard_map(
                function,
                mesh=split.mesh,
                in_specs=(whole.spec, split.spec),
                out_specs=split.spec,
                check_vma=False,
            )
        shared = jax.device_put((self._member.program.consts, self._member.key), whole)
        inputs = self._inputs([self._grid.chunk(self.chunk_shape, 0)], devices)
        traced = jax.jit(function, in_shardings=(whole, split)).trace(shared, inputs)
        operations = list(equations(traced.jaxpr.jaxpr))
        deadlocks = devices[0].platform == "cpu" and any(map(_is_batched_lapack, operations))
        if deadlocks and len(devices) > 1:
            return self._compile(devices[:1])
        executable = traced.lower().compile()
        sizes: Any = executable.memory_analysis()
        memory = sizes.temp_size_in_bytes + sizes.output_size_in_bytes if sizes else 0
        return _Compiled(executable, devices, memory, deadlocks or any(map(calls_back, operations)))


def useful_devices(member: TracedMember) -> list[Any]:
    """This process's devices, or the one that `jax.default_device` names, or just the first CPU.

    Under `shard_map`, XLA takes apart what `single_kernel` has joined, which makes the samplers
    several times slower. CPU devices share their cores, so using one loses nothing.
    """
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    chosen = not (default is None or isinstance(default, str))
    devices = [default] if chosen else jax.local_devices(backend=default)
    if len(devices) == 1 or devices[0].platform != "cpu":
        return devices
    names = (equation.primitive.name for equation in equations(member.program.jaxpr))
    return devices[:1] if "xla_metadata_value" in names else devices


def _chunk(jaxpr: Any, shared: Any, inputs: list[tuple[Array, Array]]) -> list[Array]:
    """The results `[1, *chunk_shape, ...]` on one device.

    Each axis has its own `vmap`, so that whatever it does not touch is computed once. Closed-over
    arrays come in as arguments, since the compiler is slow on large constants.
    """
    constants, sweep_key = shared

    def over_axes(values: list[Array], key: Array | None) -> list[Array]:
        if len(values) == len(inputs):
            arguments = values if key is None else [*values, key]
            return list(map(jnp.asarray, jax.core.eval_jaxpr(jaxpr, constants, *arguments)))

        def at(value: Array, index: Array) -> list[Array]:
            own_key = None if key is None else jax.random.fold_in(key, index)
            return over_axes([*values, value], own_key)

        axis, indices = (array[0] for array in inputs[len(values)])
        if len(axis) == 1:
            # Every `vmap` traces the planners again.
            return [array[None] for array in at(axis[0], indices[0])]
        return jax.vmap(at)(axis, indices)

    return [array[None] for array in over_axes([], sweep_key)]


def _shardings(devices: list[Any]) -> tuple[Any, Any]:
    """For arrays that every device has whole, and for those with a row for each device."""
    if len(devices) == 1:
        single = jax.device_put(False, devices[0]).sharding
        return single, single
    mesh = Mesh(np.array(devices), (_CHUNKS,))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(_CHUNKS))


def _is_batched_lapack(equation: Any) -> bool:
    """Two such calls at once can each wait for threads that the other holds."""
    return is_lapack(equation) and any(
        math.prod(atom.aval.shape[:-2]) > 1 for atom in equation.invars
    )
