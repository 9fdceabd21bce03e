"""Rust's bus-engine model: recover a manager's costs from the choices that were made.

Each month a manager keeps a bus's engine or replaces it. Keeping it costs more with every band of
mileage, and replacing it costs a fixed sum and resets the mileage. Shocks that only the manager
sees make the choice a logit, which is `soft_solve` at temperature 1. The discount is 0.9999.

This simulates 2,000 buses for 10 years, finds the two costs by maximum likelihood with optax's
L-BFGS, and takes their standard errors from the Hessian. It checks those against the outer product
of the scores, which estimates the same information from first derivatives alone.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import Figure, run

import jaxplan

BANDS, DISCOUNT, BUSES, MONTHS = 90, 0.9999, 2000, 120
# The chance of driving 0, 1 or 2 bands further in a month.
DRIVEN = np.array([0.39, 0.6, 0.01])
# To replace an engine, and to run one for a month per 1,000 bands on its clock.
TRUE_COSTS = np.array([10.0, 2.3])


def garage(costs: jax.Array) -> jaxplan.MDP:
    mileage = np.stack([np.arange(BANDS), np.zeros(BANDS, int)], 1)  # after keeping, or replacing
    next_band = np.minimum(mileage[..., None] + np.arange(3), BANDS - 1)
    transitions = np.einsum("sakt,k->sat", np.eye(BANDS)[next_band], DRIVEN)
    return jaxplan.MDP.from_dense(
        transitions, -costs[0] * np.array([0, 1]) - costs[1] * mileage / 1000
    )


def log_chances(costs: jax.Array) -> jax.Array:
    return jaxplan.soft_solve(garage(costs), DISCOUNT, 1.0, rtol=1e-10).log_policy


def simulate(key: jax.Array) -> np.ndarray:
    """How often each choice was made in each band."""
    policy = np.exp(log_chances(TRUE_COSTS))
    keys = jax.random.split(key, BUSES)
    months = jaxplan.rollout(keys, garage(TRUE_COSTS), policy, 0, horizon=MONTHS)
    counts = np.zeros((BANDS, 2))
    np.add.at(counts, (np.asarray(months.states)[:, :MONTHS], np.asarray(months.actions)), 1)
    return counts


def estimate(counts: np.ndarray) -> jax.Array:
    def loss(costs: jax.Array) -> jax.Array:
        return -(counts * log_chances(costs)).sum() / counts.sum()

    optimiser = optax.lbfgs()

    @jax.jit
    def step(costs: jax.Array, state: optax.OptState, value: jax.Array, grad: jax.Array) -> tuple:
        updates, state = optimiser.update(grad, state, costs, value=value, grad=grad, value_fn=loss)
        # The line search has already found the next value and gradient.
        found = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
        return optax.apply_updates(costs, updates), state, *found

    costs = jnp.array([5.0, 1.0])
    state = jax.tree.map(np.asarray, optimiser.init(costs))
    value, grad = jax.value_and_grad(loss)(costs)
    for _ in range(100):
        costs, state, value, grad = step(costs, state, value, grad)
        if abs(grad).max() < 1e-8:
            return costs
    raise RuntimeError("L-BFGS did not converge")


def figures() -> Iterator[Figure]:
    counts = simulate(jax.random.key(0))
    costs = estimate(counts)
    information = -jax.hessian(lambda costs: (counts * log_chances(costs)).sum())(costs)
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    print(f"{counts[:, 1].sum():,.0f} replacements in {counts.sum():,.0f} months")
    for name, *row in zip(("replacing", "running"), costs, errors, TRUE_COSTS, strict=True):
        print("Cost of {}: {:.3f} with standard error {:.3f}; truly {}".format(name, *row))

    near = abs(np.asarray(costs) - TRUE_COSTS) < 3 * errors
    yield Figure("each cost is within 3 standard errors", near, (True, True))
    scores = np.asarray(jax.jacfwd(log_chances)(costs))
    outer = np.einsum("sa,sai,saj->ij", counts, scores, scores)
    ratios = np.sqrt(np.diag(np.linalg.inv(outer))) / errors
    yield Figure("the scores' errors agree to 15%", abs(ratios - 1) < 0.15, (True, True))


if __name__ == "__main__":
    run(figures)
