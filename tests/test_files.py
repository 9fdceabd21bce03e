import collections
import dataclasses
import errno
import json
import os
import sys
from pathlib import Path

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import jaxplan
from jaxplan import MDP, load, save
from jaxplan.host.files import netcdf

FORMATS = Path(__file__).parent / "formats"
RECORDS = [
    kind
    for kind in vars(jaxplan).values()
    if dataclasses.is_dataclass(kind) and hasattr(kind, "check") and kind is not jaxplan.Agent
]
Position = collections.namedtuple("Position", "row column")
NAMES = (
    (0, ("a", 1.5)),
    None,
    7,
    "7",
    True,
    b"\xff",
    -np.inf,
    frozenset({1}),
    Position(1, 2),
    "é\0",
)


def assert_same(found, expected):
    assert type(found) is type(expected) or isinstance(expected, jax.Array | np.ndarray)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert getattr(ours, "dtype", type(ours)) == getattr(theirs, "dtype", type(theirs))
        if isinstance(theirs, jax.Array) and jnp.issubdtype(theirs.dtype, jax.dtypes.prng_key):
            ours, theirs = jax.random.key_data(ours), jax.random.key_data(theirs)
        assert np.shape(ours) == np.shape(theirs)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def full_model():
    """Every field is in use, and some arrays are shared by the batch."""
    pairs = (len(NAMES), 2)
    steps = np.arange(60).reshape(*pairs, 3)
    return MDP.from_sparse(
        steps % len(NAMES),
        np.broadcast_to([0.125, 0.25, 0.5], steps.shape),
        np.arange(40).reshape(2, *pairs) / 3,
        done=steps % 7 == 0,
        transition_rewards=steps / 8,
        termination=np.full(pairs, 0.125),
        terminal=np.arange(len(NAMES)) == 2,
        allowed=steps[..., 0] != 6,
        initial=np.eye(len(NAMES))[3],
        state_names=NAMES,
        action_names=[(np.int64(0), 1), "go"],
    )


def solution():
    values = np.array([[1 / 3, np.inf, np.nan], [-0.0, 2, -np.inf]])
    counts = np.array([0, 3], np.int32)
    return jaxplan.Solution(
        values, np.eye(2, 3, dtype=np.int32), values, counts / 8, counts, counts
    )


