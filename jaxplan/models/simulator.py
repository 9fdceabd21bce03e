"""A model that can only be sampled."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """A process given by a function that draws one step.

    A state is any pytree of arrays, so it has no batch axes of its own. Use `jax.vmap` for a batch
    of states or of `params`.

    Attributes:
        step: `(key, params, state, action) -> (next_state, reward, done)`, for one state. It is
            traced, and a new function compiles again.
        num_actions: A.
        params: any pytree of arrays. New values do not compile again.
        allowed: `(params, state) -> [A]` bool, if not every action is always allowed.
    """

    step: Callable[[Array, Any, Any, Array], tuple[Any, Any, Any]] = dataclasses.field(
        metadata={"static": True}
    )
    num_actions: int = dataclasses.field(metadata={"static": True})
    _: dataclasses.KW_ONLY
    params: Any = None
    allowed: Callable[[Any, Any], Any] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise ValueError(f"step must be a function; found {type(self.step).__name__}")
        if not (self.allowed is None or callable(self.allowed)):
            raise ValueError("allowed must be a function of (params, state) that returns a mask")
        if not hasattr(self.num_actions, "__index__") or operator.index(self.num_actions) < 1:
            raise ValueError(f"num_actions must be an integer from 1; found {self.num_actions!r}")
