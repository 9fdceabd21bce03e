"""A user's script, for `test_sweep_processes.py` to run, kill and run again."""

import argparse
import contextlib
import resource
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxplan

AXES = {"quits": np.linspace(0, 0.5, 13), "discount": np.linspace(0.5, 1, 11)}


def function(key, quits, discount):
    plan = jaxplan.backward_induction(jaxplan.examples.taxi(quits), 3, discount)
    return {"plan": plan, "bits": jax.random.bits(key, (2,), np.uint32), "late": discount > 0.7}


def run(seed=0, **options):
    return jaxplan.sweep(function, AXES, key=jax.random.key(seed), **options)


@contextlib.contextmanager
def full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def report(call):
    try:
        call()
    except Exception as error:
        print(f"{type(error).__name__}: {error}")


def as_one_of_two(folder, process, port):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # Only process 0 needs to see the directory.
    chunks = folder / ("chunks" if process == 0 else "unused")
    report(lambda: run(seed=process))
    with full_disk():
        report(lambda: run(chunk_size=6, directory=chunks))
    jaxplan.save(folder / f"plain-{process}.nc", run(chunk_size=6))
    jaxplan.save(folder / f"resumed-{process}.nc", found := run(chunk_size=6, directory=chunks))
    with full_disk():
        report(lambda: jaxplan.save(folder / f"resumed-{process}.nc", found))
    solved = jaxplan.sweep(lambda a: jnp.linalg.inv(a * jnp.eye(2)), {"a": [2.0] * 8}, chunk_size=2)
    print(solved["result"].sum().item())
    wide = jaxplan.sweep(lambda a: a + jnp.arange(1_200_000), {"a": [1, 2, 3]})["result"].values
    print("wide", (wide == np.add.outer([1, 2, 3], np.arange(1_200_000))).all())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--process", type=int)
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    if options.process is None:
        run(chunk_size=1, directory=options.folder / "chunks")
    else:
        as_one_of_two(options.folder, options.process, options.port)
