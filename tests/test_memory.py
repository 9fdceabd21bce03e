"""What cannot fit is refused before it is allocated, with its size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxplan
from jaxplan import MDP

KEY = jax.random.key(0)


def hop(_, state, action):
    return state[None] // 2, jnp.ones(1), 1.0 * action


def ring(size, outcomes=1):
    shape = (size, 1, outcomes)
    return MDP.from_sparse(np.zeros(shape, int), np.full(shape, 1 / outcomes))


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (lambda: MDP.from_function(hop, 10**10, 10), "2.2 TB"),
        (lambda: MDP.from_dense(np.broadcast_to(1e-6, (10**6, 2, 10**6))), "8.0 TB"),
        (lambda: ring(10**5).to_dense(), "40.0 GB"),
        (lambda: MDP.from_function(hop, 10**5, 2, tabulate=False).to_dense(), "80.0 GB"),
        (lambda: jaxplan.stack([ring(10**5), ring(1, 10**5)]), "160.0 GB"),
        (lambda: jaxplan.examples.random_mdp(KEY, 10**6, 3), "12.0 TB"),
        (lambda: jaxplan.backward_induction(ring(10**4), 10**7), "1.2 TB"),
        (lambda: jaxplan.q_values(ring(10**5), 0, np.full(10**6, 0.5)), "400.0 GB"),
        (lambda: jaxplan.q_values(ring(3), np.zeros((10**6, 1, 3)), np.ones(10**6)), "8.0 TB"),
        (lambda: jaxplan.policy_iteration(ring(10**4), 0.5, record=10**9), "80.0 TB"),
        (lambda: jaxplan.rollout(KEY, ring(3), [0] * 3, 0, horizon=2 * 10**9), "26.0 GB"),
    ],
)
def test_refused_with_its_size(monkeypatch, call, size):
    monkeypatch.setenv("JAXPLAN_MEMORY_GB", "8")
    with pytest.raises(MemoryError, match=f"at least {size} of memory, past the limit of 8.0 GB"):
        call()


def test_working_arrays_count_too(monkeypatch):
    model = MDP.from_function(hop, 10**4, 100, tabulate=False)
    monkeypatch.setenv("JAXPLAN_MEMORY_GB", "0.01")
    with pytest.raises(ValueError, match="working arrays"):
        jaxplan.value_iteration(model, 0.5)


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("JAXPLAN_MEMORY_GB", "lots")
    with pytest.raises(ValueError, match="JAXPLAN_MEMORY_GB must be a positive number"):
        ring(2)
