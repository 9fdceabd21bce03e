"""Ready-made models.

Numeric parameters are batch axes, and may be traced: `taxi([0.0, 0.1])` is a batch of two.
"""

from collections.abc import Callable

from jaxplan.examples.grids import DYNA_MAZE, gridworld
from jaxplan.examples.inventories import inventory
from jaxplan.examples.mazes import BLOCKING_MAZE, SHORTCUT_MAZE, random_maze, scaled_maze
from jaxplan.examples.racing import RIGHT_TURN, racetrack
from jaxplan.examples.random_models import branching_task, random_mdp
from jaxplan.examples.textbook import bakery, overtime, taxi
from jaxplan.examples.tokens import token_tree
from jaxplan.models.mdp import MDP

# The examples that need no argument, as the command line names them.
BY_NAME: dict[str, Callable[[], MDP]] = {
    build.__name__: build for build in (taxi, bakery, overtime, gridworld, inventory, racetrack)
}

__all__ = [
    "BLOCKING_MAZE",
    "BY_NAME",
    "DYNA_MAZE",
    "RIGHT_TURN",
    "SHORTCUT_MAZE",
    "bakery",
    "branching_task",
    "gridworld",
    "inventory",
    "overtime",
    "racetrack",
    "random_maze",
    "random_mdp",
    "scaled_maze",
    "taxi",
    "token_tree",
]
