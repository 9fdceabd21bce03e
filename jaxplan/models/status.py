"""How each member of a batch fared."""

import enum

import numpy as np
from jax import Array

from jaxplan.models.checks import describe_member
from jaxplan.models.summary import summarise

_MEMBERS_NAMED = 5


class Status(enum.IntEnum):
    """The codes in the `status` array of a result."""

    CONVERGED = 0
    MAX_ITERATIONS = 1
    PRECISION_LIMIT = 2
    UNBOUNDED = 3
    INVALID = 4
    TRUNCATED = 5
    GAIN_VARIES = 6

    @property
    def message(self) -> str:
        """The cause, and what to try next."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "the result is within the tolerance",
    Status.MAX_ITERATIONS: "max_iterations was reached before the tolerance; raise or remove it",
    Status.PRECISION_LIMIT: (
        "rounding stopped progress before the tolerance; use float64, or a larger rtol or atol"
    ),
    Status.UNBOUNDED: (
        "some states have no finite value, since their rewards go on for ever; "
        "use a discount below 1, or let episodes end"
    ),
    Status.TRUNCATED: (
        "some episodes had not ended at the cap on their length; "
        "give a horizon, a discount below 1, or a policy that ends"
    ),
    Status.INVALID: "the input is invalid; call outside jit and vmap to see where",
    Status.GAIN_VARIES: (
        "the best average reward depends on the starting state, so gain is NaN; "
        "read gains, which is within the tolerance in every state"
    ),
}


class Checked:
    """What every result record can do with its `status`."""

    status: Array

    def __init_subclass__(cls) -> None:
        # `dataclass` writes its own `__repr__` into any class that merely inherits one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return summarise(self, Status)

    @property
    def converged(self) -> Array:
        """`[...]`, whether `status` is `Status.CONVERGED`."""
        return self.status == int(Status.CONVERGED)

    def check(self) -> None:
        """Raises `RuntimeError` naming the members that failed, and why. Runs on the host."""
        status = np.asarray(self.status)
        failures = []
        for code in map(Status, np.unique(status[status != Status.CONVERGED])):
            members = np.argwhere(status == code)
            named = ", ".join(map(describe_member, members[:_MEMBERS_NAMED].tolist()))
            if len(members) > _MEMBERS_NAMED:
                named += f" and {len(members) - _MEMBERS_NAMED:,} more"
            failures.append(f"{code.name}{f' at {named}' if status.ndim else ''}: {code.message}")
        if failures:
            raise RuntimeError(". ".join(failures))