def dataset():
    return xarray.Dataset(
        {
            "values": (("slip", "flag", "state"), np.float32([[[1, np.nan]], [[np.inf, 0.1]]])),
            "done": (("slip", "flag"), [[True], [False]]),
            "count": ("slip", np.uint32([0, 2**32 - 1])),
        },
        {"slip": [0.1, 0.3], "flag": [True]},
        {"num_failed": 1, "failures": "INVALID at (slip=0.1)"},
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.nc"


@pytest.mark.parametrize("build", [full_model, lambda: jaxplan.examples.taxi([0.0, 0.1])])
def test_models_round_trip(build, precision, path):
    save(path, mdp := build())
    found = load(path)
    assert_same(found, mdp)
    assert all(isinstance(array, jax.Array) for array in found.arrays.values())
    assert list(map(type, found.state_names)) == list(map(type, mdp.state_names))


def test_a_model_with_flagged_members_round_trips(path):
    save(path, mdp := jax.jit(jaxplan.examples.taxi)(np.array([0.1, 2.0])))
    assert load(path).valid.tolist() == [True, False]
    assert_same(load(path), mdp)


@pytest.mark.parametrize("kind", RECORDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("optional", [False, True])
def test_every_record_round_trips(kind, optional, path):
    rng, types = np.random.default_rng(0), [np.float32, np.int32, np.uint32, bool]
    fields = {
        field.name: (9 * rng.random((2, 3, 4)[: i % 4])).astype(types[i % 3 + optional])
        for i, field in enumerate(dataclasses.fields(kind))
        if (optional or field.default is dataclasses.MISSING) and not field.metadata.get("static")
    }
    save(path, record := kind(**jax.device_put(fields)))
    assert_same(load(path), record)


def test_nested_values_round_trip(path):
    one = np.ones(2, np.float32)
    states = {
        "at": Position(one, [one.astype(jnp.bfloat16), one.astype(np.float16), None, 3, np.nan]),
        "key": jax.random.key(3),
        "a/b": np.zeros((0, 2), np.int8),
        "a_b": {1: np.float32(2)[...]},
    }
    inner = jaxplan.Decision(one[0, ...], one, one, np.zeros((), np.int32))
    value = (jaxplan.Trajectory(states, inner, one, one > 0, inner.status), {})
    save(path, value)
    assert_same(load(path), value)


def test_float64_is_kept_where_it_is_not_enabled(path):
    with jax.enable_x64(True):
        save(path, (mdp := full_model(), solution()))
    with jax.enable_x64(False):
        found = load(path)
        assert_same(found, (mdp, solution()))
        with pytest.raises(ValueError, match="float64, which is not enabled"):
            jaxplan.solve(found[0], 0.9)


def test_datasets_round_trip_and_open_without_jaxplan(path):
    data = dataset()
    for value in (data["done"], data["values"].rename(None), data.isel(slip=0), data):
        save(path, value)
        xarray.testing.assert_identical(load(path), value)
    assert dict(load(path).dtypes) == dict(data.dtypes)
    assert data.attrs == dataset().attrs
    xarray.testing.assert_equal(xarray.load_dataset(path), data)
    save(path, solution())
    assert xarray.load_dataset(path)["values"].dims == ("batch_0", "state")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("version", range(1, netcdf.VERSION + 1))
def test_files_of_every_version_still_load(version):
    assert_same(load(FORMATS / f"model-{version}.nc"), full_model())
    assert_same(load(FORMATS / f"solution-{version}.nc"), solution())
    xarray.testing.assert_identical(load(FORMATS / f"dataset-{version}.nc"), dataset())


def test_a_cut_off_file_is_refused(path):
    save(path, solution())
    whole = path.read_bytes()
    for length in [0, 3, *np.linspace(8, len(whole) - 1, 12, dtype=int)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"saved\.nc is cut off or damaged"):
            load(path)


def test_a_changed_byte_in_an_array_is_noticed(path):
    save(path, {"numbers": (numbers := np.arange(50.0))})
    contents = bytearray(path.read_bytes())
    contents[contents.index(numbers.tobytes()) + 100] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_a_changed_bit_anywhere_is_noticed(path):
    save(path, {"gain": (gain := np.float32(1.2345)), "count": 54321})
    whole = path.read_bytes()
    for place in [whole.index(gain.tobytes()), whole.index(b"54321"), *range(8, len(whole), 97)]:
        contents = bytearray(whole)
        contents[place] ^= 1
        path.write_bytes(contents)
        if b"jaxplan crc32" in contents:
            with pytest.raises(ValueError, match="damaged: its checksum"):
                load(path)


def test_other_files_are_refused(path):
    with pytest.raises(FileNotFoundError):
        load(path)
    with pytest.raises(ValueError, match="is a directory"):
        load(path.parent)
    path.write_text("state,action\n")
    with pytest.raises(ValueError, match="not a netCDF-4 file"):
        load(path)
    dataset().to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match=r"not written by jaxplan\.save"):
        load(path)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("jaxplan_format_version", 99, "format version 99.*upgrade jaxplan"),
        ("jaxplan_structure", '{"array": "gone"}', "'gone' is missing"),
        (
            "jaxplan_structure",
            json.dumps({"record": {}, "class": "Wave_read", "module": "wave"}),
            "no record called 'Wave_read'",
        ),
        (
            "jaxplan_structure",
            json.dumps({"record": {"novel": 1}, "class": "Solution", "module": "jaxplan.moved"}),
            "Solution has no field 'novel'",
        ),
    ],
)
def test_unknown_contents_are_refused(attribute, value, message, path):
    save(path, solution())
    with h5py.File(path, "r+") as file:
        file.attrs[attribute] = value
    modules = "wave" in sys.modules
    with pytest.raises(ValueError, match=message):
        load(path)
    assert ("wave" in sys.modules) == modules


def test_an_edited_model_is_checked(path):
    save(path, full_model())
    with h5py.File(path, "r+") as file:
        file["next_states"][0, 0, 1] = 99
    with pytest.raises(ValueError, match=r"next_states must hold.*found 99"):
        load(path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (jaxplan.Simulator(lambda *_: None, 2), "step: it is a Python function"),
        ({"model": object()}, "model: it is of type object"),
        (np.array([None]), "holds object"),
    ],
)
def test_what_is_not_data_is_refused(value, message, path):
    with pytest.raises(ValueError, match=message):
        save(path, value)
    assert not list(path.parent.iterdir())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(path, solution())
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*saved\.nc"):
        save(path, dataset())
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(path):
    save(path, solution())
    path.chmod(0o600)
    (link := path.with_name("link.nc")).symlink_to(path)
    save(link, dataset())
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    xarray.testing.assert_identical(load(path), dataset())
    with pytest.raises(ValueError, match="not a regular file"):
        save(path.parent, dataset())
