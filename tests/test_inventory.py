import math

import jax
import numpy as np
import pytest

import jaxplan
from jaxplan.examples import inventory

COSTS = {"price": 6.0, "unit_cost": 1.5, "order_cost": 3.0, "shortage_cost": 0.7}


def by_enumeration(demand, holding_cost, capacity):
    """The table and rewards, from every demand that has any weight."""
    size = capacity + 1
    table, rewards = np.zeros((size, size, size)), np.zeros((size, size))
    for wanted in range(int(demand + 12 * demand**0.5 + 40)):
        chance = float(wanted == 0)
        if demand:
            chance = math.exp(wanted * math.log(demand) - demand - math.lgamma(wanted + 1))
        for stock in range(size):
            for order in range(size - stock):
                sold = min(wanted, stock + order)
                left = stock + order - sold
                table[stock, order, left] += chance
                rewards[stock, order] += chance * (
                    COSTS["price"] * sold
                    - holding_cost * left
                    - COSTS["shortage_cost"] * (wanted - sold)
                    - COSTS["unit_cost"] * order
                    - COSTS["order_cost"] * (order > 0)
                )
    return table, rewards


@pytest.mark.parametrize("traced", [False, True], ids=["concrete", "traced"])
def test_the_model_is_as_described(precision, traced):
    demands, holding_costs = np.array([0, 1e-3, 2.5, 30, 2000]), np.array([0.0, 0.8])

    def build(demand, holding_cost):
        return inventory(demand, holding_cost, capacity=6, **COSTS)

    mdp = (jax.jit(build) if traced else build)(demands[:, None], holding_costs)
    assert mdp.probabilities.shape == (5, 1, 7, 7, 7)
    assert mdp.probabilities.dtype == mdp.rewards.dtype == precision
    assert mdp.valid is None or mdp.valid.all()
    allowed = np.add.outer(range(7), range(7)) <= 6
    assert (np.asarray(mdp.allowed) == allowed).all()
    tolerance = 2e-5 if precision == np.float32 else 1e-10
    for i, j in np.ndindex(5, 2):
        table, rewards = by_enumeration(demands[i], holding_costs[j], 6)
        found = np.asarray(mdp.probabilities)[i, 0]
        np.testing.assert_allclose(found[allowed], table[allowed], rtol=tolerance, atol=1e-30)
        found = np.asarray(mdp.rewards)[i, j]
        np.testing.assert_allclose(found[allowed], rewards[allowed], tolerance, tolerance)


def test_a_large_demand_is_valid_in_float32():
    assert jax.jit(lambda demand: inventory(demand, capacity=150).valid)(120.0)


def test_a_bad_traced_parameter_flags_only_its_member():
    valid = jax.jit(lambda *costs: inventory(*costs, capacity=2).valid)
    found = valid(np.array([1, -1, np.nan, np.inf, 1]), np.array([1, 1, 1, 1, np.nan]))
    assert found.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"demand": [1, -2]}, "demand must not be negative; found -2.0 at member 1"),
        ({"price": np.inf}, "price must be finite"),
        ({"capacity": 0}, "capacity must be a positive integer"),
        ({"capacity": 10**6}, "capacity must be at most 500"),
        ({"demand": [1, 2], "price": [1, 2, 3]}, r"demand \[2\], price \[3\]"),
    ],
)
def test_bad_parameters(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxplan.examples.inventory(**arguments)
