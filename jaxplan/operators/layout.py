"""How many members of a batch to solve side by side."""

import dataclasses
import math
from typing import Any

from jaxplan.models.validate import RANKS
from jaxplan.operators.lanes import LONGEST_UNROLLED, on_cpu

_CACHED_ENTRIES = 2**15
_ACCELERATOR_ENTRIES = 2**27
_MOST_CPU_LANES = 512
_MOST_PRODUCT_LANES = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a batch is cut into chunks.

    Attributes:
        lanes: the most members in a chunk.
        work: roughly how many numbers a member handles, to tell whether threads would pay.
        shared: the arrays in which the members of a chunk must not differ.
    """

    lanes: int
    work: int
    shared: tuple[str, ...] = ()


def model_sizes(arrays: dict[str, Any]) -> tuple[int, int, int]:
    """S, A and K of a model whose `arrays` have batch axes first."""
    if "outcomes" in arrays:
        return arrays["outcomes"].sizes
    return arrays["probabilities"].shape[-RANKS["probabilities"] :]


def choose_layout(arrays: dict[str, Any], members: int, products: bool) -> Layout:
    """The layout for a model's `arrays`.

    On a CPU, members go one at a time, so that none waits for another, unless they are so small
    that only a row of them fills a vector register. An accelerator takes as many as fit.
    Keep LAPACK's work to one lane on a CPU: its batched calls can deadlock when threads make them.

    Args:
        arrays: with batch axes first.
        members: the size of the batch.
        products: whether the kernel can serve lanes that share a dense table, as a `Matrix`.
    """
    states, actions, outcomes = model_sizes(arrays)
    entries = states * actions * outcomes
    if "outcomes" in arrays:
        # One member at a time, whose chunks of states already fill the machine.
        return Layout(1, 0)
    if "extra_pairs" in arrays:
        return Layout(1, entries)
    if states <= LONGEST_UNROLLED and on_cpu():
        return Layout(max(1, min(_MOST_CPU_LANES, _CACHED_ENTRIES // entries)), entries)
    tables = math.prod(arrays["probabilities"].shape[:-3])
    if "next_states" not in arrays and states > LONGEST_UNROLLED and tables < members:
        if not products:
            return Layout(1, entries)
        # Rewards that depend on the outcome are as large as the table while they are summed.
        paid = ("transition_rewards", "rewards") if "transition_rewards" in arrays else ()
        shared = ("probabilities", *paid)
        fitting = max(1, _ACCELERATOR_ENTRIES // (8 * states * actions))
        return Layout(_MOST_PRODUCT_LANES if on_cpu() else fitting, entries, shared)
    fitting = max(1, _ACCELERATOR_ENTRIES // (2 * entries + 32 * states))
    return Layout(1 if on_cpu() else fitting, entries)
