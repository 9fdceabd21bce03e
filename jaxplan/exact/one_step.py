"""One backup, and what can be read from it. These functions can be differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact.chunks import block_of, layout_of, start_values
from jaxplan.models.checks import Checks, as_floats, as_numbers, common_batch, with_axes
from jaxplan.models.keys import typed_keys
from jaxplan.models.mdp import MDP
from jaxplan.models.numerics import working_dtype
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.greedy import greedy
from jaxplan.operators.lanes import largest, pick, total
from jaxplan.operators.problem import Problem, blank_invalid


def q_values(mdp: MDP, values: ArrayLike, discount: ArrayLike) -> Array:
    """Each action's reward plus the discounted expected value of the next state.

    Args:
        mdp: a model or a batch of them.
        values: `[..., S]`. An infinite or NaN value reaches only the actions that can lead to it.
            A terminal state counts as 0.
        discount: `[...]`.

    Returns:
        `[..., S, A]`, with -inf where the action is not allowed.
    """
    problem = Problem(mdp, discount)
    problem.values("values", values, nan=True)
    return run_job(_job, problem.arrays(), False, differentiable=True)["result"]


def bellman_residual(
    mdp: MDP, values: ArrayLike, discount: ArrayLike, *, policy: ArrayLike | None = None
) -> Array:
    """The backup of `values` less `values`: `[..., S]`, zero everywhere only for the true values.

    Args:
        mdp, values, discount: as in `q_values`.
        policy: back up under this policy, `[..., S]` or `[..., S, A]`, not the best action.
    """
    problem = Problem(mdp, discount)
    problem.values("values", values, nan=True)
    if policy is not None:
        problem.policy("policy", policy)
    return run_job(_job, problem.arrays(), True, differentiable=True)["result"]


def _job(arrays: Arrays, residual: bool) -> Arrays:
    model = {name: a for name, a in arrays.items() if name not in ("policy", "weights")}
    return map_members(_back_up, arrays, residual, layout_of(model, products=True))


def _back_up(arrays: Arrays, residual: bool) -> Arrays:
    block = block_of(arrays)
    scores = block.q_values(start_values(block, arrays))
    if not residual:
        return blank_invalid(arrays, {"result": scores.swapaxes(0, 1)})
    if "weights" in arrays:
        weights = arrays["weights"].swapaxes(0, 1)
        backup = total(weights * jnp.where((weights > 0) | jnp.isfinite(scores), scores, 0))
    else:
        backup = pick(scores, arrays["policy"]) if "policy" in arrays else largest(scores)
    backup = jnp.where(arrays.get("terminal", False), 0, backup)
    return blank_invalid(arrays, {"result": backup - arrays["values"]})


def greedy_policy(
    q_values: ArrayLike, *, incumbent: ArrayLike | None = None, key: Array | None = None
) -> Array:
    """The action with the highest value in each state.

    Args:
        q_values: `[..., S, A]`, without NaN.
        incumbent: `[..., S]`, actions to keep where they tie for best.
        key: `[...]`, to draw at random among the best where there is no incumbent to keep. Without
            it the lowest index wins.

    Returns:
        `[..., S]`.
    """
    scores = as_floats("q_values", q_values, working_dtype())
    if scores.ndim < 2 or scores.shape[-1] == 0:
        raise ValueError(f"q_values must have shape [..., S, A]; found {list(scores.shape)}")
    checks = Checks()
    checks.require(scores == scores, "q_values must not be NaN", ("state", "action"), scores)
    shapes = {"q_values": scores.shape[:-2]}
    if incumbent is not None:
        incumbent = with_axes("incumbent", as_numbers("incumbent", incumbent), scores.shape[-2:-1])
        shapes["incumbent"] = incumbent.shape[:-1]
        common_batch(shapes)
        incumbent = checks.indices("incumbent", incumbent, scores.shape[-1], ("state",))
    if key is not None:
        key = typed_keys(key)
        common_batch(shapes | {"key": key.shape})
    return _choose(scores, incumbent, key, np.True_ if checks.valid is None else checks.valid)


@jax.jit
def _choose(scores: Array, incumbent: Array | None, key: Array | None, valid: Array) -> Array:
    if key is not None:
        draw = jnp.vectorize(
            lambda k: jax.random.bits(k, scores.shape[-2:], jnp.uint32), signature="()->(s,a)"
        )
        lots = (draw(key) >> 8).astype(scores.dtype)
        best = scores == scores.max(-1, keepdims=True)
        if incumbent is not None:
            lots = jnp.where(jnp.arange(scores.shape[-1]) == incumbent[..., None], jnp.inf, lots)
        scores, incumbent = jnp.where(best, lots, -1), None
    if incumbent is not None:
        scores = jnp.broadcast_to(scores, jnp.broadcast_shapes(scores.shape, (*incumbent.shape, 1)))
        incumbent = jnp.broadcast_to(incumbent, scores.shape[:-1])
    return jnp.where(valid[..., None], greedy(jnp.moveaxis(scores, -1, 0), 0, incumbent), -1)
