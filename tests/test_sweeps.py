import dataclasses
import errno
import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import jaxplan
from jaxplan import sweep
from jaxplan.host.sweeps import directory, schedule
from jaxplan.host.sweeps.chunk_shape import choose_chunk_shape, footprint
from jaxplan.host.sweeps.grid import Grid
from jaxplan.host.sweeps.member import trace_member
from jaxplan.host.sweeps.program import Program, useful_devices

AXES = {"a": [0.5, 1.5, 2.5, 3.5, 4.5], "b": [1, 2, 3]}
FORMATS = Path(__file__).parent / "formats"
OFFSET = 1.0


def product(a, b):
    return {"product": a * b, "both": jnp.stack([a, b])}


def noisy(key, a, b):
    return {"bits": jax.random.bits(key, (2,), np.uint32), "sum": a + b}


@pytest.fixture
def calls(monkeypatch):
    """The program and the box of every chunk that is computed."""
    made, call = [], Program.__call__

    def recorded(self, boxes):
        made.extend((self, box) for box in boxes)
        return call(self, boxes)

    monkeypatch.setattr(Program, "__call__", recorded)
    return made


@pytest.fixture
def compilations():
    names = []

    def listen(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "_chunk" in fun_name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.usefixtures("x64")
def test_a_swept_solver_is_right_and_names_its_failures(tmp_path):
    def plan(demand, discount):
        return jaxplan.solve(jaxplan.examples.inventory(demand, capacity=12), discount)

    axes = {"demand": [1.0, -1.0, 4.0], "discount": [0.5, 0.9, 1.5, 0.99, 0.7]}
    with pytest.warns(RuntimeWarning, match=r"7 of 15 members failed\. INVALID at ") as caught:
        found = sweep(plan, axes, chunk_size=6, directory=tmp_path)
    assert "(demand=1.0, discount=1.5), (demand=-1.0, discount=0.5)" in found.attrs["failures"]
    assert "and 2 more: the input is invalid" in str(caught[0].message)
    assert found.attrs["num_failed"] == 7
    assert found["values"].dims == found["policy"].dims == ("demand", "discount", "state")
    assert found["values"].sel(demand=-1).isnull().all()
    for demand in (1.0, 4.0):
        mdp = jaxplan.examples.inventory(demand, capacity=12)
        table = np.asarray(mdp.probabilities)
        rewards = np.where(mdp.allowed, mdp.rewards, -np.inf)
        for discount in (0.5, 0.7, 0.9, 0.99):
            values = np.zeros(13)
            for _ in range(3000):
                values = (q_values := rewards + discount * table @ values).max(1)
            member = found.sel(demand=demand, discount=discount)
            assert abs(member["values"] - values).max() <= member["error_bound"] + 1e-9
            assert (member["policy"] == q_values.argmax(1)).all()

    jaxplan.save(tmp_path / "found.nc", found)
    xarray.testing.assert_identical(jaxplan.load(tmp_path / "found.nc"), found)
    with pytest.warns(RuntimeWarning, match="7 of 15"):
        xarray.testing.assert_identical(sweep(plan, axes, directory=tmp_path), found)


def test_a_swept_sampler_equals_direct_calls():
    def estimate(key, quits):
        taxi = jaxplan.examples.taxi(quits)
        return jaxplan.estimate_q_values(key, taxi, [0, 0, 0], 0, 0.9, num_rollouts=8)

    key, quits = jax.random.key(1), np.array([0.2, 0.3, 0.4])
    found = sweep(estimate, {"quits": quits}, key=key, chunk_size=2)
    expected = estimate(jnp.stack([jax.random.fold_in(key, i) for i in range(3)]), quits)
    assert found["mean"].dims == ("quits", "action")
    np.testing.assert_allclose(found["mean"], expected.mean, rtol=1e-5)


def test_a_swept_agent_leaves_out_its_carry_and_a_saved_one_goes_on(tmp_path, monkeypatch):
    taxi = jaxplan.examples.taxi(0.1)

    def learn(key, epsilon, init=None):
        options = {"planning_steps": 2, "num_steps": 20, "epsilon": epsilon, "init": init}
        return jaxplan.dyna_q(key, taxi, 0.9, **options)

    key, epsilons = jax.random.key(2), np.array([0.1, 0.5, 0.9])
    found = sweep(learn, {"epsilon": epsilons}, key=key, chunk_size=2)
    keys = jnp.stack([jax.random.fold_in(key, i) for i in range(3)])
    run = learn(keys, epsilons)
    assert not [name for name in found if name.startswith("state")]
    assert found["update_counts"].dims == ("epsilon", "state", "action")
    assert (found["update_counts"] == np.asarray(run.update_counts)).all()
    member = trace_member(learn, Grid.of({"epsilon": epsilons}), key)
    joined = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 13)
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1] * 2)
    assert len(useful_devices(member)) == (1 if joined else 2)
    jaxplan.save(tmp_path / "run.nc", run)
    restored = jaxplan.load(tmp_path / "run.nc").state
    assert (
        learn(keys, epsilons, restored).q_values == learn(keys, epsilons, run.state).q_values
    ).all()


