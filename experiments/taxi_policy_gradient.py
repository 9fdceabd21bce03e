"""Exact policy-gradient ascent on the three-zone taxi reaches policy iteration's answer.

The driver never quits, and the discount is 0.95. The policy is a softmax of one logit for each zone
and action, and starts out cruising 9 times in 10. `jax.grad` passes through `evaluate_policy`, so
there is no sampling noise: the gradient is visits times chance times advantage, as the policy
gradient theorem says.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import Figure, action_names, run

import jaxplan

DISCOUNT, STEPS = 0.95, 200


def mean_value(logits: jax.Array, taxi: jaxplan.MDP) -> tuple[jax.Array, jax.Array]:
    values = jaxplan.evaluate_policy(taxi, jax.nn.softmax(logits), DISCOUNT).values
    return values.mean(), values


def by_the_theorem(taxi: jaxplan.MDP, policy: np.ndarray, values: jax.Array) -> jax.Array:
    visits = jaxplan.expected_visits(taxi, policy, DISCOUNT, start=np.full(3, 1 / 3))
    return visits[:, None] * policy * (jaxplan.q_values(taxi, values, DISCOUNT) - values[:, None])


def figures() -> Iterator[Figure]:
    taxi, first_policy = jaxplan.examples.taxi(), np.tile([0.9, 0.1], (3, 1))
    # Gradients fade as the policy hardens, so Adam must forget the early ones quickly.
    optimiser = optax.chain(optax.scale(-1), optax.adam(0.2, b2=0.9))

    def step(carry: tuple, _: None) -> tuple:
        logits, state = carry
        gradient, values = jax.grad(mean_value, has_aux=True)(logits, taxi)
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(logits, updates), state), (gradient, values)

    logits = jnp.log(first_policy)
    (logits, _), (gradients, values) = jax.lax.scan(
        step, (logits, optimiser.init(logits)), length=STEPS
    )
    expected = by_the_theorem(taxi, first_policy, values[0])
    yield Figure("first gradient, for standing", gradients[0, :, 1], expected[:, 1], 4)
    best = jaxplan.policy_iteration(taxi, DISCOUNT)
    yield Figure("policy", action_names(taxi, logits.argmax(1)), action_names(taxi, best.policy))
    yield Figure("values", values[-1], (122.54, 119.59, 122.37), 2)
    yield Figure("short of policy iteration's by", abs(best.values - values[-1]).max(), 0, 3)


if __name__ == "__main__":
    run(figures)
