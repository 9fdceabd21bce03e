import os

import jax
import numpy as np
import pytest

# The tests mostly compile, and already run a process on each core.
os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
