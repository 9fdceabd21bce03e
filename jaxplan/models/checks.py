"""Input checks that raise on concrete values and flag the member on traced ones."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxplan.models.numerics import as_linear, is_traced, long_sum, namespace, to_host

Names = Sequence[Hashable] | None
Position = tuple[int, ...]

ROW_TOLERANCE = 1e-4


def as_numbers(name: str, value: Any) -> Any:
    """`value` as a real NumPy array, or as a JAX array if it is traced."""
    try:
        array = namespace(value).asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biu" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers; found {array.dtype} values")
    return array


def as_floats(name: str, value: Any, dtype: np.dtype) -> Any:
    """`value` in `dtype`. Numbers too large for it become infinite, for later checks to name."""
    with np.errstate(over="ignore"):
        return as_numbers(name, value).astype(dtype, copy=False)


def with_axes(name: str, array: Any, sizes: tuple[int, ...], *, stretch: bool = False) -> Any:
    """`array`, after checking that its last axes are `sizes` (or 1, if it may `stretch`)."""
    found = array.shape[-len(sizes) :]
    if len(found) != len(sizes) or any(
        size != wanted and not (stretch and size == 1)
        for size, wanted in zip(found, sizes, strict=True)
    ):
        wanted_shape = ", ".join(map(str, sizes))
        raise ValueError(f"{name} must have shape [..., {wanted_shape}]; found {list(array.shape)}")
    return namespace(array).broadcast_to(array, array.shape[: -len(sizes)] + sizes)


def common_batch(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The shape that the named batch shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items() if shape)
        raise ValueError(f"the batch axes do not broadcast: {found}") from None


def describe_member(member: Sequence[int]) -> str:
    """A batch index as it appears in messages."""
    indices = tuple(map(int, member))
    return f"member {indices[0] if len(indices) == 1 else indices}"


class Checks:
    """Collects the verdicts on one call's arguments.

    Attributes:
        valid: `[...]`, whether each member passed the checks that could not raise. None while
            every check was on concrete values.
    """

    def __init__(self, state_names: Names = None, action_names: Names = None) -> None:
        self.valid: Any = None
        self._names = {"state": state_names, "next state": state_names, "action": action_names}

    def require(
        self,
        ok: Any,
        problem: str,
        axes: tuple[str, ...] = (),
        found: Any = None,
        *,
        unless: Any = None,
        hint: Callable[[Position], str] | None = None,
    ) -> None:
        """Requires `ok` everywhere.

        Args:
            ok: `[..., *axes]` bool.
            problem: what is wrong where `ok` is false, starting with the argument's name.
            axes: what each trailing axis counts, such as "state".
            found: the values to quote, broadcastable to `ok`.
            unless: where a failure does not matter, broadcastable with `ok`.
            hint: more to say about the failure at a position.
        """
        if not is_traced(ok) and ok.all():
            return
        if unless is not None:
            ok = ok | unless
        if is_traced(ok):
            passed = ok.all(tuple(range(-len(axes), 0)))
            self.valid = passed if self.valid is None else self.valid & passed
        elif not ok.all():
            position = tuple(map(int, np.unravel_index(np.argmin(ok), ok.shape)))
            value = ""
            if found is not None:
                value = f"; found {np.broadcast_to(to_host(found), ok.shape)[position]!s}"
            more = hint(position) if hint else ""
            raise ValueError(f"{problem}{value}{self._place(position, axes)}{more}")

    def flags(self, name: str, value: Any, axes: dict[str, int]) -> Any:
        """`value` as a boolean array whose last axes are `axes`."""
        array = with_axes(name, as_numbers(name, value), tuple(axes.values()))
        if array.dtype != bool:
            problem = f"{name} must be a mask of true and false"
            self.require((array == 0) | (array == 1), problem, tuple(axes), array)
        return array.astype(bool, copy=False)

    def indices(
        self, name: str, array: Any, count: int, axes: tuple[str, ...], unless: Any = None
    ) -> Any:
        """`array` as int32 indices below `count`. Bad ones that do not raise become 0."""
        xp = namespace(array)
        ok = (array >= 0) & (array <= min(count - 1, _largest(array.dtype)))
        if array.dtype.kind == "f":
            ok &= array == xp.floor(array)
        problem = f"{name} must hold whole numbers from 0 to {count - 1}"
        self.require(ok, problem, axes, array, unless=unless)
        return replace_bad(ok, array).astype(np.int32, copy=False)

    def distributions(
        self,
        name: str,
        weights: Any,
        axes: tuple[str, ...],
        *,
        termination: Any = None,
        unless: Any = None,
        hint: Callable[[Position], str] | None = None,
    ) -> tuple[Any, Any]:
        """Checks rows of probabilities, and returns them and `termination` summing to 1.

        Rows that are bad but do not raise become zeros.
        """
        xp = namespace(weights, termination)
        usable = weights >= 0
        problem = f"{name} must be probabilities, neither negative nor NaN"
        self.require(usable, problem, axes, weights, unless=per_outcome(unless))
        with np.errstate(all="ignore"):
            total = long_sum(weights) if termination is None else long_sum(weights) + termination
        eps = np.finfo(weights.dtype).eps
        near_one = abs(total - 1) <= ROW_TOLERANCE + 2 * eps
        problem = f"{name}{'' if termination is None else ' plus termination'} must sum to 1"
        self.require(near_one, problem, axes[:-1], total, unless=unless, hint=hint)

        good = near_one if xp is np and usable.all() else near_one & usable.all(-1)
        # Dividing a row that is already right to rounding would only disturb it.
        divisor = xp.where(good & (abs(total - 1) > 2 * eps), total, 1)
        weights = replace_bad(good[..., None], weights)
        if xp is jnp or (divisor != 1).any():
            weights = weights / divisor[..., None]
            termination = None if termination is None else termination / divisor
        return weights, termination

    def _place(self, position: Position, axes: tuple[str, ...]) -> str:
        split = len(position) - len(axes)
        parts = [describe_member(position[:split])] if split else []
        for axis, index in zip(axes, position[split:], strict=True):
            names = self._names.get(axis)
            parts.append(f"{axis} {index if names is None else repr(names[index])}")
        return f" at {', '.join(parts)}" if parts else ""


def replace_bad(ok: Any, array: Any) -> Any:
    """`array` with zeros where not `ok`, without a copy when all is known to be well."""
    if not is_traced(ok) and ok.all():
        return array
    if is_traced(ok) and jnp.issubdtype(array.dtype, jnp.floating):
        return _zero_unless(*jnp.broadcast_arrays(ok, array))
    return namespace(ok, array).where(ok, array, np.zeros((), array.dtype))


@jax.custom_jvp
def _zero_unless(ok: Any, array: Any) -> Any:
    """A plain `where` would turn the NaN gradient of an invalid member into 0 at its bad entry."""
    return jnp.where(ok, array, 0)


@_zero_unless.defjvp
def _zero_unless_jvp(primals: tuple, tangents: tuple) -> tuple:
    ok = primals[0]
    tangent = as_linear(
        lambda x: jnp.where(ok, x, 0), lambda x: jnp.where(ok | jnp.isnan(x), x, 0), tangents[1]
    )
    return _zero_unless(*primals), tangent


def per_outcome(mask: Any) -> Any:
    """An optional mask over rows, with an axis added for the entries of each row."""
    return None if mask is None else mask[..., None]


def _largest(dtype: np.dtype) -> float:
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.inf
