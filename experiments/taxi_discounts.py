"""How patient must the taxi driver be to wait at the market's stand?

Waiting there pays less than cruising, but leads to the better zones. This solves the taxi that
never quits under 1,000 discounts in one call, and under 1,000 more between the two where the best
policy changes.
"""

from collections.abc import Iterator

import numpy as np
from comparison import Figure, action_names, run

import jaxplan


def best_policies(mdp: jaxplan.MDP, discounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best policy at each discount, and the positions after which it changes."""
    # Near the change the two policies are worth so nearly the same that the default accepts either.
    solution = jaxplan.solve(mdp, discounts, rtol=1e-10)
    solution.check()
    policies = np.asarray(solution.policy)
    return policies, np.flatnonzero(np.diff(policies, axis=0).any(-1))


def figures() -> Iterator[Figure]:
    taxi = jaxplan.examples.taxi()
    coarse = np.linspace(0, 0.999, 1000)
    policies, changes = best_policies(taxi, coarse)
    yield Figure("changes of policy from 0 to 0.999", len(changes), 1)
    yield Figure("best policy below", action_names(taxi, policies[0]), "stand-cruise-stand")
    yield Figure("best policy above", action_names(taxi, policies[-1]), "stand-stand-stand")
    for change in changes:
        fine = np.linspace(coarse[change], coarse[change + 1], 1000)
        _, (last_before, *_) = best_policies(taxi, fine)
        yield Figure("discount at the change", fine[last_before], 0.607, 3)


if __name__ == "__main__":
    run(figures)
