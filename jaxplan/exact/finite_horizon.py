"""Planning over a fixed number of steps."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxplan.exact.chunks import block_of, layout_of, start_values, under_policy
from jaxplan.exact.solution import FiniteHorizonSolution
from jaxplan.models.mdp import MDP
from jaxplan.models.status import Status
from jaxplan.operators.batching import Arrays, map_members, run_job
from jaxplan.operators.block import Block, add_exactly, finite_part
from jaxplan.operators.greedy import action_gap, greedy
from jaxplan.operators.lanes import every, largest, pick, some
from jaxplan.operators.problem import Problem, blank_invalid, static_count

# Up to here, float32 backups lose less than its default tolerance in all but contrived models.
_LONGEST_PLAIN_FLOAT32 = 64


def backward_induction(
    mdp: MDP,
    horizon: int,
    discount: ArrayLike = 1.0,
    *,
    terminal_values: ArrayLike | None = None,
    policy: ArrayLike | None = None,
) -> FiniteHorizonSolution:
    """The best expected total over `horizon` steps, and the best action at each step.

    Args:
        mdp: a model or a batch of them.
        horizon: T, static under `jit`.
        discount: `[...]`.
        terminal_values: `[..., S]`, paid after the last step unless the episode has ended. The
            default is 0. -inf marks a state in which the last step must not end.
        policy: `[..., S]` or `[..., S, A]`, to follow at every step instead of the best action.

    >>> import jaxplan
    >>> jaxplan.backward_induction(jaxplan.examples.taxi(), 2).policy.tolist()
    [[1, 1, 1], [1, 0, 1]]
    """
    problem = Problem(mdp, discount)
    horizon = static_count("horizon", horizon)
    if terminal_values is not None:
        problem.values("terminal_values", terminal_values, infinite=True)
    if policy is not None:
        problem.policy("policy", policy)
    fields = run_job(_job, problem.arrays(), horizon, differentiable=True)
    if policy is not None:
        fields["policy"] = problem.given_policy(fields["status"], (horizon,))
    return FiniteHorizonSolution(**fields)


def _needs_two_floats(arrays: Arrays, horizon: int) -> bool:
    return arrays["discount"].dtype == np.float32 and horizon > _LONGEST_PLAIN_FLOAT32


def _job(arrays: Arrays, horizon: int) -> Arrays:
    following = "policy" in arrays or "weights" in arrays
    products = not following and not _needs_two_floats(arrays, horizon)
    return map_members(_induct, arrays, horizon, layout_of(arrays, products))


def _induct(arrays: Arrays, horizon: int) -> Arrays:
    whole = block_of(arrays)
    block = under_policy(whole, arrays)
    back_up = _two_float_backup if _needs_two_floats(arrays, horizon) else _plain_backup

    def step(carry: tuple, _: None) -> tuple[tuple, Arrays]:
        (high, low), bound = carry
        base, scores, error = back_up(block, finite_part(high), finite_part(low))
        overflowed = some(some(block.allowed & ~jnp.isfinite(scores)))
        scores += block.infinities(high)
        policy = greedy(block.comparable(scores))
        best = pick(scores, policy)
        finite = jnp.isfinite(best)
        moved = add_exactly(base, finite_part(best))
        values = jnp.where(finite, moved[0], best)

        rivals = jnp.where(jnp.isfinite(scores), scores + error, -jnp.inf)
        lost = jnp.maximum(largest(rivals - best), pick(error, policy))
        bound = arrays["discount"] * bound + largest(jnp.where(finite, lost, 0))
        bound = jnp.where(overflowed, jnp.inf, bound)
        gap = action_gap(scores if block is whole else whole.q_values(high))
        row = {
            "values": values,
            "policy": policy,
            "action_gap": jnp.where(finite, gap, jnp.nan),
            "error_bound": bound + largest(abs(moved[1])),
        }
        return ((values, moved[1]), bound), row

    last = start_values(block, arrays)
    start = ((last, jnp.zeros_like(last)), jnp.zeros_like(arrays["discount"]))
    rows = jax.lax.scan(step, start, length=horizon, reverse=True)[1]
    values = jnp.concatenate([rows["values"], last[None]])
    bound = jnp.nan_to_num(rows["error_bound"], nan=jnp.inf, posinf=jnp.inf).max(0, initial=0)
    status = jnp.where(every(values[0] == values[0]), int(Status.CONVERGED), int(Status.UNBOUNDED))
    status = jnp.where(bound < jnp.inf, status, int(Status.PRECISION_LIMIT)).astype(jnp.int32)
    return blank_invalid(arrays, rows | {"values": values, "error_bound": bound, "status": status})


def _plain_backup(block: Block, high: Array, low: Array) -> tuple[tuple, Array, Array]:
    """A base of zero, the action values, and a bound on the rounding in each."""
    zeros = jnp.zeros_like(high)
    error = block.backup_error(block.size, largest(abs(high)))
    return (zeros, zeros), block.mask(block.rewards + block.expect(high)), error


def _two_float_backup(block: Block, high: Array, low: Array) -> tuple[tuple, Array, Array]:
    """The same from a base near the result, so that rounding does not pile up over the steps."""
    rough = finite_part(largest(_plain_backup(block, high, low)[1]))
    base = (jax.lax.stop_gradient(rough), jnp.zeros_like(rough))
    return base, *block.advantages((high, low), base)
