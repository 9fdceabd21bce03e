"""Batched, certified planning for finite Markov decision processes."""

from jaxplan import examples
from jaxplan.host.csv_model import read_csv
from jaxplan.models.mdp import MDP
from jaxplan.models.stack import stack

__all__ = ["MDP", "examples", "read_csv", "stack"]
