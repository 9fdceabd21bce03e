"""Random keys as users pass them."""

import jax
import jax.numpy as jnp
from jax import Array


def typed_keys(key: Array) -> Array:
    """`key` as a typed array `[...]`, whether it came from `jax.random.key` or `PRNGKey`."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype != jnp.uint32 or key.ndim == 0:
        raise ValueError(f"key must come from jax.random.key(seed); found {key!r}")
    return jax.random.wrap_key_data(key)
