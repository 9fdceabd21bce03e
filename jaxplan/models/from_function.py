"""Checks a function that gives a model's rows, and tabulates it if it is small."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxplan.models.carried import carry
from jaxplan.models.checks import Checks, as_floats, as_numbers, common_batch, with_axes
from jaxplan.models.memory import require_memory
from jaxplan.models.numerics import is_traced, working_dtype
from jaxplan.models.outcomes import Outcomes, is_idle, map_chunks
from jaxplan.models.storage import to_device
from jaxplan.models.validate import batch_shapes, clean_rows, model_fields, ranked

MOST_TABULATED_ENTRIES = 2**20
_MOST_PAIRS = 2**31 - 1
# The fewest floats that a solver holds for each pair, and for each state.
_PAIR_FLOATS, _STATE_FLOATS = 4, 16
# Samplers need these two, which would cost each of their calls a pass over the whole model.
SPENT, LEAST_ENDING = ranked("spent", 1), ranked("least_ending", 0)
_TABLE_NAME = "the probabilities of outcomes"


def function_fields(
    function: Callable,
    num_states: int,
    num_actions: int,
    params: Any,
    initial: Any,
    tabulate: bool | None,
) -> dict[str, Any]:
    """The fields of a valid `MDP`."""
    outcomes, arrays = _describe(function, *_sizes(num_states, num_actions), params)
    if math.prod(outcomes.sizes) <= MOST_TABULATED_ENTRIES if tabulate is None else tabulate:
        return tabulated_fields(outcomes, arrays, initial)

    fields: dict[str, Any] = {"probabilities": None, "rewards": None}
    checks, fixed = Checks(), jax.lax.stop_gradient(arrays)
    allowed, sound, spent, least_ending = _survey(outcomes, fixed)
    arrays |= {SPENT: spent, LEAST_ENDING: least_ending}
    if is_traced(sound):
        checks.valid = sound.all()
    elif not np.asarray(sound).all():
        _explain(outcomes, fixed, int(np.argmin(sound)))
    if is_traced(allowed) or not np.asarray(allowed).all():
        fields["allowed"] = allowed
    if initial is not None:
        initial = as_floats("initial", initial, outcomes.precision)
        initial = with_axes("initial", initial, outcomes.sizes[:1])
        fields["initial"] = to_device(checks.distributions("initial", initial, ("state",))[0])
    return fields | {"valid": checks.valid, "outcomes": outcomes, "params": arrays}


def tabulated_fields(outcomes: Outcomes, params: dict[str, Array], initial: Any) -> dict[str, Any]:
    """The fields of the sparse model that lists all that `outcomes` returns."""
    params = {name: params[name] for name in outcomes.names}
    batch = common_batch(batch_shapes(params))
    # Checking a table takes about as much room again as the table.
    entry = 2 * (4 + 2 * outcomes.precision.itemsize)
    what = "tables of {:,} states × {:,} actions × {:,} outcomes".format(*outcomes.sizes)
    require_memory(entry * math.prod(batch + outcomes.sizes), what)
    tables = _tabulate(outcomes, params)
    probabilities, next_states = tables.pop("probabilities"), tables.pop("next_states")
    rewards, done = tables.pop("rewards"), tables.pop("done", None)
    common: Any = tables | {"initial": initial}
    return model_fields(probabilities, next_states, rewards, done, common, _TABLE_NAME)


def _sizes(num_states: Any, num_actions: Any) -> tuple[int, int]:
    for name, value in (("num_states", num_states), ("num_actions", num_actions)):
        if is_traced(value) or not hasattr(value, "__index__") or operator.index(value) < 1:
            raise ValueError(f"{name} must be an integer from 1, static under jit; found {value!r}")
    states, actions = operator.index(num_states), operator.index(num_actions)
    what = f"solving {states:,} states × {actions:,} actions"
    floats = states * (_PAIR_FLOATS * actions + _STATE_FLOATS)
    require_memory(floats * working_dtype().itemsize, what, "to sample it, write a Simulator")
    if states * actions > _MOST_PAIRS:
        raise ValueError(f"{what} is past the limit of {_MOST_PAIRS:,} pairs")
    return states, actions


def _describe(
    function: Callable, num_states: int, num_actions: int, params: Any
) -> tuple[Outcomes, dict[str, Array]]:
    """The function as a job carries it, and its arrays by name."""
    if not callable(function):
        raise ValueError(f"outcomes must be a function; found {type(function).__name__}")
    params = jax.tree.map(_as_param, params)
    index = jax.ShapeDtypeStruct((), jnp.int32)
    carried, constants, returned = carry(function, params, index, index)
    if not isinstance(returned, tuple | list) or len(returned) not in (3, 4):
        raise ValueError(
            "outcomes must return (next_states, probabilities, rewards), and may add done"
        )
    parts = jax.eval_shape(lambda parts: [jnp.asarray(part) for part in parts], returned)
    shapes = [part.shape for part in parts]
    width = shapes[0]
    if len(width) != 1 or 0 in width or shapes[1] != width or set(shapes[2:]) - {width, ()}:
        raise ValueError(
            "outcomes must return arrays of one shape [K], or one reward for all K; found shapes "
            f"{[list(shape) for shape in shapes]}. For a batch of params, use jax.vmap"
        )
    if any(jnp.issubdtype(part.dtype, jnp.complexfloating) for part in parts):
        raise ValueError("outcomes must return real numbers; found complex ones")
    leaves, structure = jax.tree.flatten((constants, params))
    arrays = {ranked(f"outcomes/{i}", jnp.ndim(leaf)): leaf for i, leaf in enumerate(leaves)}
    sizes = (num_states, num_actions, width[0])
    outcomes = Outcomes(carried, structure, tuple(arrays), sizes, working_dtype(), len(parts) == 4)
    return outcomes, {name: to_device(leaf, leaf) for name, leaf in arrays.items()}


def _as_param(leaf: Any) -> Any:
    array = as_numbers("params", leaf)
    # A weak type would make the solvers compile again.
    return to_device(array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False), leaf)


def _rows(outcomes: Outcomes, params: dict[str, Array], states: Array) -> dict[str, Array]:
    """The unchecked arrays of a sparse model, for some of the states."""
    rows = outcomes.table(functools.partial(outcomes.raw, params), states)._asdict()
    if not outcomes.ends:
        del rows["done"]
    # This forbids the action even if its probabilities are nonsense.
    banned = (rows["transition_rewards"] == -jnp.inf).all(-1)
    return rows | {"rewards": jnp.where(banned, -jnp.inf, 0).astype(outcomes.precision)}


@functools.partial(jax.jit, static_argnums=0)
def _tabulate(outcomes: Outcomes, params: dict[str, Array]) -> dict[str, Array]:
    def one(params: dict[str, Array]) -> dict[str, Array]:
        return _rows(outcomes, params, jnp.arange(outcomes.sizes[0], dtype=jnp.int32))

    shapes = batch_shapes(params)
    batch = common_batch(shapes)
    params = {k: jnp.broadcast_to(a, batch + a.shape[len(shapes[k]) :]) for k, a in params.items()}
    return functools.reduce(lambda inner, _: jax.vmap(inner), batch, one)(params)


def _check(checks: Checks, outcomes: Outcomes, rows: dict[str, Any]) -> None:
    if "done" in rows:
        axes = dict(zip(("state", "action", "outcome"), rows["done"].shape[-3:], strict=True))
        checks.flags("done", rows["done"], axes)
    clean_rows(checks, rows, _TABLE_NAME, outcomes.sizes[0])


@functools.partial(jax.jit, static_argnums=0)
def _survey(outcomes: Outcomes, params: dict[str, Array]) -> tuple[Array, ...]:
    """One pass over the model.

    Returns:
        The allowed actions, whether each state's rows pass the checks of a table, the states that
        can earn nothing more, and the least chance of ending in any other.
    """

    def survey(states: Array) -> tuple[Array, ...]:
        # As a model of its own, each state gets its own verdict.
        rows = {name: array[:, None] for name, array in _rows(outcomes, params, states).items()}
        checks = Checks()
        _check(checks, outcomes, rows)
        rows = {name: array[:, 0] for name, array in rows.items()}
        spent = (is_idle(rows, states[:, None, None]).all(-1) | ~rows["allowed"]).all(-1)
        ending = jnp.where(rows.get("done", False), rows["probabilities"], 0).sum(-1)
        ending = jnp.where(rows["allowed"] & ~spent[:, None], ending, 1).min(-1)
        return rows["allowed"], checks.valid, spent, ending

    *found, ending = map_chunks(survey, outcomes.sizes[0], math.prod(outcomes.sizes[1:]))
    return *found, ending.min()


def _explain(outcomes: Outcomes, params: dict[str, Array], state: int) -> None:
    """Raises the error that a table would for the rows of `state`."""
    rows = _rows(outcomes, params, jnp.array([state], jnp.int32))
    _check(Checks([state]), outcomes, {name: np.asarray(array) for name, array in rows.items()})
    raise ValueError(f"{_TABLE_NAME} must sum to 1; found a sum just too far off at state {state}")
