"""`python -m jaxplan solve`, called in this process except where the process itself matters."""

import csv
import dataclasses
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxplan
from jaxplan.host import output, report, solve_command
from jaxplan.host.cli import main
from jaxplan.host.discounts import parse_discounts
from jaxplan.host.policy_changes import fewest_changes

HEADER = "state,action,next_state,probability,reward,done\n"


def now_or_later(now=1.0, later=2.0, rest=0.0, names=("집", "가게", "now", "later")):
    """At home, take `now` or wait a step for `later`, so waiting wins past discount now / later.

    One shape serves most tests, since each new shape is compiled.
    """
    home, shop, take, wait = names
    return HEADER + (
        f"{home},{take},{home},1,{now},true\n"
        f"{home},{wait},{shop},1,0,false\n"
        f"{shop},{take},{shop},1,{later},true\n"
        f"{shop},{wait},{shop},1,{rest},false\n"
    )


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, with `model` saved there as model.csv."""
    monkeypatch.chdir(tmp_path)

    def command(line, model=None, status=0):
        if model is not None:
            Path("model.csv").write_text(model, encoding="utf-8")
        code = main(["solve", *line.split()])
        out, err = capsys.readouterr()
        assert code == status, err
        assert len(err.splitlines()) == (status != 0)
        return out, err

    return command


def table(out):
    """The cells of the printed table, below its column names."""
    rows = [re.split(" {2,}", line) for line in out.splitlines()]
    return [row for row in rows if len(row) > 1][1:]


def saved(path="out.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_one_discount_prints_values_actions_and_the_bound(run):
    out, _ = run("model.csv --discount 0.75", now_or_later())
    assert out.startswith("model.csv: 2 states, 2 actions, discount 0.75\n")
    states, values, actions = zip(*table(out), strict=True)
    assert (states, actions) == (("집", "가게"), ("later", "now"))
    np.testing.assert_allclose(np.array(values, float), [1.5, 2], rtol=1e-6)
    assert 0 <= float(re.search("Error bound: (.*)", out)[1]) < 1e-5


def test_the_command_works_in_float64(run):
    run("model.csv --discount 0.25 --output out.csv", now_or_later(now=1e40))
    assert float(saved()[0]["value"]) == pytest.approx(1e40)


@pytest.mark.parametrize("size", [1, 1e-30, 1e30])
def test_many_discounts_show_where_the_policy_changes(run, size):
    out, _ = run("model.csv --discount 0.1:0.9:9", now_or_later(1.1 * size, 2 * size))
    assert "changes 1 time, in 1 state" in out
    assert table(out) == [["0.5", "0.6", "now", "later", "집"]]


def test_flips_between_tied_actions_are_not_changes(run, monkeypatch):
    def flipping(mdp, discounts, **options):
        solution = jaxplan.solve(mdp, discounts, **options)
        policy = np.array(solution.policy)
        policy[:, 0] = np.arange(len(discounts)) % 2
        return dataclasses.replace(solution, policy=policy)

    monkeypatch.setattr(solve_command, "solve", flipping)
    out, _ = run("model.csv --discount 0.1:0.9:9", now_or_later(0, 0, -1))
    assert "The policy does not change" in out


def test_a_free_loop_that_ties_at_discount_one_is_not_taken(run):
    # In the shop, waiting for ever ties with taking the 2, but earns nothing.
    out, _ = run("model.csv --discount 0.2:1:9", now_or_later(now=1.1))
    assert table(out) == [["0.5", "0.6", "now", "later", "집"]]


def test_a_change_at_discount_one_is_shown(run):
    # Leaving costs 1 and then pays 1.05, so it loses to the free loop up to discount 0.95.
    rows = "a,stay,a,1,0,\na,go,b,1,-1,\nb,stay,b,1,-1,\nb,go,b,1,1.05,true\n"
    out, _ = run("model.csv --discount 0.2:1:9", HEADER + rows)
    assert table(out) == [["0.9", "1", "stay", "go", "a"]]


def test_fewest_changes_matches_brute_force():
    plausible = np.random.default_rng(0).random((5, 200, 3)) < 0.5
    plausible[..., 2] |= ~plausible.any(-1)
    policy = fewest_changes(plausible)
    assert np.take_along_axis(plausible, policy[..., None], -1).all()
    for state in range(200):
        paths = itertools.product(*map(np.flatnonzero, plausible[:, state]))
        least = min(np.count_nonzero(np.diff(path)) for path in paths)
        assert np.count_nonzero(np.diff(policy[:, state])) == least


def test_a_long_list_of_changes_is_cut_short_unless_all_are_wanted():
    mdp, count = jaxplan.examples.overtime(), report.MAX_CHANGE_ROWS + 5
    discounts, policy = np.linspace(0, 1, count + 1), np.zeros((count + 1, 2), int)
    policy[1::2, 0] = 1
    short, whole = (report.changes_table(mdp, discounts, policy, whole) for whole in (False, True))
    assert "5 more rows" in short[-1]
    assert len(table("\n".join(whole))) == count


def test_a_gymnasium_environment_is_solved_in_one_call(run, monkeypatch):
    calls = []

    def counting(mdp, discounts, **options):
        calls.append(len(discounts))
        return jaxplan.solve(mdp, discounts, **options)

    monkeypatch.setattr(solve_command, "solve", counting)
    out, _ = run("FrozenLake-v1 --option is_slippery=false --discount 0.1:1:10 --output out.csv")
    assert calls == [10]
    # The goal is six steps away, by several routes that tie.
    starts = [float(row["value"]) for row in saved() if row["state"] == "0"]
    np.testing.assert_allclose(starts, np.linspace(0.1, 1, 10) ** 5, rtol=2e-6)
    assert len(saved()) == 10 * 16
    assert "The policy does not change" in out


def test_an_example_takes_options(run):
    out, _ = run("bakery --option return_probability=0.1 --discount 1")
    expected = np.linalg.solve(np.eye(2) - [[0.8, 0.1], [0.1, 0.5]], [3, 1])
    assert [row[0] for row in table(out)] == ["regular", "lapsed"]
    np.testing.assert_allclose([float(row[1]) for row in table(out)], expected, rtol=2e-6)


def test_an_unbounded_discount_fails_but_keeps_every_result(run):
    model = now_or_later(now=1.1, rest=0.7)
    out, err = run("model.csv --discount 0.2:1:9 --output out.csv", model, status=1)
    assert "unbounded at discount 1.0" in err
    assert [(row[0], row[-1]) for row in table(out)] == [("0.5", "집"), ("0.6", "가게")]
    *_, finite, _, endless = saved()
    assert (float(finite["value"]), finite["status"]) == (pytest.approx(7, rel=2e-6), "converged")
    assert (endless["value"], endless["status"]) == ("inf", "unbounded")


def test_the_output_holds_the_full_table(run):
    run("model.csv --discount 0.1:0.9:9 --output out.csv", now_or_later(now=1.1))
    rows, discounts = saved(), np.arange(1, 10) / 10
    assert [(float(row["discount"]), row["state"]) for row in rows] == list(
        itertools.product(discounts, ["집", "가게"])
    )
    for row, discount in zip(rows[::2], discounts, strict=True):
        assert abs(float(row["value"]) - max(1.1, 2 * discount)) <= float(row["error_bound"])
        assert row["action"] == ("now" if discount < 0.55 else "later")
        assert float(row["action_gap"]) == pytest.approx(abs(1.1 - 2 * discount), abs=1e-5)
    assert sorted(os.listdir()) == ["model.csv", "out.csv"]


def test_labels_stay_text_in_a_spreadsheet(run):
    names = ("=1+1", '"a, ""b"""', "@SUM(A1)", "-2+3")
    run("model.csv --discount 0.75 --output out.csv", now_or_later(names=names))
    cells = [(row["state"], row["action"]) for row in saved()]
    assert cells == [("'=1+1", "'-2+3"), ('a, "b"', "'@SUM(A1)")]


