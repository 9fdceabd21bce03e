"""Stock control under Poisson demand."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.models.checks import Checks, common_batch
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import is_traced, namespace

_LARGEST_CAPACITY = 500


def inventory(
    demand: ArrayLike = 4.0,
    holding_cost: ArrayLike = 0.5,
    *,
    capacity: int = 20,
    price: ArrayLike = 5.0,
    unit_cost: ArrayLike = 2.0,
    order_cost: ArrayLike = 4.0,
    shortage_cost: ArrayLike = 0.0,
) -> MDP:
    """A shop orders each morning, receives the goods at once, and then meets the day's demand.

    The state is the stock before ordering, and the action is the number of units ordered. Demand
    that the stock cannot meet is lost. The reward is the day's expected profit.

    Args:
        demand: `[...]`, the mean of the Poisson demand. It alone changes the transitions.
        holding_cost: `[...]`, for each unit left in the evening.
        capacity: the most units in stock, at most 500. An order that would pass it is forbidden.
        price: `[...]`, earned for each unit sold.
        unit_cost: `[...]`, for each unit ordered.
        order_cost: `[...]`, for placing an order of any size.
        shortage_cost: `[...]`, for each unit of demand that is lost.
    """
    if (capacity := parameters.size("capacity", capacity)) > _LARGEST_CAPACITY:
        raise ValueError(
            f"capacity must be at most {_LARGEST_CAPACITY}, since the table has (capacity + 1)^3 "
            f"entries; found {capacity}"
        )
    given = {
        "holding_cost": holding_cost,
        "price": price,
        "unit_cost": unit_cost,
        "order_cost": order_cost,
        "shortage_cost": shortage_cost,
    }
    mean = parameters.finite("demand", demand)
    Checks().require(mean >= 0, "demand must not be negative", found=mean)
    money = {name: parameters.finite(name, value) for name, value in given.items()}
    common_batch({"demand": mean.shape} | {name: array.shape for name, array in money.items()})
    money = {name: array[..., None, None] for name, array in money.items()}

    units = np.arange(capacity + 1)
    exactly, at_least = _poisson(mean, capacity)
    xp = namespace(exactly)
    # Row y holds the chances of each evening stock, from y units after the delivery.
    sold = units[:, None] - units
    evening = xp.where(sold >= 0, exactly[..., np.maximum(sold, 0)], 0)
    evening = xp.where(units == 0, at_least[..., None], evening)
    sales = xp.where(units > 0, at_least, 0).cumsum(-1)
    left = (evening * units.astype(evening.dtype)).sum(-1)
    lost = xp.maximum(mean[..., None] - sales, 0)

    stocked = units[:, None] + units
    level, ordered = np.minimum(stocked, capacity), units.astype(mean.dtype)
    rewards = (
        money["price"] * sales[..., level]
        - money["holding_cost"] * left[..., level]
        - money["shortage_cost"] * lost[..., level]
        - money["unit_cost"] * ordered
        - money["order_cost"] * np.sign(ordered)
    )
    table = evening.astype(mean.dtype)[..., level, :]
    return MDP.from_dense(table, rewards, allowed=stocked <= capacity)


def _poisson(mean: Any, most: int) -> tuple[Any, Any]:
    """The chances `[..., most + 1]` of exactly and of at least each count, up to `most`.

    The last count takes in the whole tail. A traced `mean` that is negative gives NaN.
    """
    if is_traced(mean):
        from jax.scipy import special
    else:
        from scipy import special  # type: ignore[no-redef]

        mean = mean.astype(np.float64)
    xp, mean = namespace(mean), mean[..., None]
    counts = np.arange(most, dtype=mean.dtype)
    head = xp.exp(special.xlogy(counts, mean) - mean - special.gammaln(counts + 1))
    exactly = xp.concatenate([head, special.gammainc(counts[-1] + 1, mean)], -1)
    exactly = xp.where(mean >= 0, exactly / exactly.sum(-1, keepdims=True), np.nan)
    # Summing from the far end keeps the digits of a small tail, which 1 - sum would lose.
    return exactly, exactly[..., ::-1].cumsum(-1)[..., ::-1]
