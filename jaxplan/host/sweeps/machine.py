"""The devices and memory that this process has for a sweep."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def local_devices() -> list[Any]:
    """This process's devices, or only the one that `jax.default_device` names."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)
    return [default]


def host_memory() -> float:
    """The bytes of the machine or of its container, whichever has fewer. Infinite if unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def device_memory(devices: list[Any]) -> float:
    """The bytes that each of `devices` has. CPU devices share the host's."""
    reported = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    if devices[0].platform == "cpu" or not all(reported):
        return host_memory() / len(devices)
    return min(reported)


def in_gigabytes(size: float) -> str:
    """A size as it appears in messages."""
    return f"{size / 1e9:,.3g} GB" if size < 1e11 else f"{size / 1e9:,.0f} GB"
