"""What is a taxi driver's habit worth?

In each of three zones (station, market, campus) the driver cruises for the next fare or waits at a
stand. After each fare the driver quits for the day with probability 0.1, and nothing is discounted.
This evaluates both habits, and counts where a day that starts at the market is spent.

A driver who never quits has no finite total: it grows with the number of fares. Discounting that
driver's fares by 0.9 gives the same equations as quitting with probability 0.1.
"""

from collections.abc import Iterator

import numpy as np
from comparison import Figure, run

import jaxplan

STATION, MARKET, CAMPUS = range(3)
ALWAYS_CRUISE, ALWAYS_STAND = np.array([0, 0, 0]), np.array([1, 1, 1])


def figures() -> Iterator[Figure]:
    quitting = jaxplan.examples.taxi(quit_probability=0.1)
    stand = jaxplan.evaluate_policy(quitting, ALWAYS_STAND, 1.0)
    cruise = jaxplan.evaluate_policy(quitting, ALWAYS_CRUISE, 1.0)
    yield Figure("always stand", stand.values, (61.65, 58.70, 61.49), 2)
    yield Figure("always cruise", cruise.values, (51.67, 50.30, 52.07), 2)

    visits = jaxplan.expected_visits(quitting, ALWAYS_STAND, 1.0, start=MARKET)
    yield Figure("always stand: visits from the market", visits, (3.547, 3.102, 3.351), 3)
    yield Figure("always stand: fares in a day", visits.sum(), 10, 3)

    tireless = jaxplan.examples.taxi(quit_probability=0.0)
    endless = jaxplan.evaluate_policy(tireless, ALWAYS_CRUISE, 1.0)
    yield Figure("cruising for ever", endless.values, (np.inf,) * 3)
    yield Figure("cruising for ever: status", jaxplan.Status(int(endless.status)).name, "UNBOUNDED")

    horizon = 1000
    by_step = jaxplan.backward_induction(tireless, horizon, policy=ALWAYS_CRUISE).values
    for fares, expected in [(10, 51.7), (100, 512.5), (1000, 5120.5)]:
        total = by_step[horizon - fares, STATION]
        yield Figure(f"cruising for {fares:,} fares from the station", total, expected, 1)

    discounted = jaxplan.evaluate_policy(tireless, ALWAYS_CRUISE, 0.9)
    yield Figure("cruising for ever at discount 0.9", discounted.values, (51.67, 50.30, 52.07), 2)


if __name__ == "__main__":
    run(figures)
