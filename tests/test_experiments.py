import importlib
import runpy
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "experiments"

# Each script's arguments, and how many figures it checks.
SCRIPTS = {
    "bakery.py": ([], 2),
    "evaluation_cost.py": (["--states", "40", "--repeats", "1"], 3),
    "changing_mazes.py": (["--runs", "40"], 4),
    "dyna_maze.py": (["--runs", "100"], 4),
    "q_planning.py": (["--updates", "524288", "--runs", "3"], 4),
    "racetrack.py": (["--quick"], 2),
    "sample_updates.py": (["--branchings", "10"], 2),
    "sweeping_mazes.py": (["--doublings", "0"], 2),
    "trajectory_sampling.py": (["--quick"], 2),
    "bus_engines.py": ([], 2),
    "taxi_policy_gradient.py": ([], 4),
    "token_values.py": ([], 7),
    "dice.py": ([], 4),
    "noisy_improvement.py": (["--rollouts", "256"], 2),
    "planner_budgets.py": (["--quick"], 7),
    "taxi_simulation.py": ([], 6),
    "wrong_choice.py": ([], 6),
    "overtime.py": ([], 6),
    "taxi_discounts.py": ([], 4),
    "taxi_evaluation.py": ([], 10),
    "taxi_policy_iteration.py": ([], 14),
    "taxi_value_iteration.py": ([], 5),
}


@pytest.fixture
def comparison(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("comparison")


@pytest.mark.usefixtures("comparison")
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_figure_is_as_expected(script, monkeypatch, capsys, tmp_path):
    arguments, num_figures = SCRIPTS[script]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(FOLDER / script), run_name="__main__")
    assert capsys.readouterr().out.count("  ok\n") == num_figures


def test_every_script_is_tested_and_documented():
    scripts = {path.name for path in FOLDER.glob("[!_]*.py")} - {"comparison.py"}
    assert scripts == set(SCRIPTS)
    manual = (ROOT / "docs" / "experiments.md").read_text(encoding="utf-8")
    assert {script for script in scripts if script not in manual} == set()


@pytest.mark.parametrize(
    ("found", "expected", "decimals", "matches"),
    [
        ([1.234, 1.226], (1.23, 1.23), 2, True),
        ([1.23, 1.236], (1.23, 1.23), 2, False),
        (np.nan, 1.23, 2, False),
        ([], 1.23, 2, False),
        (-np.inf, np.inf, None, False),
        (228, 229, None, False),
        ("stand", "cruise", None, False),
    ],
)
def test_a_figure_must_round_to_the_expected_one(comparison, found, expected, decimals, matches):
    assert comparison.Figure("", found, expected, decimals).matches == matches


def test_a_wrong_figure_is_shown_and_fails_the_script(comparison, capsys):
    figures = [comparison.Figure("right", 2, 2), comparison.Figure("wrong", 0.5, 0.7, 2)]
    with pytest.raises(SystemExit, match=r"not as expected: wrong$"):
        comparison.run(lambda: figures)
    assert capsys.readouterr().out.split()[-4:] == ["wrong", "0.50", "0.70", "DIFFERS"]


def test_experiments_run_in_float64(comparison, capsys):
    comparison.run(lambda: [comparison.Figure("dtype", str(jnp.ones(1).dtype), "float64")])
    assert capsys.readouterr().out.split()[-3:] == ["float64", "float64", "ok"]
