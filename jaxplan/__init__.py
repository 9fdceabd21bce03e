"""Batched, certified planning for finite Markov decision processes."""

from jaxplan import examples
from jaxplan.exact.finite_horizon import backward_induction
from jaxplan.exact.one_step import bellman_residual, greedy_policy, q_values
from jaxplan.exact.solution import FiniteHorizonSolution, Solution
from jaxplan.exact.solvers import (
    evaluate_policy,
    modified_policy_iteration,
    policy_iteration,
    solve,
    value_iteration,
)
from jaxplan.exact.visits import expected_visits
from jaxplan.host.csv_model import read_csv
from jaxplan.models.mdp import MDP
from jaxplan.models.stack import stack
from jaxplan.models.status import Status

__all__ = [
    "MDP",
    "FiniteHorizonSolution",
    "Solution",
    "Status",
    "backward_induction",
    "bellman_residual",
    "evaluate_policy",
    "examples",
    "expected_visits",
    "greedy_policy",
    "modified_policy_iteration",
    "policy_iteration",
    "q_values",
    "read_csv",
    "solve",
    "stack",
    "value_iteration",
]