@pytest.mark.parametrize("chunk_size", [None, 4, 100])
def test_every_member_lands_in_its_place(chunk_size, precision, calls):
    found = sweep(product, AXES | {"a": np.arange(7) / 10}, chunk_size=chunk_size)
    assert list(found) == ["product", "both"]
    assert found["product"].dtype == precision
    np.testing.assert_allclose(found["product"], np.outer(np.arange(7) / 10, [1, 2, 3]), 1e-6)
    assert found["both"].sel(a=0.3, b=2).values.tolist() == [precision(0.3), 2]
    assert found.attrs == {"num_failed": 0}
    assert all(np.prod(program.chunk_shape) <= (chunk_size or 21) for program, _ in calls)


def test_each_member_has_its_own_key_whatever_the_chunks():
    key = jax.random.key(5)
    found = sweep(noisy, AXES, key=key, chunk_size=4)
    assert len(np.unique(found["bits"])) == 30
    own = jax.random.fold_in(jax.random.fold_in(key, 4), 1)
    assert (found["bits"][4, 1] == np.asarray(jax.random.bits(own, (2,), np.uint32))).all()
    xarray.testing.assert_identical(sweep(noisy, AXES, key=jax.random.PRNGKey(5)), found)


def test_it_traces_once_and_compiles_once(compilations):
    traces, scale = [], [3.0]

    def function(a, b):
        traces.append(a.shape)
        return a * scale[0] - b

    sweep(function, AXES, chunk_size=4)
    assert (traces, len(compilations)) == ([()], 1)
    found = sweep(function, AXES | {"b": [4, 5, 6]}, chunk_size=4)
    assert (found["result"][0, 0], len(compilations)) == (1.5 - 4, 1)
    scale[0] = 5.0
    assert sweep(function, AXES, chunk_size=4)["result"][0, 0] == 2.5 - 1


def test_what_an_axis_does_not_touch_is_made_once(calls):
    built = []

    def build(a):
        built.append(float(a))
        return np.ones(50_000, np.float32)

    def function(a, b):
        table = jax.ShapeDtypeStruct((50_000,), np.float32)
        return jax.pure_callback(build, table, a, vmap_method="sequential")[b]

    sweep(function, {"b": np.arange(100), "a": np.arange(6.0)}, chunk_size=100)
    assert built == list(range(6))


def test_chunk_shapes_meet_their_limits():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = tuple(rng.choice([1, 2, 7, 97, 1000, 10**5], rng.integers(1, 5)).tolist())
        first, whole = frozenset([0]), frozenset(range(len(shape)))
        needed = {frozenset(): 0, first: int(10 ** rng.uniform(0, 6)), whole: 100}
        most, least = int(10 ** rng.uniform(0, 6)), int(rng.integers(1, 50))
        found = choose_chunk_shape(
            shape, needed, budget=2**24, most_members=most, least_chunks=least, workers=2
        )
        assert np.prod(found) <= most
        assert found[0] * needed[first] + np.prod(found) * 100 * (first != whole) <= 2**24
        assert np.prod(np.ceil(np.divide(shape, found))) >= min(least, np.prod(shape, dtype=float))


