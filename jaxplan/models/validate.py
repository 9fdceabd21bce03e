"""Turns the arrays that a user gives into the clean arrays that an `MDP` stores."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxplan.models.checks import (
    ROW_TOLERANCE,
    Checks,
    Names,
    Position,
    as_floats,
    as_numbers,
    common_batch,
    per_outcome,
    replace_bad,
    with_axes,
)
from jaxplan.models.memory import require_memory
from jaxplan.models.numerics import is_traced, namespace, to_host, working_dtype
from jaxplan.models.storage import to_device, without_shared_axes

# How many trailing axes of each array belong to one member.
RANKS = {
    "probabilities": 3,
    "next_states": 3,
    "transition_rewards": 3,
    "done": 3,
    "rewards": 2,
    "termination": 2,
    "allowed": 2,
    "terminal": 1,
    "initial": 1,
    "valid": 0,
    "extra_pairs": 1,
    "extra_probabilities": 2,
    "extra_next_states": 2,
    "extra_transition_rewards": 2,
    "extra_done": 2,
}

_PAIR = ("state", "action")


class Common(TypedDict, total=False):
    """The optional arguments that the array constructors of `MDP` share."""

    transition_rewards: ArrayLike | None
    termination: ArrayLike | None
    terminal: ArrayLike | None
    allowed: ArrayLike | None
    initial: ArrayLike | None
    state_names: Names
    action_names: Names


def ranked(name: str, rank: int) -> str:
    """A name for an array that is not in `RANKS`, with its rank written into it."""
    return f"{name}#{rank}"


def rank_of(name: str, ranks: dict[str, int] = RANKS) -> int:
    """How many trailing axes of the array called `name` belong to one member."""
    return ranks[name] if name in ranks else int(name.rpartition("#")[2])


def batch_shapes(arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The leading axes of each of a model's arrays."""
    shapes = {}
    for name, array in arrays.items():
        if array is not None:
            if array.ndim < rank_of(name):
                raise ValueError(
                    f"the model's {name} lost an axis to vmap, but all members share it; "
                    "pass in_axes=mdp.vmap_axes"
                )
            shapes[name] = array.shape[: array.ndim - rank_of(name)]
    return shapes


