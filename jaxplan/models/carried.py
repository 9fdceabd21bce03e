"""Carries a user's function into a job, with whatever traced values it has closed over."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxplan.models.numerics import is_traced

_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve"}


@dataclasses.dataclass(frozen=True)
class Carried:
    """A function to call as `carried(constants, *arguments)`. It is equal to its like."""

    function: Callable[..., Any]
    takes_constants: bool
    calls_lapack: bool

    def __call__(self, constants: list, *arguments: Any) -> Any:
        return (
            self.function(constants, *arguments)
            if self.takes_constants
            else self.function(*arguments)
        )


def carry(function: Callable[..., Any], *examples: Any) -> tuple[Carried, list, Any]:
    """`function` without hidden tracers, the constants to pass it, and the shapes that it returns.

    The scheduler must see every array that a caller's `vmap` maps over.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    if not is_traced(program.consts):
        return Carried(function, False, _calls_lapack(program.jaxpr)), [], shapes
    jaxpr, structure = program.jaxpr, jax.tree.structure(shapes)

    def replay(constants: list, *arguments: Any) -> Any:
        return jax.tree.unflatten(
            structure, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments))
        )

    return Carried(replay, True, _calls_lapack(jaxpr)), list(program.consts), shapes


def _calls_lapack(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name in _LAPACK
        or any(map(_calls_lapack, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
