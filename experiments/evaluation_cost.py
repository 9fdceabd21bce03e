"""When is an exact evaluation worth its cost?

Solving for a policy's values takes about S^3 / 3 multiplications, and one sweep of value iteration
A * S^2. So with 1,000 states and 2 actions an evaluation should cost 167 sweeps. But the two use
the cache and the cores differently, so the count is only a guide.

This times value iteration, policy iteration and modified policy iteration, which lies between the
two, on a queue stored as a dense table. It prints what an evaluation really costs, and the discount
from which policy iteration beats value iteration. The times depend on the machine.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from comparison import Figure, print_table, run

import jaxplan

NUM_ACTIONS = 2
DISCOUNTS = (0.1, 0.5, 0.8, 0.9, 0.95, 0.99, 0.995, 0.999, 0.9999)
METHODS: dict[str, Callable[..., jaxplan.Solution]] = {
    "value iteration": jaxplan.value_iteration,
    "modified, 5 sweeps": functools.partial(jaxplan.modified_policy_iteration, sweeps=5),
    "modified, 50 sweeps": functools.partial(jaxplan.modified_policy_iteration, sweeps=50),
    "policy iteration": jaxplan.policy_iteration,
}


@dataclasses.dataclass(frozen=True)
class Timing:
    solution: jaxplan.Solution
    seconds: float

    @property
    def iterations(self) -> int:
        return int(self.solution.iterations)


def queue(num_states: int) -> jaxplan.MDP:
    """Serve slowly for free or quickly for 1, while each waiting customer costs 0.1 a step.

    The length moves by one at most. Were the next state drawn from all states, value iteration's
    stopping rule would end it in a few sweeps at any discount.
    """
    lengths = np.arange(num_states)
    arrival, service = 0.35, np.array([0.3, 0.6])
    transitions = np.zeros((num_states, NUM_ACTIONS, num_states))
    transitions[lengths, :, np.minimum(lengths + 1, num_states - 1)] += arrival
    transitions[lengths, :, np.maximum(lengths - 1, 0)] += service
    transitions[lengths, :, lengths] += 1 - arrival - service
    return jaxplan.MDP.from_dense(transitions, -0.1 * lengths[:, None] - np.array([0, 1]))


def sweeps_per_evaluation(num_states: int, num_actions: int) -> float:
    """The ratio of their multiplications."""
    return (num_states**3 / 3) / (num_actions * num_states**2)


def measure(call: Callable[[], jaxplan.Solution], repeats: int) -> Timing:
    """The fastest of `repeats` calls, after one that compiles."""
    solution = call()
    solution.check()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return Timing(solution, min(seconds))


def print_timings(timings: dict[float, dict[str, Timing]], num_states: int) -> None:
    print(f"Milliseconds (iterations) for {num_states:,} states and {NUM_ACTIONS} actions")
    rows = [["discount", *METHODS]]
    for discount, row in timings.items():
        cells = [f"{1000 * each.seconds:.1f} ({each.iterations})" for each in row.values()]
        rows.append([str(discount), *cells])
    print_table(rows)

    # The longest runs spread the cost of the call itself over the most iterations.
    longest = timings[max(timings)]
    sweep, evaluation = (
        longest[method].seconds / longest[method].iterations
        for method in ("value iteration", "policy iteration")
    )
    print(
        f"\nOne evaluation takes as long as {evaluation / sweep:.0f} sweeps; "
        f"counting multiplications gives {sweeps_per_evaluation(num_states, NUM_ACTIONS):.0f}."
    )
    wins = [
        str(discount)
        for discount, row in timings.items()
        if row["policy iteration"].seconds < row["value iteration"].seconds
    ]
    print(f"Discounts where policy iteration beats value iteration: {', '.join(wins) or 'none'}.\n")


def agree(first: jaxplan.Solution, second: jaxplan.Solution) -> bool:
    """Whether two answers are as close as their bounds promise."""
    return bool(abs(first.values - second.values).max() <= first.error_bound + second.error_bound)


def figures(num_states: int, repeats: int) -> Iterator[Figure]:
    mdp = queue(num_states)
    timings = {
        discount: {
            name: measure(functools.partial(method, mdp, discount), repeats)
            for name, method in METHODS.items()
        }
        for discount in DISCOUNTS
    }
    print_timings(timings, num_states)

    counted = sweeps_per_evaluation(1000, NUM_ACTIONS)
    yield Figure("sweeps per evaluation at 1,000 states, by count", counted, 167, 0)
    apart = sum(
        not agree(each.solution, row["policy iteration"].solution)
        for row in timings.values()
        for each in row.values()
    )
    yield Figure("answers further apart than their bounds", apart, 0)
    counts = [each.iterations for each in timings[max(DISCOUNTS)].values()]
    falling = counts == sorted(counts, reverse=True)
    yield Figure(f"fuller evaluation, fewer iterations at {max(DISCOUNTS)}", falling, True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--states", type=positive, default=1000, help="default: %(default)s")
    parser.add_argument("--repeats", type=positive, default=3, help="default: %(default)s")
    options = parser.parse_args()
    run(lambda: figures(options.states, options.repeats))
