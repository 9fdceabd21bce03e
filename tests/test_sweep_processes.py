"""Sweeps in real processes: killed, on several devices, and two at once on loopback."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import xarray

import jaxplan

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def script():
    import sweep_script

    return sweep_script


@pytest.fixture(scope="module")
def unbroken(script):
    return script.run(chunk_size=1)


@pytest.fixture
def start(script):
    started = []

    def start(*arguments, devices=1):
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
            "PYTHONPATH": os.pathsep.join([str(Path(jaxplan.__file__).parents[1]), *sys.path]),
            "PYTHONHASHSEED": str(len(started) + 1),
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
        }
        command = [sys.executable, script.__file__, *map(str, arguments)]
        started.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_sweep_killed_at_random_moments_goes_on(tmp_path, script, start, unbroken):
    def stored():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("chunks/*.npz")}

    rng = np.random.default_rng(0)
    for _ in range(2):
        enough, deadline = len(stored()) + rng.integers(1, 20), time.monotonic() + 120
        process = start(tmp_path)
        while len(stored()) < enough:
            assert process.poll() in (None, 0) and time.monotonic() < deadline
            time.sleep(0.005 if stored() else 0.02)
        process.send_signal(signal.SIGKILL)
        process.wait()
        # A starved test may kill too late, and the next process must still have work to do.
        for path in sorted(stored())[60:]:
            path.unlink()
    kept = stored()
    found = script.run(chunk_size=1, directory=tmp_path / "chunks")
    xarray.testing.assert_identical(found, unbroken)
    assert kept.items() <= stored().items()


def test_two_processes_with_several_devices_agree_with_one(tmp_path, script, start, unbroken):
    # JAX's collectives on a CPU listen on the address of the machine's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("the processes would not stay on loopback")
    script.run(chunk_size=1, directory=tmp_path / "chunks")
    for path in sorted(tmp_path.glob("chunks/*.npz"))[15:]:
        path.unlink()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [start(tmp_path, "--process", i, "--port", port, devices=2 + i) for i in range(2)]
    for index, process in enumerate(processes):
        output = process.communicate(timeout=240)[0]
        assert process.returncode == 0
        assert "ValueError: process 1 called sweep with another key" in output
        assert output.count("File too large") == 2
        assert ("OSError: in process 0" in output) == (index == 1)
        assert {"8.0", "wide True"} <= set(output.splitlines())
        for name in ("plain", "resumed"):
            found = jaxplan.load(tmp_path / f"{name}-{index}.nc")
            xarray.testing.assert_allclose(found, unbroken, rtol=1e-5, atol=1e-5)
            xarray.testing.assert_identical(found["bits"], unbroken["bits"])
    assert not (tmp_path / "unused").exists()
    resumed = script.run(directory=tmp_path / "chunks")
    xarray.testing.assert_identical(resumed, jaxplan.load(tmp_path / "resumed-1.nc"))