def test_the_footprint_sees_inside_nested_functions():
    inner = jax.jit(lambda a, b: (a * jnp.ones((300, 300), np.float32)).max() + b)
    needed = footprint(jax.make_jaxpr(inner)(1.0, 1.0).jaxpr, 2)
    assert needed[frozenset([0])] >= 360_000
    assert needed[frozenset([0, 1])] < 100


def test_working_memory_does_not_grow_with_the_grid(calls):
    def function(a, b):
        return jnp.sin(a * b * jnp.arange(64.0)).cumsum().max()

    sweep(function, {"a": [0.0], "b": [0.0]})
    tracemalloc.start()
    found = sweep(function, {"a": np.arange(1000.0), "b": np.arange(500.0)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * found.nbytes + 2**21
    assert calls[-1][0].memory <= 2**24 < found["result"].size * 64


def test_a_chunk_shrinks_if_the_compiler_needs_more(calls, monkeypatch):
    monkeypatch.setattr(schedule, "footprint", lambda *_: {frozenset(): 0, frozenset([0]): 4})
    monkeypatch.setattr(schedule, "thread_count", lambda _: 2)
    monkeypatch.setenv("JAXPLAN_MEMORY_GB", "4e-4")

    def function(a):
        return jnp.sort(jnp.cos(a * jnp.arange(5000.0)))[-1]

    assert (sweep(function, {"a": np.arange(64.0)}, chunk_size=64)["result"] == 1).all()
    assert calls[0][0].memory <= 100_000
    monkeypatch.setenv("JAXPLAN_MEMORY_GB", "1e-6")
    with pytest.raises(MemoryError, match="one member would need"):
        sweep(function, {"a": [1.0]})


def test_results_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match=r"1,000,000,000,000 members would need at least \d"):
        sweep(product, {"a": np.zeros(10**6), "b": np.zeros(10**6)})


def test_batched_linear_algebra_stays_off_threads(calls):
    def function(a):
        return jnp.linalg.solve(a * jnp.eye(3), jnp.ones(3))

    assert (sweep(function, {"a": [2.0] * 4}, chunk_size=2)["result"] == 0.5).all()
    sweep(product, AXES, chunk_size=4)
    assert (calls[0][0].alone, calls[-1][0].alone) == (True, False)


def test_results_and_dimensions_are_named():
    @dataclasses.dataclass(frozen=True)
    class Run:
        q_values: object
        status: object
        state: object = dataclasses.field(metadata={"carry": True})
        curve: object = None

    def function(a):
        zeros, fine = jnp.zeros, jnp.int32(0)
        plan = jaxplan.FiniteHorizonSolution(
            zeros((5, 3)), zeros((4, 3, 2)), zeros((4, 3)), a, fine
        )
        return {
            "plan": plan,
            "run": Run(zeros((6, 3, 2)), zeros(6, int).at[2].set(9 * (a > 1)), object()),
            "values": zeros(7, jnp.bfloat16),
            "pair": (zeros(3), True),
        }

    with pytest.warns(RuntimeWarning, match=r"1 of 2 members failed. run_status 9 at \(a=2\)$"):
        found = sweep(function, {"a": [1, 2]}, dims={"pair_0": "state"})
    assert {name: variable.dims[1:] for name, variable in found.items()} == {
        "plan_values": ("time", "state"),
        "plan_policy": ("step", "state", "action"),
        "plan_action_gap": ("step", "state"),
        "plan_error_bound": (),
        "plan_status": (),
        "run_q_values": ("batch_0", "state", "action"),
        "run_status": ("batch_0",),
        "values": ("values_dim_0",),
        "pair_0": ("state",),
        "pair_1": (),
    }


def test_a_dimension_gives_way_to_an_axis_or_a_result():
    def function(state):
        return {"action": state, "q_values": jnp.zeros((3, 2)), "log": jnp.log(state - 0.5)}

    with pytest.warns(RuntimeWarning, match=r"NaN in log at \(state=0\)$"):
        found = sweep(function, {"state": range(3)})
    assert found["q_values"].dims == ("state", "state_index", "action_index")


def test_the_bar_shows_on_request_or_on_a_terminal(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    for terminal, progress, shown in [(0, None, 0), (0, True, 1), (1, None, 1), (1, False, 0)]:
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        sweep(product, AXES, chunk_size=4, progress=progress)
        assert ("15/15" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axes": [1, 2]}, "axes must map names to values"),
        ({"axes": {}}, "from 1 to 16 entries"),
        ({"axes": {1: [1]}}, "name of an axis must be a string"),
        ({"axes": {"a": []}}, "axis 'a' must have one dimension and at least one value"),
        ({"axes": {"a": 0.5}}, "axis 'a' must have one dimension"),
        ({"axes": {"a": ["x"]}}, "axis 'a' must be a list of real numbers"),
        ({"axes": {"a": [[1], 2]}}, "axis 'a' is not a list of numbers"),
        ({"axes": {"a": [2**40]}}, "1099511627776, which does not fit in int32"),
        ({"axes": {"a": [1e300]}}, "does not fit in float32"),
        ({"axes": {"key": [1]}, "key": np.zeros(2, np.uint32)}, "no axis can be called 'key'"),
        ({"key": 0}, "key must come from jax.random.key"),
        ({"key": np.zeros((3, 2), np.uint32)}, "key must be one key"),
        ({"chunk_size": 0}, "chunk_size must be from 1"),
        ({"directory": True}, "directory must be a path"),
        ({"directory": __file__}, "is a file"),
        ({"dims": {"other": "x"}}, "the results are product, both"),
        ({"dims": {"both": ("x", "y")}}, r"whose shape is \[2\]"),
        ({"dims": {"both": "a"}}, "'a', which is the name of an axis"),
        ({"function": None}, "function must be callable"),
        ({"function": lambda a, b: None}, "returned no arrays"),
        ({"function": lambda a, b: {"a": a}}, "'a', which is also the name of an axis"),
        ({"function": lambda a, b: {"x": "text"}}, "found str as 'x'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sweep(**{"function": product, "axes": AXES} | arguments)


def test_misuse_of_tracing_is_explained():
    with pytest.raises(TypeError, match="an axis cannot set a shape"):
        sweep(lambda a, b: a if b else 0, AXES)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: sweep(lambda a, b: a * x, AXES))(1.0)
    with pytest.raises(ValueError, match="rbg key"):
        sweep(noisy, AXES, key=jax.random.key(0, impl="rbg"))


def test_only_missing_or_damaged_chunks_are_computed_again(tmp_path, calls):
    def run(chunk_size=4):
        calls.clear()
        return sweep(noisy, AXES, key=jax.random.key(0), chunk_size=chunk_size, directory=tmp_path)

    expected = run()
    chunks = sorted(tmp_path.glob("chunk_*.npz"))
    assert len(chunks) == len(calls) > 3
    xarray.testing.assert_identical(run(), expected)
    assert not calls

    chunks[0].unlink()
    chunks[1].write_bytes(chunks[1].read_bytes()[:-30])
    shutil.copy(chunks[3], chunks[2])
    with pytest.warns(RuntimeWarning, match="cut off or damaged"):
        xarray.testing.assert_identical(run(), expected)
    assert len(calls) == 3

    chunks[0].unlink()
    xarray.testing.assert_identical(run(chunk_size=8), expected)
    assert calls


def test_finished_chunks_survive_a_full_disk(tmp_path, monkeypatch, calls):
    room, replace = iter(range(3)), os.replace

    def until_full(source, target):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", until_full)
        with pytest.raises(OSError, match=r"(?s)No space left.*The same call goes on"):
            sweep(product, AXES, chunk_size=1, directory=tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".npz", ".npz"]
    calls.clear()
    found = sweep(product, AXES, chunk_size=1, directory=tmp_path)
    assert len(calls) == 13
    xarray.testing.assert_identical(found, sweep(product, AXES, chunk_size=4))


def make_function(table=(0.0,) * 2000, nested=2.0, operation=jnp.sin, output="x", fed=1.0, steps=2):
    table, constants = np.array(table, np.float32), np.full(50, nested, np.float32)
    inner = jax.jit(lambda x: operation(x * constants).sum())

    def function(key, a, b):
        a = jax.lax.fori_loop(0, steps, lambda _, x: x + OFFSET, a)
        like = jax.ShapeDtypeStruct((), a.dtype)
        a = jax.pure_callback(lambda x: np.asarray(x) * fed, like, a, vmap_method="expand_dims")
        return {output: inner(a) + jnp.asarray(table)[b] + jax.random.uniform(key)}

    return function


def test_another_sweeps_directory_is_refused(tmp_path, monkeypatch):
    def run(function=None, axes=AXES, seed=0):
        key = jax.random.key(seed)
        return sweep(function or make_function(), axes, key=key, directory=tmp_path, chunk_size=15)

    expected = run()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change in [
        {"table": np.eye(2000)[1000]},
        {"nested": 2.000001},
        {"operation": jnp.cos},
        {"output": "y"},
        {"fed": 2.0},
        {"steps": 3},
    ]:
        with pytest.raises(ValueError, match="made with another function"):
            run(make_function(**change))
    for axes in [AXES | {"b": [1, 2, 4]}, AXES | {"b": [1, 2]}, dict(reversed(AXES.items()))]:
        with pytest.raises(ValueError, match="made with other axes"):
            run(axes=axes)
    with pytest.raises(ValueError, match="made with another key"):
        run(seed=1)
    with jax.enable_x64(True), pytest.raises(ValueError, match="made with another precision"):
        run()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="another function"):
        patch.setitem(globals(), "OFFSET", 2.0)
        run()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    xarray.testing.assert_identical(run(), expected)


def test_a_model_inside_a_planner_is_part_of_the_function(tmp_path, monkeypatch):
    def run(reward, discount=0.9):
        walk = jaxplan.Simulator(lambda key, _, state, action: (state, reward, True), 1)

        def function(key, state):
            return jaxplan.estimate_value(key, walk, lambda *_: 0, state, discount, num_rollouts=2)

        sweep(function, {"state": [0]}, key=jax.random.key(0), directory=tmp_path)

    monkeypatch.setattr(schedule, "prepare", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            run(1.0)
    for arguments in [(2.0,), (1.0, 0.8)]:
        with pytest.raises(ValueError, match="another function"):
            run(*arguments)


def test_a_tampered_directory_is_refused(tmp_path):
    def run(name, axes=AXES):
        sweep(product, axes, chunk_size=4, directory=tmp_path / name)

    run("ours")
    run("theirs", AXES | {"b": [4, 5, 6]})
    shutil.copy(next((tmp_path / "theirs").glob("*.npz")), tmp_path / "ours")
    with pytest.raises(ValueError, match="belongs to another sweep"):
        run("ours")
    manifest = tmp_path / "ours" / "sweep.json"
    text = manifest.read_text()
    for changed, message in [
        (text[:50], "cut off or damaged"),
        ("[]", "not written by jaxplan.sweep"),
        (json.dumps(json.loads(text) | {"version": 99}), "format version 99"),
    ]:
        manifest.write_text(changed)
        with pytest.raises(ValueError, match=message):
            run("ours")
    manifest.unlink()
    with pytest.raises(ValueError, match=r"chunks but no sweep\.json"):
        run("ours")


@pytest.mark.parametrize("version", range(1, directory.VERSION + 1))
def test_directories_of_every_version_still_resume(version, tmp_path, monkeypatch, calls):
    # A function's trace, and so its fingerprint, may differ between versions of JAX.
    monkeypatch.setattr(sys.modules[sweep.__module__], "fingerprint", lambda *_: "fixed")
    folder = shutil.copytree(FORMATS / f"directory-{version}", tmp_path / "copy")
    found = sweep(product, AXES, directory=folder)
    assert not calls
    assert (found["product"] == np.outer(*AXES.values())).all()


def test_a_status_vouches_only_for_its_own_record():
    def mixed(x):
        return {"record": {"status": 4 * (x == -2), "gap": x * jnp.nan}, "root": jnp.sqrt(x)}

    with pytest.warns(RuntimeWarning, match=r"2 of 3 members.*NaN in root at \(x=-1.0\)$"):
        sweep(mixed, {"x": [-2.0, -1.0, 1.0]})
