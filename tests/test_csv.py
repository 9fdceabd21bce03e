"""`read_csv`: clean files, files as people save them, and files that must be refused."""

import re
import tracemalloc
import unicodedata

import jax
import numpy as np
import pytest

import jaxplan
from jaxplan.host import csv_table

HEADER = "state,action,next_state,probability,reward"
CLEAN = f"""{HEADER},done
좋음,야근,좋음,0.25,1200.5,false
좋음,야근,bad day,0.75,-3,false
좋음,rest,좋음,1,2,false
bad day,야근,bad day,0.875,1,false
bad day,야근,퇴사,0.125,-25000,true
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, **options):
        path = tmp_path / "model.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return jaxplan.read_csv(path, **options)

    return write_and_read


def assert_is_the_clean_model(mdp):
    assert mdp.state_names == ("좋음", "bad day", "퇴사")
    assert mdp.action_names == ("야근", "rest")
    np.testing.assert_array_equal(mdp.terminal, [False, False, True])
    np.testing.assert_array_equal(mdp.allowed[:2], [[True, True], [True, False]])
    listed = ([0, 0, 1], [0, 1, 0])
    probabilities, next_states, paid, done = (
        np.asarray(array)[listed]
        for array in (mdp.probabilities, mdp.next_states, mdp.transition_rewards, mdp.done)
    )
    np.testing.assert_array_equal(probabilities, [[0.25, 0.75], [1, 0], [0.875, 0.125]])
    possible = probabilities > 0
    np.testing.assert_array_equal(next_states[possible], [0, 1, 0, 1, 2])
    np.testing.assert_array_equal(paid[possible], [1200.5, -3, 2, 1, -25000])
    np.testing.assert_array_equal(done[possible], [False, False, False, False, True])
    assert not np.asarray(mdp.rewards).any()


def each_row(change, text=CLEAN):
    return "".join(",".join(change(line.split(","))) + "\n" for line in text.splitlines())


def with_header(header):
    return header + CLEAN[CLEAN.index("\n") :]


def rewards_of(mdp):
    return np.asarray(mdp.transition_rewards)[:, 0, 0].tolist()


def one_state_for_each(rewards, separator=";", probability="1"):
    rows = [(str(n), "a", str(n), probability, reward) for n, reward in enumerate(rewards)]
    return "\n".join(map(separator.join, [HEADER.split(","), *rows]))


def test_a_clean_file(read, precision):
    mdp = read(CLEAN)
    assert_is_the_clean_model(mdp)
    assert mdp.probabilities.dtype == precision


SEMICOLONS = CLEAN.replace(",", ";")
DECIMAL_COMMAS = SEMICOLONS.replace(".", ",")
SAVED_DIFFERENTLY = {
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "decomposed korean": unicodedata.normalize("NFD", CLEAN),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "  ").replace("bad day", '"bad day"'),
    "declared separator": "sep=:\n" + CLEAN.replace(",", ":"),
    "decimal commas": DECIMAL_COMMAS,
    "thousands points": DECIMAL_COMMAS.replace("1200", "1.200").replace("25000", "25.000"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"').replace("-25000", '"-25,000"'),
    "title": 'Overtime, by "state"\n,,,\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "comment": CLEAN + "# the end\n",
    "capitals": with_header("STATE,Action,Next State,Probability (0-1),Reward [won],DONE"),
    "craam header": with_header('"idstatefrom","idaction","idstateto",probability,reward,done'),
    "korean header": with_header("상태,행동,다음 상태,확률,보상,종료"),
    "reversed columns": each_row(reversed),
    "extra column": each_row(lambda row: [*row[:2], "note", *row[2:]]),
    "empty outer columns": each_row(lambda row: ["", *row, ""]),
    "padded cells": each_row(lambda row: [f" {cell} " for cell in row]),
    "padded quotes": each_row(lambda row: [f' "{cell}" ' for cell in row]),
    "invisible characters": CLEAN.replace(",bad day,0.75", ",bad\u00a0day\u200b,0.75"),
    "spreadsheet flags": CLEAN.replace("false", "FALSE").replace("true", "TRUE"),
    "numeric flags": CLEAN.replace("false", "0.0").replace("true", "1"),
    "omitted flags": CLEAN.replace(",false", ""),
}


@pytest.mark.parametrize("form", SAVED_DIFFERENTLY)
def test_a_file_saved_differently_gives_the_same_model(read, form):
    assert_is_the_clean_model(read(SAVED_DIFFERENTLY[form]))


@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
def test_another_encoding_is_read_once_it_is_named(read, encoding):
    with pytest.raises(ValueError, match=f"not utf-8 text.*{encoding}"):
        read(CLEAN.encode(encoding))
    assert_is_the_clean_model(read(CLEAN.encode(encoding), encoding=encoding))


def test_numbers_as_spreadsheets_show_them(read):
    shown = {
        "1.5E+03": 1500,
        "\u22122.5": -2.5,
        "(4)": -4,
        "-$1,200.50": -1200.5,
        "3,000원": 3000,
        "1\u00a0234": 1234,
        "12.5%": 0.125,
        "3/4": 0.75,
        "\uff11\uff0e\uff15": 1.5,
    }
    assert rewards_of(read(one_state_for_each(shown))) == list(shown.values())


@pytest.mark.parametrize(
    ("separator", "probability", "cell", "decimal", "expected"),
    [
        (",", "1", "1.125", None, 1.125),
        (";", "1.0", "1.125", None, 1.125),
        (";", "1,0", "1.125", None, 1125),
        (";", "1,0", "1,125", None, 1.125),
        (";", "1", "0,125", None, 0.125),
        (";", "1", "1,125", ",", 1.125),
        (";", "1", "1,125", ".", 1125),
    ],
)
def test_the_decimal_mark(read, separator, probability, cell, decimal, expected):
    text = one_state_for_each([cell], separator, probability)
    assert rewards_of(read(text, decimal=decimal)) == [expected]


@pytest.mark.parametrize(("separator", "cell"), [(";", "1,125"), (";", "1.125"), (",", '"1,125"')])
def test_a_number_with_two_readings_is_refused(read, separator, cell):
    with pytest.raises(ValueError, match=r"line 3: reward '1.125' could .* option decimal"):
        read(one_state_for_each(["7", cell], separator))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["10", "9", "-1"], (-1, 9, 10)),
        (["b", "2", "a", "1"], (1, 2, "b", "a")),
        (["1.0", "0.0"], (0, 1)),
        (["0.5", "1.0"], ("0.5", "1.0")),
        (["10", "01", "00"], ("00", "01", "10")),
        (["NA", "None", "nan"], ("NA", "None", "nan")),
        (["a", "A"], ("a", "A")),
        (["0", "4000000000000"], (0, 4_000_000_000_000)),
    ],
)
def test_labels(read, written, expected):
    rows = [f"{label},go,{label},1,{reward}" for reward, label in enumerate(written)]
    mdp = read("\n".join([HEADER, *rows]))
    assert mdp.state_names == expected
    np.testing.assert_array_equal(mdp.next_states[:, 0, 0], range(len(written)))
    for label, reward in zip(expected, rewards_of(mdp), strict=True):
        source = written[int(reward)]
        assert label == (source if isinstance(label, str) else float(source))


def test_a_repeated_successor_keeps_each_outcome(read, x64):
    rows = "s,a,s,0.333333,-1,\ns,a,s,0.333333,-7,\ns,a,,0.333333,2,yes"
    dense = read(f"{HEADER},done\n{rows}").to_dense()
    np.testing.assert_allclose(dense.probabilities, [[[2 / 3]]], rtol=1e-12)
    np.testing.assert_allclose(dense.termination, [[1 / 3]], rtol=1e-12)
    np.testing.assert_allclose(dense.rewards, [[-2]], rtol=1e-12)


def test_a_reward_of_minus_infinity_forbids_the_action(read):
    mdp = read(f"{HEADER}\ns,a,s,1,-inf\ns,b,s,1,0")
    np.testing.assert_array_equal(mdp.allowed, [[False, True]])


REFUSED = [
    ("", "no header in the first 100 lines"),
    (HEADER, "no transitions below the header on line 1"),
    (CLEAN.replace("reward", "cost"), "line 1: the header has no reward column"),
    (with_header(f"{HEADER},Reward"), "line 1: columns 5 and 6 both hold reward"),
    (with_header(f"{HEADER},is_terminal"), "line 1: call the column 'is_terminal' 'done'"),
    (CLEAN.replace("0.75", "0.747"), "lines 2, 3: the probabilities of state '좋음', action"),
    (CLEAN + "좋음,rest,좋음,1,2", "lines 4, 7: the probabilities of state '좋음', action"),
    (CLEAN.replace("0.75", "75"), "line 3: probability '75' is not from 0 to 1"),
    (CLEAN.replace("0.75", "-0.75"), "line 3: probability '-0.75' is not from 0 to 1"),
    (CLEAN.replace("0.75", ""), "line 3: probability is empty"),
    (CLEAN.replace("-3", "#DIV/0!"), "line 3: reward '#DIV/0!' is not a number"),
    (CLEAN.replace("-3", "NaN"), "line 3: reward 'NaN' is not a number"),
    (CLEAN.replace("-3", "10²"), "line 3: reward '10²' is not a number"),
    (CLEAN.replace("-3", "inf"), "line 3: reward 'inf' must be finite"),
    (CLEAN.replace("-3", "-1e39"), "line 3: reward '-1e39' must be finite in float32"),
    (CLEAN.replace("true", "maybe"), "line 6: done 'maybe' is neither true nor false"),
    (CLEAN.replace("true", "false"), "line 6: next_state '퇴사' has no rows of its own"),
    (CLEAN.replace("day,0.75", "dya,0.75"), "(did you mean 'bad day'?)"),
    (CLEAN.replace("bad day,0.75", ",0.75"), "line 3: next_state is empty"),
    (CLEAN + "Bad Day,rest,좋음,1,0", "line 7: state 'Bad Day' differs from 'bad day' only in"),
    (CLEAN + "bad day,Rest,좋음,1,0", "line 7: action 'Rest' differs from 'rest' only in"),
    (CLEAN + "Total,,,3,9", "line 7: state 'Total' has no action"),
    (CLEAN + ",rest,좋음,1,0", "line 7: state is empty"),
    (CLEAN.replace("0.75", "0,75"), "line 3: 'false' lies beyond the header's 6 columns"),
    (CLEAN.replace("rest", '"rest'), "line 4: a quote is unclosed"),
    (f'title\n\n{HEADER},note\ns,a,s,1,0,"two\nlines"\n\ns,b,s,1,x', "line 7: reward 'x'"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_faulty_file_is_refused_with_the_cause(read, text, message):
    with jax.enable_x64(False), pytest.raises(ValueError, match=re.escape(message)) as caught:
        read(text)
    assert "model.csv: " in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("options", [{"decimal": "x"}, {"encoding": "x"}])
def test_a_bad_option_is_named(read, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} .*'x'"):
        read(CLEAN, **options)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(csv_table.MAX_FILE_BYTES + 1)

    def attempt():
        with pytest.raises(ValueError, match="past the limit of 256 MiB"):
            jaxplan.read_csv(path)

    assert peak_bytes(attempt) < 2**20


def test_a_table_past_the_limit_is_refused_unbuilt(read):
    text = "\n".join([HEADER, *(f"{n},{n},{n},1,0" for n in range(20_000))])
    with pytest.raises(ValueError, match=r"20,000 states × 20,000 actions .* past the limit"):
        read(text)


def test_a_large_model_is_exact_and_stays_sparse(read, x64):
    size, generator = 20_000, np.random.default_rng(0)
    next_states = generator.integers(size, size=(size, 1, 2))
    paid = generator.normal(size=(size, 1, 2))
    rows = [
        f"{state},go,{next_states[state, 0, slot]},0.5,{paid[state, 0, slot]}"
        for slot in range(2)
        for state in generator.permutation(size)
    ]
    mdp = read("\n".join([HEADER, *rows]))
    np.testing.assert_array_equal(mdp.next_states, next_states)
    np.testing.assert_array_equal(mdp.transition_rewards, paid)
