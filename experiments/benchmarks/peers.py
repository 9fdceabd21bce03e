"""Other solvers, each with its best settings. Building their models is not timed."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import mdpsolver
import numpy as np
import scipy.sparse
from jaxdp.mdp import MDP
from jaxdp.planning import PolicyIteration
from quantecon.markov import DiscreteDP
from timing import best_time
from workloads import Workload

# A peer that loops in Python takes members until this is spent, and its time is scaled up.
SECONDS_PER_PEER = 0.7
_LARGEST_FOR_POLICY_ITERATION = 10_000
_LEAST_PAIRS_NOT_WARMED = 100_000
_MOST_ENTRIES_AS_LISTS = 2**22
_MOST_ENTRIES_FOR_JAXDP = 2**25


class Timing(NamedTuple):
    """The seconds that a peer takes per member, and its values for the first members."""

    name: str
    seconds: float
    values: np.ndarray


def time_peers(work: Workload, tolerances: np.ndarray) -> Iterator[Timing]:
    """Every peer that suits `work`, asked for an error of at most `tolerances` in each member."""
    states, actions = work.rewards.shape[1:]
    # Two sweeps would take minutes there.
    huge = states * actions > 10**6
    methods: dict[str, dict[str, Any]] = {
        f"QuantEcon MPI k={k}": {"method": "mpi", "k": k} for k in (2, 20, 100)[huge:]
    }
    if states <= _LARGEST_FOR_POLICY_ITERATION:
        methods["QuantEcon PI"] = {"method": "pi"}
    for name, options in methods.items():
        yield _looped(name, work, lambda i, o=options: _quantecon(work, i, tolerances[i], o))  # type: ignore[misc]
    if work.probabilities[0].size <= _MOST_ENTRIES_AS_LISTS:
        yield _looped("mdpsolver MPI", work, lambda i: _mdpsolver(work, i, tolerances[i]))
    if work.next_states is None and actions * states**2 <= _MOST_ENTRIES_FOR_JAXDP // 64:
        yield _jaxdp(work)


def _looped(name: str, work: Workload, prepare: Callable[[int], Callable[[], Any]]) -> Timing:
    if work.rewards[0].size < _LEAST_PAIRS_NOT_WARMED:
        prepare(0)()
    deadline = time.perf_counter() + SECONDS_PER_PEER
    seconds, values = 0.0, []
    for index in range(len(work.discounts)):
        solve = prepare(index)
        start = time.perf_counter()
        values.append(solve())
        seconds += time.perf_counter() - start
        if time.perf_counter() > deadline and index >= 2:
            break
    return Timing(name, seconds / len(values), np.array(values))


def _quantecon(work: Workload, index: int, tolerance: float, options: dict) -> Callable[[], Any]:
    table, rewards, discount = work.member(index)
    if work.next_states is None:
        problem = DiscreteDP(rewards, table, discount)
    else:
        starts = np.arange(0, table.size + 1, table.shape[-1])
        rows = scipy.sparse.csr_matrix((table.flatten(), work.next_states.flatten(), starts))
        states, actions = np.indices(rewards.shape).reshape(2, -1)
        problem = DiscreteDP(rewards.ravel(), rows, discount, states, actions)
    # Its helpers compile on first use.
    problem.compute_greedy(np.zeros(len(rewards)))
    # Its policy iteration can go round tied actions for ever.
    most = 300 if options["method"] == "pi" else 10**5
    return lambda: problem.solve(epsilon=2 * tolerance, max_iter=most, **options).v


def _mdpsolver(work: Workload, index: int, tolerance: float) -> Callable[[], Any]:
    table, rewards, discount = work.member(index)
    columns = np.indices(table.shape)[-1] if work.next_states is None else work.next_states[0]
    if work.next_states is None and (table == 0).any():
        width = (table > 0).sum(-1).max()
        columns = np.sort(np.argsort(-table, -1)[..., :width], -1)
        table = np.take_along_axis(table, columns, -1)
    model = mdpsolver.model()
    model.mdp(
        discount=discount,
        rewards=rewards.tolist(),
        tranMatProbs=table.tolist(),
        tranMatColumns=columns.tolist(),
    )

    def solve() -> Any:
        model.solve(tolerance=tolerance, makeFinalCheck=False, parallel=table.size > 10**5)
        return model.getValueVector()

    return solve


def _jaxdp(work: Workload) -> Timing:
    """Its policy iteration, run until the policy is stable, under `jit` and `vmap`."""
    count = min(len(work.discounts), _MOST_ENTRIES_FOR_JAXDP // work.probabilities[0].size)
    states, actions = work.rewards.shape[1:]

    def solve(table: jax.Array, rewards: jax.Array, discount: Any) -> jax.Array:
        paid = jnp.broadcast_to(rewards.T[..., None], (actions, states, states))
        start = jnp.full(states, 1 / states)
        mdp = MDP(transition=table, reward=paid, initial=start, terminal=0 * start)  # type: ignore[call-arg]
        planner = PolicyIteration(gamma=discount)
        first = planner.init(mdp, jax.nn.one_hot(rewards.argmax(1), actions).T)

        def improve(carry: tuple) -> tuple:
            state = planner.update(mdp, carry[0])
            return state, (state.policy != carry[0].policy).any()

        return jax.lax.while_loop(lambda carry: carry[1], improve, (first, True))[0].v_val

    members = zip(*map(work.member, range(count)), strict=True)
    table, rewards, discounts = (jnp.asarray(np.array(part)) for part in members)
    arguments = (table.transpose(0, 2, 3, 1), rewards, discounts)
    chex.disable_asserts()
    try:
        batched = jax.jit(jax.vmap(solve))
        values = np.asarray(batched(*arguments))
    finally:
        chex.enable_asserts()
    return Timing("jaxdp PI", best_time(lambda: batched(*arguments)) / count, values)
