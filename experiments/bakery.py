"""What is a bakery's customer worth?

A regular spends 3 a month, stays regular with probability 0.8, lapses with 0.1 and leaves for good
with 0.1. A lapsed customer spends 1, returns with 0.3, stays lapsed with 0.5 and leaves with 0.2.
Nothing is discounted. This finds the lifetime value of each, and again if those who would have
returned leave instead. The two models are one batch.
"""

from collections.abc import Iterator

import numpy as np
from comparison import Figure, run

import jaxplan


def figures() -> Iterator[Figure]:
    bakeries = jaxplan.examples.bakery(return_probability=np.array([0.3, 0.0]))
    returning, leaving = jaxplan.evaluate_policy(bakeries, np.array([0, 0]), 1.0).values
    yield Figure("regular, lapsed", returning, (22.86, 15.71), 2)
    yield Figure("regular, lapsed if none return", leaving, (16, 2), 2)


if __name__ == "__main__":
    run(figures)