def model_fields(
    probabilities: Any, next_states: Any, rewards: Any, done: Any, common: Common, table_name: str
) -> dict[str, Any]:
    """The fields of a valid `MDP`.

    A dense model has no `next_states`. Messages call the probabilities `table_name`.
    """
    if unknown := sorted(set(common) - set(Common.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    given = dict(
        common, probabilities=probabilities, next_states=next_states, rewards=rewards, done=done
    )
    _require_room(given)
    probabilities = as_floats(table_name, probabilities, working_dtype())
    if probabilities.ndim < 3 or 0 in probabilities.shape[-3:]:
        raise ValueError(
            f"{table_name} must have three last axes (states, actions, outcomes), none of them "
            f"empty; found shape {list(probabilities.shape)}"
        )
    num_states, num_actions, _ = probabilities.shape[-3:]
    state_names = _names("state_names", common.get("state_names"), num_states)
    action_names = _names("action_names", common.get("action_names"), num_actions)
    checks = Checks(state_names, action_names)

    arrays = _shaped(checks, probabilities, given)
    batch = common_batch(batch_shapes(arrays))
    clean_rows(checks, arrays, table_name, num_states)
    if "initial" in arrays:
        arrays["initial"], _ = checks.distributions("initial", arrays["initial"], ("state",))
    if checks.valid is not None:
        arrays["valid"] = jnp.broadcast_to(checks.valid, batch)
    stored = {}
    for name, shape in batch_shapes(arrays).items():
        array = arrays[name]
        kept = without_shared_axes(shape, batch) + array.shape[len(shape) :]
        stored[name] = to_device(array.reshape(kept), given.get(name))
    return {**stored, "state_names": state_names, "action_names": action_names}


def clean_rows(checks: Checks, arrays: dict[str, Any], table_name: str, num_states: int) -> None:
    """Checks the rows in `arrays`, which may be those of only some states, and cleans them."""
    outcome = (*_PAIR, "outcome" if "next_states" in arrays else "next state")
    unused = _settle_actions(checks, arrays)
    _clean_rewards(checks, arrays, outcome, unused)
    if "next_states" in arrays:
        arrays["next_states"] = checks.indices(
            "next_states", arrays["next_states"], num_states, outcome, per_outcome(unused)
        )
    _clean_transitions(checks, arrays, table_name, outcome, unused)


def _require_room(given: dict[str, Any]) -> None:
    """A broadcast view or a mapped file can stand for more than would fit once it is copied."""
    itemsizes = {"next_states": 4, "done": 1, "allowed": 1, "terminal": 1}
    needed = sum(
        array.size * itemsizes.get(name, working_dtype().itemsize)
        for name, array in given.items()
        if isinstance(array, np.ndarray)
    )
    require_memory(needed, "the model's arrays", "see MDP.from_function")


def _names(argument: str, names: Names, count: int) -> tuple[Hashable, ...] | None:
    if names is None:
        return None
    labels = tuple(name.item() if isinstance(name, np.generic) else name for name in names)
    if len(labels) != count:
        raise ValueError(f"{argument} must have {count} entries; found {len(labels)}")
    try:
        distinct = set(labels)
    except TypeError as error:
        raise ValueError(f"{argument} must hold strings, numbers or tuples: {error}") from None
    if len(distinct) != count:
        raise ValueError(f"{argument} repeats {Counter(labels).most_common(1)[0][0]!r}")
    return labels


def _shaped(checks: Checks, probabilities: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arrays that were given, each with its right dtype and trailing axes."""
    sizes = dict(zip((*_PAIR, "outcome"), probabilities.shape[-3:], strict=True))
    if given["rewards"] is None:
        given = {**given, "rewards": 0.0}
    arrays = {"probabilities": probabilities}
    for name, rank in RANKS.items():
        if name in arrays or (value := given.get(name)) is None:
            continue
        axes = dict(list(sizes.items())[:rank])
        shape = tuple(axes.values())
        if name in ("done", "allowed", "terminal"):
            arrays[name] = checks.flags(name, value, axes)
        elif name == "next_states":
            arrays[name] = with_axes(name, as_numbers(name, value), shape)
        else:
            array = as_floats(name, value, probabilities.dtype)
            if array.ndim == 0 and rank == 2:
                # With the table's batch axes, so that a model can still be mapped over whole.
                array = namespace(array).broadcast_to(array, probabilities.shape[:-1])
            if name == "rewards" and array.shape[-3:] == probabilities.shape[-3:]:
                _refuse_outcome_rewards(array.shape, shape)
            arrays[name] = with_axes(name, array, shape, stretch=rank > 1)
    return arrays


def _refuse_outcome_rewards(found: tuple[int, ...], pairs: tuple[int, ...]) -> None:
    """Other toolboxes take rewards shaped like the table, so say where those go here."""
    if any(size not in (wanted, 1) for size, wanted in zip(found[-2:], pairs, strict=True)):
        raise ValueError(
            f"rewards must have shape [..., {pairs[0]}, {pairs[1]}]; found {list(found)}. "
            "Pass rewards that depend on the outcome as transition_rewards"
        )


def _settle_actions(checks: Checks, arrays: dict[str, Any]) -> Any:
    """Folds rewards of -inf into `allowed`. Returns the pairs never used, or None if all are."""
    allowed, terminal = arrays.get("allowed"), arrays.get("terminal")
    bans = [arrays["rewards"] == -np.inf]
    if "transition_rewards" in arrays:
        ruinous = arrays["transition_rewards"] == -np.inf
        if is_traced(ruinous) or ruinous.any():
            bans.append((ruinous & (arrays["probabilities"] > 0)).any(-1))
    for banned in bans:
        if is_traced(banned) or banned.any():
            allowed = ~banned if allowed is None else allowed & ~banned
    if allowed is None:
        return per_outcome(terminal)

    stuck = ~allowed.any(-1)
    checks.require(~stuck, "allowed and rewards leave no action", ("state",), unless=terminal)
    # A policy names an action even in a terminal state, so each state keeps some.
    arrays["allowed"] = allowed | stuck[..., None]
    return ~allowed if terminal is None else ~allowed | terminal[..., None]


def _clean_rewards(
    checks: Checks, arrays: dict[str, Any], outcome: tuple[str, ...], unused: Any
) -> None:
    for name, axes, unless in [
        ("rewards", _PAIR, unused),
        ("transition_rewards", outcome, per_outcome(unused)),
    ]:
        if (array := arrays.get(name)) is not None:
            problem = f"{name} must be finite in {array.dtype}, or -inf to forbid the action"
            checks.require(array < np.inf, problem, axes, array, unless=unless)
            arrays[name] = replace_bad(abs(array) < np.inf, array)


def _clean_transitions(
    checks: Checks, arrays: dict[str, Any], name: str, outcome: tuple[str, ...], unused: Any
) -> None:
    table, termination = arrays["probabilities"], arrays.get("termination")
    if termination is not None:
        ok = (termination >= 0) & (termination <= 1 + ROW_TOLERANCE)
        checks.require(ok, "termination must be from 0 to 1", _PAIR, termination, unless=unused)
        termination = replace_bad(ok, termination)
    dense = "next_states" not in arrays

    def hint(position: Position) -> str:
        *member, _, action = position
        # A table that members share has fewer batch axes than the position, or axes of length 1.
        batch = table.shape[:-3]
        own = to_host(table)[tuple(np.mod(member[len(member) - len(batch) :], batch).astype(int))]
        if dense and np.allclose(own[:, action].sum(0), 1, atol=ROW_TOLERANCE):
            return ". Its columns sum to 1: swap the axes of state and next state"
        return ""

    arrays["probabilities"], termination = checks.distributions(
        name, table, outcome, termination=termination, unless=unused, hint=hint
    )
    if termination is not None:
        arrays["termination"] = termination
