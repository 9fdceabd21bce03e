"""Times one call through each way in which users make it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import best_time, one_time
from workloads import Workload

import jaxplan

INTERFACES = ("float32", "jit", "vmap", "sweep")


def through(name: str, function: Callable[..., Any], work: Workload) -> Callable[[], Any]:
    """A call of `function(mdp, discount)`, which returns an array, on all of `work`."""
    mdp, discounts = work.mdp(), jnp.asarray(work.discounts)
    if name == "sweep":

        def one(member: jax.Array) -> Any:
            return function(mdp[member] if mdp.batch_shape else mdp, discounts[member])

        axes = {"member": np.arange(len(discounts))}
        return lambda: jaxplan.sweep(one, axes, progress=False)["result"].values
    if name == "vmap":
        function = jax.vmap(function, (mdp.vmap_axes if mdp.batch_shape else None, 0))
    return functools.partial(
        jax.jit(function) if name in ("jit", "vmap") else function, mdp, discounts
    )


def other_interfaces(
    function: Callable[..., Any],
    work: Workload,
    names: list[str],
    check: Callable[[np.ndarray], None],
) -> Iterator[tuple[str, float, float]]:
    """The name, first-call seconds and warm seconds of each. `vmap` is under `jit`."""
    for name in names:
        with jax.enable_x64(name != "float32"):
            call = through(name, function, work)
            first, seconds = one_time(call), best_time(call)
            check(np.asarray(call()))
        yield name, first, seconds
