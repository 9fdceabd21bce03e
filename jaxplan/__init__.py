"""Batched, certified planning for finite Markov decision processes."""

from jaxplan.models.mdp import MDP
from jaxplan.models.stack import stack

__all__ = ["MDP", "stack"]
