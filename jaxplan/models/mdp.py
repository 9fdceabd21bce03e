"""The model record."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.models import convert
from jaxplan.models.checks import as_numbers, common_batch
from jaxplan.models.dense import dense_fields, require_dense_room
from jaxplan.models.from_function import function_fields, tabulated_fields
from jaxplan.models.numerics import is_traced, namespace
from jaxplan.models.outcomes import Outcomes
from jaxplan.models.storage import distinct_rows
from jaxplan.models.validate import RANKS, Common, batch_shapes, model_fields
from jaxplan.models.wide import listed_fields


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """A finite Markov decision process, or a batch of them.

    Build one with a `from_*` constructor, which validates it. Each array keeps its own leading
    axes and they broadcast together, so what members share is stored once. An array that was not
    given is None. A function model that was not tabulated has no `probabilities` or `rewards`.

    Attributes:
        probabilities: `[..., S, A, K]`. In a dense model K is S, and outcome k is state k.
        rewards: `[..., S, A]`.
        next_states: `[..., S, A, K]`, or None in a dense model.
        transition_rewards: `[..., S, A, K]`, paid on top of `rewards` with the outcome.
        done: `[..., S, A, K]`, outcomes that pay their reward and end the episode.
        termination: `[..., S, A]`, the chance of ending, which pays `rewards` only.
        terminal: `[..., S]`, states that are worth 0 and never left.
        allowed: `[..., S, A]`.
        initial: `[..., S]`, the start distribution. State 0 if None.
        valid: `[...]`, false for members that were built from bad traced input.
        state_names: a label for each state.
        action_names: a label for each action.
        extra_pairs: `[..., R]`. Where a few rows have far more than K outcomes, the rest lie in
            R extra rows, and this is each one's `state * A + action`, in order.
        extra_probabilities, extra_next_states, extra_transition_rewards, extra_done: `[..., R, 8]`.
        outcomes: the function of a model that was not tabulated.
        params: the arrays that it reads, and two that samplers need of it, by name.
    """

    probabilities: Array
    rewards: Array
    next_states: Array | None = None
    transition_rewards: Array | None = None
    done: Array | None = None
    termination: Array | None = None
    terminal: Array | None = None
    allowed: Array | None = None
    initial: Array | None = None
    valid: Array | None = None
    state_names: tuple[Hashable, ...] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    action_names: tuple[Hashable, ...] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )
    extra_pairs: Array | None = None
    extra_probabilities: Array | None = None
    extra_next_states: Array | None = None
    extra_transition_rewards: Array | None = None
    extra_done: Array | None = None
    outcomes: Outcomes | None = None
    params: dict[str, Array] | None = None

    @classmethod
    def from_dense(
        cls,
        transitions: ArrayLike,
        rewards: ArrayLike | None = None,
        *,
        layout: Literal["sas", "ass"] = "sas",
        **common: Unpack[Common],
    ) -> "MDP":
        """A model from a full table of transition probabilities.

        Args:
            transitions: `[..., S, A, S]`. A row within 1e-4 of its sum is renormalised.
            rewards: `[..., S, A]` in either layout. A reward of -inf forbids the action.
            layout: "ass" if `transitions` and `transition_rewards` are `[..., A, S, S]`.
            **common: `transition_rewards`, `termination`, `terminal`, `allowed`, `initial`,
                `state_names` and `action_names`, as described on the class.
        """
        if layout not in ("sas", "ass"):
            raise ValueError(f"layout must be 'sas' or 'ass'; found {layout!r}")
        table = as_numbers("transitions", transitions)
        state_axis, other = (-3, "ass") if layout == "sas" else (-2, "sas")
        if table.ndim < 3 or table.shape[state_axis] != table.shape[-1]:
            fits_other = table.ndim >= 3 and table.shape[-1] in table.shape[-3:-1]
            raise ValueError(
                f"transitions must have shape [..., {', '.join(layout.upper())}]; found "
                f"{list(table.shape)}" + (f", which fits layout={other!r}" if fits_other else "")
            )
        if layout == "ass":
            transitions = table.swapaxes(-3, -2)
            if common.get("transition_rewards") is not None:
                paid = as_numbers("transition_rewards", common["transition_rewards"])
                common["transition_rewards"] = paid.swapaxes(-3, -2) if paid.ndim > 2 else paid
        elif not isinstance(transitions, Array):
            # Lists are converted only once. A JAX array goes on as it is, to be stored uncopied.
            transitions = table
        return cls(**model_fields(transitions, None, rewards, None, common, "transitions"))

    @classmethod
    def from_sparse(
        cls,
        next_states: ArrayLike,
        probabilities: ArrayLike,
        rewards: ArrayLike | None = None,
        *,
        done: ArrayLike | None = None,
        **common: Unpack[Common],
    ) -> "MDP":
        """A model from K outcomes for each state and action.

        Args:
            next_states: `[..., S, A, K]`. Repeated successors add up.
            probabilities: `[..., S, A, K]`. Pad a short row with probability 0.
            rewards: `[..., S, A]`. A reward of -inf forbids the action.
            done: `[..., S, A, K]`, outcomes that end the episode.
            **common: as in `from_dense`.
        """
        if next_states is None:
            raise ValueError("next_states must be an array; for a full table use MDP.from_dense")
        return cls(
            **model_fields(probabilities, next_states, rewards, done, common, "probabilities")
        )

    @classmethod
    def from_pairs(
        cls, states: ArrayLike, actions: ArrayLike, transitions: Any, rewards: ArrayLike
    ) -> "MDP":
        """A model from QuantEcon's state-action pair form. Pairs not listed are forbidden.

        Args:
            states: `[pairs]`.
            actions: `[pairs]`.
            transitions: `[pairs, S]`, dense or SciPy sparse. The model is of the same kind.
            rewards: `[pairs]`.
        """
        arrays = convert.from_pairs(states, actions, transitions, rewards)
        return cls(**listed_fields("transitions", **arrays))

    @classmethod
    def from_gymnasium(cls, env: Any) -> "MDP":
        """A sparse model from `env.unwrapped.P` and the environment's start distribution.

        Wrappers, time limits among them, are not imported.
        """
        return cls(**listed_fields("the probabilities of env.P", **convert.from_gymnasium(env)))

    @classmethod
    def from_function(
        cls,
        outcomes: Callable[[Any, Array, Array], tuple],
        num_states: int,
        num_actions: int,
        *,
        params: Any = None,
        initial: ArrayLike | None = None,
        tabulate: bool | None = None,
    ) -> "MDP":
        """A model whose rows a function computes, so that they need not all be held at once.

        Args:
            outcomes: `(params, state, action) -> (next_states, probabilities, rewards)`, each
                `[K]`, and optionally `done`. It is traced, and a new function compiles again. A
                reward of -inf forbids the action.
            num_states: S, static under `jit`.
            num_actions: A, static under `jit`.
            params: any pytree of arrays. New values do not compile again. For a batch of them, use
                `jax.vmap`.
            initial: `[..., S]`, the start distribution.
            tabulate: whether to store the rows as a sparse model. By default they are stored if
                S × A × K is at most 2^20.
        """
        return cls(**function_fields(outcomes, num_states, num_actions, params, initial, tabulate))

    @property
    def num_states(self) -> int:
        """S."""
        return self._sizes[0]

    @property
    def num_actions(self) -> int:
        """A."""
        return self._sizes[1]

    @property
    def num_outcomes(self) -> int:
        """K, which does not count extra rows."""
        return self._sizes[2]

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.outcomes.sizes if self.outcomes else self.probabilities.shape[-3:]

    @property
    def dtype(self) -> np.dtype:
        """The precision of its probabilities and rewards."""
        return self.outcomes.precision if self.outcomes else np.dtype(self.probabilities.dtype)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of all the arrays, broadcast together."""
        return common_batch(batch_shapes(self.arrays))

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that are present, by field name."""
        fields = {name: array for name in RANKS if (array := getattr(self, name)) is not None}
        return fields | (self.params or {})

    def _with_arrays(self, arrays: dict[str, Any]) -> "MDP":
        fields = {name: array for name, array in arrays.items() if name in RANKS}
        if self.params is not None:
            fields["params"] = {name: arrays.get(name, old) for name, old in self.params.items()}
        return dataclasses.replace(self, **fields)

    @property
    def vmap_axes(self) -> "MDP":
        """The `in_axes` that map over the first batch axis and leave shared arrays whole."""
        batch = self.batch_shape
        if not batch:
            raise ValueError("this MDP has no batch axis to map over")
        axes: dict[str, Any] = {}
        for name, shape in batch_shapes(self.arrays).items():
            axes[name] = 0 if len(shape) == len(batch) else None
            if axes[name] == 0 and shape[0] != batch[0]:
                raise ValueError(
                    f"the model's {name} has a batch axis of length 1, which vmap cannot stretch; "
                    "map over mdp[:], which drops it"
                )
        return self._with_arrays(axes)

    def __getitem__(self, index: Any) -> "MDP":
        """The members at a NumPy-style index into the batch axes."""
        batch = self.batch_shape
        if not batch:
            raise IndexError("this MDP has no batch axes to index")
        members = np.arange(math.prod(batch)).reshape(batch)
        traced = is_traced(index)
        chosen = (
            jnp.asarray(members).at[index].get(fill_value=-1, mode="fill")
            if traced
            else members[index]
        )
        fields: dict[str, Any] = {}
        for name, shape in batch_shapes(self.arrays).items():
            if shape:
                rows = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), batch).ravel()
                picked = (
                    jnp.asarray(rows)[chosen]
                    if traced
                    else distinct_rows(np.asarray(rows[chosen]), np.asarray(chosen))
                )
                fields[name] = self.arrays[name][namespace(picked).unravel_index(picked, shape)]
        if traced:
            fields["valid"] = fields.get("valid", self.valid is None or self.valid) & (chosen >= 0)
        return self._with_arrays(fields)

    def __iter__(self) -> Iterator["MDP"]:
        """The members along the first batch axis."""
        # Python's fallback on indexing would take a single model for an empty batch.
        if not self.batch_shape:
            raise TypeError("this MDP has no batch axis to iterate over")
        return (self[index] for index in range(self.batch_shape[0]))

    def tabulated(self) -> "MDP":
        """The same model with its rows stored, as a sparse model, if a function computes them."""
        if self.outcomes is None:
            return self
        fields = tabulated_fields(self.outcomes, self.params or {}, self.initial)
        if self.valid is not None:
            fields["valid"] = self.valid & fields.get("valid", True)
        return MDP(**fields)

    def to_dense(self) -> "MDP":
        """The same model with `probabilities` of shape `[..., S, A, S]`.

        Outcomes that end the episode move into `termination`, and the rewards of a sparse model's
        outcomes into `rewards` as their mean. Every expected value stays the same.
        """
        if self.next_states is None and self.outcomes is None:
            return self
        require_dense_room(self.arrays, self.num_states, self.num_actions, self.dtype)
        listed = self.tabulated()
        return dataclasses.replace(listed, **dense_fields(listed.arrays))

    def __repr__(self) -> str:
        if not all(hasattr(array, "shape") for array in self.arrays.values()) or not (
            self.outcomes or self.probabilities is not None
        ):
            return f"MDP({self.arrays})"
        kind = f"{self._sizes[2]} outcomes" + " from a function" * bool(self.outcomes)
        kind = kind if self.outcomes or self.next_states is not None else "dense"
        return (
            f"MDP({self.num_states} states, {self.num_actions} actions, {kind}, "
            f"batch_shape={self.batch_shape}, {self.dtype})"
        )
