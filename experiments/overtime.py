"""Does overtime pay?

A day is good or bad. Overtime earns 3 on a good day and 1 on a bad one; leaving on time earns 2 and
0.5. But tomorrow is good with probability only 0.3 and 0.1 after overtime, against 0.9 and 0.6. The
discount is 0.9. Policy iteration from always working overtime switches both days at once, and a
second evaluation confirms it.
"""

from collections.abc import Iterator

import numpy as np
from comparison import Figure, action_names, run

import jaxplan

DISCOUNT = 0.9
OVERTIME, ON_TIME = range(2)


def figures() -> Iterator[Figure]:
    mdp = jaxplan.examples.overtime()
    always_overtime = np.array([OVERTIME, OVERTIME])
    solution = jaxplan.policy_iteration(mdp, DISCOUNT, initial_policy=always_overtime, record=2)
    solution.check()
    values = np.asarray(solution.history)
    first, second = jaxplan.q_values(mdp, values, DISCOUNT)
    yield Figure("always overtime: good day, bad day", values[0], (14.63, 12.20), 2)
    yield Figure("its action values of on time", first[:, ON_TIME], (14.95, 12.79), 2)
    yield Figure("always on time: good day, bad day", values[1], (18.15, 16.10), 2)
    yield Figure("its action values of overtime", second[:, OVERTIME], (18.04, 15.67), 2)
    yield Figure("best policy", action_names(mdp, solution.policy), "on time-on time")
    yield Figure("evaluations", solution.iterations, 2)


if __name__ == "__main__":
    run(figures)
