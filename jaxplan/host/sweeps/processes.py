"""What the processes of a `jax.distributed` job tell each other. With one process, nothing.

Every process must make the same calls here in the same order.
"""

import builtins
import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxplan.host.sweeps.grid import Box

_SHORTEST_PIECE = 2**10
_LONGEST_PIECE = 2**22


def gather(value: Any) -> list[Any]:
    """Each process's `value`, which JSON must be able to hold."""
    if jax.process_count() == 1:
        return [value]
    return [json.loads(bytes(message)) for message in _gather_bytes(json.dumps(value).encode())]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error in one process becomes an error in all, which would otherwise wait for it."""
    try:
        yield
    except Exception as error:
        kinds = (ValueError, OSError, MemoryError, Exception)
        gather([next(kind for kind in kinds if isinstance(error, kind)).__name__, str(error)])
        raise
    for process, failure in enumerate(gather(None)):
        if failure is not None:
            kind = RuntimeError if failure[0] == "Exception" else getattr(builtins, failure[0])
            raise kind(f"in process {process}: {failure[1]}")


def share(results: dict[str, np.ndarray], boxes: Sequence[Sequence[Box]]) -> None:
    """Copies the results in `boxes[p]` from process p to the others."""
    if jax.process_count() == 1:
        return
    parts = [[array[box] for box in own for array in results.values()] for own in boxes]
    mine = b"".join(part.tobytes() for part in parts[jax.process_index()])
    for theirs, message in zip(parts, _gather_bytes(mine), strict=True):
        offset = 0
        for part in theirs:
            part[...] = message[offset : offset + part.nbytes].view(part.dtype).reshape(part.shape)
            offset += part.nbytes


def _gather_bytes(message: bytes) -> list[np.ndarray]:
    """Bytes pass through JAX unchanged, whether or not its 64-bit types are enabled."""
    lengths = _all_rows(np.array([len(message)], "<i8").view(np.uint8)).view("<i8").ravel().tolist()
    # Each new length compiles, so there are few.
    piece = min(max(_SHORTEST_PIECE, 1 << max(lengths).bit_length()), _LONGEST_PIECE)
    padded = np.zeros((max(lengths) // piece + 1, piece), np.uint8)
    padded.ravel()[: len(message)] = np.frombuffer(message, np.uint8)
    rows = np.concatenate([_all_rows(part) for part in padded], 1)
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def _all_rows(row: np.ndarray) -> np.ndarray:
    """Each process's `row`. Unlike JAX's helper, this allows unequal numbers of devices."""
    one_each = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(one_each), ("processes",))
    rows = jax.make_array_from_single_device_arrays(
        (len(one_each), len(row)),
        NamedSharding(mesh, PartitionSpec("processes")),
        [jax.device_put(row[None], one_each[jax.process_index()])],
    )
    everywhere = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows)
    return np.array(everywhere.addressable_data(0))


def _identity(rows: jax.Array) -> jax.Array:
    return rows
