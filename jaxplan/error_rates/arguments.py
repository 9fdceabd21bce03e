"""Checks the arguments that the error-rate functions have in common."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxplan.models.checks import Checks, as_floats, as_numbers, common_batch, with_axes
from jaxplan.models.keys import typed_keys
from jaxplan.models.numerics import namespace, working_dtype

# Up to here float32 holds every count of successes.
MAX_ROLLOUTS = 2**24
# Leaves room in int32 for a last block of trials that is partly used.
MAX_COUNT = 2_000_000_000

_CANDIDATE = ("candidate",)


class Arguments:
    """One call's arguments. Each method checks one and returns it as an array.

    Bad entries that are traced, and so cannot raise, are replaced by harmless ones.
    """

    def __init__(self) -> None:
        self._checks = Checks()
        self._batches: dict[str, tuple[int, ...]] = {}

    def probabilities(self, name: str, value: Any, allowed: Any) -> tuple[Any, Any]:
        """Success probabilities `[..., A]`, and the mask of the candidates that are allowed."""
        array, mask = self._candidates(name, value, allowed)
        ok = (array >= 0) & (array <= 1)
        return self._allowed_entries(f"{name} must be from 0 to 1", array, ok, mask), mask

    def values(self, name: str, value: Any, allowed: Any) -> tuple[Any, Any]:
        """Values `[..., A]` and their mask, in which a value of -inf is not allowed either."""
        array, mask = self._candidates(name, value, allowed)
        mask = mask & (array != -np.inf)
        self._checks.require(mask.any(-1), f"{name} must leave a candidate that is not -inf")
        problem = f"{name} must be finite, or -inf to forbid a candidate"
        return self._allowed_entries(problem, array, abs(array) < np.inf, mask), mask

    def variances(self, value: Any, allowed: Any) -> Any:
        """Variances `[..., A]`. One number may stand for all candidates."""
        array = as_floats("variances", value, working_dtype())
        array = with_axes(
            "variances", array.reshape(array.shape or 1), allowed.shape[-1:], stretch=True
        )
        self._join("variances", array.shape[:-1])
        problem = "variances must be finite and not negative"
        return self._allowed_entries(problem, array, (array >= 0) & (array < np.inf), allowed)

    def count(self, name: str, value: ArrayLike, most: int = MAX_COUNT) -> Any:
        """Whole numbers `[...]` from 1 to `most`, as int32."""
        array = as_numbers(name, value)
        xp = namespace(array)
        wide = array.astype(np.float64 if xp is np else working_dtype())
        # A narrow integer type could not be compared with `most`, and a float would round.
        exact = array if array.dtype.itemsize >= 4 else wide
        ok = (exact >= 1) & (exact <= most) & (wide == xp.floor(wide))
        problem = f"{name} must be a whole number from 1 to {most:,}"
        return self._per_member(name, problem, array, ok, 1).astype(np.int32)

    def tolerance(self, value: ArrayLike) -> Any:
        """How far below the best a candidate may be and still count as right, `[...]`."""
        array = as_floats("tolerance", value, working_dtype())
        return self._per_member("tolerance", "tolerance must be 0 or more", array, array >= 0, 0)

    def fraction(self, name: str, value: ArrayLike) -> Any:
        """Numbers `[...]` strictly between 0 and 1."""
        array = as_floats(name, value, working_dtype())
        ok = (array >= np.finfo(array.dtype).tiny) & (array < 1)
        problem = f"{name} must be above 0 and below 1 in {array.dtype}"
        return self._per_member(name, problem, array, ok, 0.5)

    def keys(self, key: Any) -> Any:
        """Typed keys `[...]`."""
        keys = typed_keys(key)
        self._join("key", keys.shape)
        return keys

    def valid(self, **other_batches: tuple[int, ...]) -> Any:
        """Whether each member of the whole batch has passed every check so far."""
        batch = common_batch(self._batches | other_batches)
        if self._checks.valid is None:
            return np.ones(batch, bool)
        return jnp.broadcast_to(self._checks.valid, batch)

    def _candidates(self, name: str, value: Any, allowed: Any) -> tuple[Any, Any]:
        array = as_floats(name, value, working_dtype())
        if array.ndim == 0 or array.shape[-1] == 0:
            raise ValueError(
                f"{name} must have shape [..., candidates], with at least one candidate; "
                f"found {list(array.shape)}"
            )
        self._join(name, array.shape[:-1])
        if allowed is None:
            return array, np.ones(array.shape[-1], bool)
        mask = self._checks.flags("allowed", allowed, {"candidate": array.shape[-1]})
        self._join("allowed", mask.shape[:-1])
        self._checks.require(mask.any(-1), "allowed must leave at least one candidate")
        return array, mask

    def _allowed_entries(self, problem: str, array: Any, ok: Any, allowed: Any) -> Any:
        self._checks.require(ok, problem, _CANDIDATE, array, unless=~allowed)
        return namespace(array).where(ok, array, np.zeros((), array.dtype))

    def _per_member(self, name: str, problem: str, array: Any, ok: Any, harmless: float) -> Any:
        self._join(name, array.shape)
        self._checks.require(ok, problem, found=array)
        return namespace(array).where(ok, array, np.asarray(harmless, array.dtype))

    def _join(self, name: str, batch: tuple[int, ...]) -> None:
        self._batches[name] = batch
        common_batch(self._batches)
