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

from jaxplan.host.sweeps.grid import Box

_SHORTEST_MESSAGE = 2**10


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
    from jax.experimental.multihost_utils import process_allgather

    lengths = process_allgather(np.array([len(message)], "<i8").view(np.uint8))
    lengths = np.ascontiguousarray(lengths).view("<i8").ravel()
    # Each new length compiles, so there are few.
    padded = np.zeros(max(_SHORTEST_MESSAGE, 1 << int(lengths.max()).bit_length()), np.uint8)
    padded[: len(message)] = np.frombuffer(message, np.uint8)
    return [row[:length] for row, length in zip(process_allgather(padded), lengths, strict=True)]