def test_a_failed_write_leaves_the_old_output(run, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    Path("out.csv").write_text("old")
    monkeypatch.setattr(output, "Status", disk_full)
    _, err = run("model.csv --discount 0.75 --output out.csv", now_or_later(), status=1)
    assert "out.csv: No space left on device" in err
    assert Path("out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["model.csv", "out.csv"]


@pytest.mark.parametrize("name", ["model.csv", "./model.csv", "link.csv"])
def test_the_output_never_replaces_the_model(run, name):
    os.symlink("model.csv", "link.csv")
    _, err = run(f"model.csv --discount 0.75 --output {name}", now_or_later(), status=1)
    assert "would overwrite the model" in err
    assert Path("model.csv").read_text(encoding="utf-8") == now_or_later()


def test_the_options_for_files_reach_the_reader(run):
    model = now_or_later(now="NOW").replace(",", ";")
    Path("old.csv").write_text(model.replace("NOW", "1,125"), encoding="cp949")
    out, _ = run("old.csv --discount 0.25 --encoding cp949 --decimal ,")
    state, value, _ = table(out)[0]
    assert (state, float(value)) == ("집", pytest.approx(1.125))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["0.9"], [0.9]),
        (["0.99,0.9", "0", "0.9"], [0, 0.9, 0.99]),
        (["0.1:0.5:5"], [0.1, 0.2, 0.3, 0.4, 0.5]),
        (["1:0:3,", "0.9"], [0, 0.5, 0.9, 1]),
    ],
)
def test_discounts(words, expected):
    assert parse_discounts(words).tolist() == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("taxi --discount 1.01", "from 0 to 1, such as 0.95; found '1.01'"),
        ("taxi --discount nan", "found 'nan'"),
        ("taxi --discount ,", "at least one number"),
        ("taxi --discount 0.1:0.9", "START:STOP:COUNT"),
        ("taxi --discount 0.1:0.9:0.1", "whole COUNT"),
        ("taxi --discount 0:1:1000000000000", "limit of 100,000 discounts"),
        ("Taxi-v4 --discount 0:1:100000", "at most 22,369 discounts"),
        ("missing.csv --discount 0.9", "missing.csv: No such file"),
        ("model.csv --discount 0.9", "model.csv: line 2: reward 'lots' is not a number"),
        ("taxy --discount 0.9", "'taxy' is not a file or an example (taxi, "),
        ("Taxi-v0 --discount 0.9", "cannot make Taxi-v0"),
        ("Blackjack-v1 --discount 0.9", "no transition table"),
        ("Taxi-v4 --discount 0.9 --option is_rainy=no", "is_rainy must be True or False"),
        ("taxi --discount 0.9 --option speed=2", "its options are: quit_probability"),
        ("taxi --discount 0.9 --option speed", "NAME=VALUE"),
        ("taxi --discount 0.9 --option quit_probability=0,1", "a batch of taxi models"),
        ("model.csv --discount 0.9 --option a=1", "model.csv is a file"),
        ("taxi --discount 0.9 --encoding cp949", "--encoding is for CSV files"),
        ("taxi --discount 0.9 --output .", "is a folder"),
        ("taxi --discount 0.9 --output missing/out.csv", "there is no folder missing"),
    ],
)
def test_a_failure_is_one_line_with_the_cause(run, line, cause):
    out, err = run(line, now_or_later(now="lots"), status=1)
    assert cause in err
    assert not out


def test_a_usage_error_is_one_line(run):
    assert "--discount" in run("taxi", status=2)[1]


def test_a_missing_gymnasium_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert "pip install gymnasium" in run("Taxi-v4 --discount 0.9", status=1)[1]


def test_the_module_runs_on_a_terminal_without_korean(tmp_path):
    (tmp_path / "model.csv").write_text(now_or_later(), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "jaxplan", "solve", tmp_path / "model.csv", "--discount", "0.75"],
        cwd=Path(jaxplan.__file__).parents[1],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert table(result.stdout)[0][::2] == ["\\uc9d1", "later"]
