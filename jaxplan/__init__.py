"""Batched, certified planning for finite Markov decision processes."""

from jaxplan import examples, plot
from jaxplan.background.agent import Agent
from jaxplan.background.dyna import dyna_q, dyna_q_plus, prioritized_sweeping
from jaxplan.background.q_planning import q_planning
from jaxplan.background.records import Run, RunState
from jaxplan.background.rtdp import rtdp
from jaxplan.decision.heuristic_search import heuristic_search
from jaxplan.decision.mcts import mcts
from jaxplan.decision.records import Decision, Estimate, Trajectory
from jaxplan.decision.rollout_planner import rollout_planner
from jaxplan.decision.rollouts import estimate_q_values, estimate_value, rollout
from jaxplan.error_rates.exact import exact_error_rate
from jaxplan.error_rates.needed import rollouts_needed
from jaxplan.error_rates.normal import normal_error_rate
from jaxplan.error_rates.planner import planner_error_rate
from jaxplan.error_rates.simulate import simulate_error_rate
from jaxplan.error_rates.tally import ErrorRate
from jaxplan.exact.average.solver import AverageRewardSolution, solve_average_reward
from jaxplan.exact.average.stationary import stationary_distribution
from jaxplan.exact.finite_horizon import backward_induction
from jaxplan.exact.one_step import bellman_residual, greedy_policy, q_values
from jaxplan.exact.soft import SoftSolution, soft_solve
from jaxplan.exact.solution import FiniteHorizonSolution, Solution
from jaxplan.exact.solvers import (
    evaluate_policy,
    modified_policy_iteration,
    policy_iteration,
    solve,
    value_iteration,
)
from jaxplan.exact.variance import return_variance
from jaxplan.exact.visits import expected_visits
from jaxplan.host.csv_model import read_csv
from jaxplan.host.files.netcdf import load, save
from jaxplan.host.sweeps.sweep import sweep
from jaxplan.models.mdp import MDP
from jaxplan.models.simulator import Simulator
from jaxplan.models.stack import stack
from jaxplan.models.status import Status

__all__ = [
    "MDP",
    "Agent",
    "AverageRewardSolution",
    "Decision",
    "ErrorRate",
    "Estimate",
    "FiniteHorizonSolution",
    "Run",
    "RunState",
    "Simulator",
    "SoftSolution",
    "Solution",
    "Status",
    "Trajectory",
    "backward_induction",
    "bellman_residual",
    "dyna_q",
    "dyna_q_plus",
    "estimate_q_values",
    "estimate_value",
    "evaluate_policy",
    "exact_error_rate",
    "examples",
    "expected_visits",
    "greedy_policy",
    "heuristic_search",
    "load",
    "mcts",
    "modified_policy_iteration",
    "normal_error_rate",
    "planner_error_rate",
    "plot",
    "policy_iteration",
    "prioritized_sweeping",
    "q_planning",
    "q_values",
    "read_csv",
    "return_variance",
    "rollout",
    "rollout_planner",
    "rollouts_needed",
    "rtdp",
    "save",
    "simulate_error_rate",
    "soft_solve",
    "solve",
    "solve_average_reward",
    "stack",
    "stationary_distribution",
    "sweep",
    "value_iteration",
]
