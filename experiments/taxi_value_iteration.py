"""Value iteration finds the best policy long before it finds the values.

The three-zone taxi never quits, and the discount is 0.95. Starting from zeros, the policy that is
greedy for the first iterate is already the best one. The values close in by only a factor of the
discount each step.
"""

from collections.abc import Iterator

import numpy as np
from comparison import Figure, action_names, run

import jaxplan

DISCOUNT = 0.95
NUM_STEPS = 300


def figures() -> Iterator[Figure]:
    taxi = jaxplan.examples.taxi()
    solution = jaxplan.value_iteration(taxi, DISCOUNT, rtol=1e-12, record=NUM_STEPS)
    solution.check()
    yield Figure("best values", solution.values, (122.54, 119.59, 122.37), 2)

    # Row n is greedy for the values after n steps, and makes the next iterate.
    first, *later = (action_names(taxi, policy) for policy in np.asarray(solution.policy_history))
    yield Figure("greedy for zeros", first, "stand-cruise-stand")
    yield Figure("greedy from step 1 on", sorted(set(later)), ["stand-stand-stand"])

    errors = np.abs(np.asarray(solution.history) - np.asarray(solution.values)).max(-1)
    yield Figure("steps to come within 0.001", 1 + np.sum(errors > 0.001), 229)
    shrinkage = errors[1:] / errors[:-1]
    yield Figure("error ratio at steps 10, 100, 200", shrinkage[[8, 98, 198]], (DISCOUNT,) * 3, 3)


if __name__ == "__main__":
    run(figures)
