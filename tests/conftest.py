import os

import jax
import numpy as np
import pytest

# The tests mostly compile, and already run a process on each core. Unoptimised code compiles four
# times as fast. OPTIMISED=1 tests the code that users get instead.
flags = ["--xla_cpu_parallel_codegen_split_count=1"]
if not os.getenv("OPTIMISED"):
    flags.append("--xla_backend_optimization_level=0")
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([os.getenv("XLA_FLAGS", ""), *flags])
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def precision(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
