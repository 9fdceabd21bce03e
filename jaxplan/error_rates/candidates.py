"""What counts as a wrong choice."""

import jax.numpy as jnp
from jax import Array


def shortfalls(values: Array, allowed: Array) -> Array:
    """`[..., A]`, how far each candidate is below the best. Infinite where it is not allowed."""
    return jnp.where(allowed, _best(values, allowed) - values, jnp.inf)


def wrong_candidates(values: Array, allowed: Array, tolerance: Array) -> Array:
    """`[..., A]`, the allowed candidates that are more than `tolerance` below the best."""
    best, tolerance = _best(values, allowed), tolerance[..., None]
    # 0.70 is meant to be within 0.05 of 0.75, however the three numbers were rounded.
    rounding = jnp.finfo(values.dtype).eps * (abs(best) + tolerance)
    return allowed & (best - values > tolerance + jnp.minimum(rounding, tolerance))


def _best(values: Array, allowed: Array) -> Array:
    return jnp.where(allowed, values, -jnp.inf).max(-1, keepdims=True)
