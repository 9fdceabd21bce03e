"""Refuses what cannot fit in memory, before any of it is allocated."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

import jax

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OVERRIDE = "JAXPLAN_MEMORY_GB"


class TooLargeError(MemoryError, ValueError):
    """The arguments ask for more memory than there is."""


def require_memory(needed: float, what: str, advice: str = "") -> None:
    """Raises unless `needed` bytes can fit. `what` is the subject of the message."""
    if needed > (limit := memory_limit()):
        raise TooLargeError(
            f"{what} would need at least {spoken_size(needed)} of memory, past the limit of "
            f"{spoken_size(limit)} here{'; ' if advice else ''}{advice}"
        )


def memory_limit() -> float:
    """The bytes that the default device has in all, so that no refusal depends on the moment."""
    if not (text := os.environ.get(_OVERRIDE)):
        return _installed()
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise ValueError(f"{_OVERRIDE} must be a positive number; found {text!r}")


def bytes_of(tree: Any) -> int:
    """The size of the arrays, or shapes of arrays, in `tree`."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def _installed() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def spoken_size(size: float) -> str:
    """A number of bytes as it appears in messages."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e6:.3g} MB"
