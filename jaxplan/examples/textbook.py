"""Models small enough to solve by hand."""

import numpy as np
from jax.typing import ArrayLike

from jaxplan.examples import parameters
from jaxplan.models.mdp import MDP


def taxi(quit_probability: ArrayLike = 0.0) -> MDP:
    """A driver in one of three zones cruises for the next fare or waits at a stand.

    Args:
        quit_probability: `[...]`, the chance of ending the day after each fare.
    """
    quits = parameters.probability("quit_probability", quit_probability)[..., None, None]
    next_zone = np.array(
        [
            [[0.6, 0.3, 0.1], [0.1, 0.2, 0.7]],
            [[0.3, 0.6, 0.1], [0.4, 0.2, 0.4]],
            [[0.2, 0.2, 0.6], [0.7, 0.3, 0.0]],
        ]
    )
    return MDP.from_dense(
        (1 - quits[..., None]) * next_zone,
        np.array([[5.5, 6.8], [4.5, 3.8], [5.6, 6.8]]),
        termination=quits,
        state_names=("station", "market", "campus"),
        action_names=("cruise", "stand"),
    )


def bakery(return_probability: ArrayLike = 0.3) -> MDP:
    """What a customer spends each month until leaving for good. There is one action.

    Args:
        return_probability: `[...]`, at most 0.5: the chance that a lapsed customer is a regular
            again next month. Half of the lapsed stay so, and the rest leave.
    """
    returns = parameters.probability("return_probability", return_probability, at_most=0.5)
    returning = returns[..., None, None] * np.array([[0.0], [1.0]])
    others = np.array([[[0.8, 0.1]], [[0.0, 0.5]]])
    return MDP.from_dense(
        others + returning[..., None] * np.array([1.0, 0.0]),
        np.array([[3.0], [1.0]]),
        termination=np.array([[0.1], [0.5]]) - returning,
        state_names=("regular", "lapsed"),
        action_names=("serve",),
    )


def overtime() -> MDP:
    """Overtime earns more today than leaving on time, but makes a bad day likelier tomorrow."""
    good_next_day = np.array([[0.3, 0.9], [0.1, 0.6]])
    return MDP.from_dense(
        np.stack([good_next_day, 1 - good_next_day], -1),
        np.array([[3.0, 2.0], [1.0, 0.5]]),
        state_names=("good", "bad"),
        action_names=("overtime", "on time"),
    )
