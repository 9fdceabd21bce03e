"""Looks into the programs that JAX traces."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation in a trace, nested ones too."""
    waiting, seen = [jaxpr], set()
    while waiting:
        for equation in waiting.pop().eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    waiting.append(inner)


def is_lapack(equation: Any) -> bool:
    """Whether an operation is LAPACK's on a CPU. Batched, two at once can deadlock."""
    name = equation.primitive.name
    return name in ("geqrf", "geqp3") or hasattr(jax.lax.linalg, f"{name}_p")
