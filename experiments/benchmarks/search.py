"""Times `jaxplan.mcts` beside mctx on the Dyna maze, with exact leaf values and answers checked."""

import argparse
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mctx
import numpy as np
from timing import added_memory, best_time, one_time

import jaxplan

DISCOUNT = 0.95
SIMULATIONS = 256
BUDGETS = (256, 1024, 4096, 16384)
TARGET = 4
# mctx has no terminal nodes and goes on below the goal, so a cap on its depth speeds it up.
MCTX_DEPTHS = (None, 16)


class Maze:
    """The searches to time, in the precision that is enabled, and the exact answers."""

    def __init__(self, roots: int, seed: int) -> None:
        self.mdp = jaxplan.examples.gridworld()
        self.values = jaxplan.solve(self.mdp, DISCOUNT).values
        open_cells = np.flatnonzero(~np.asarray(self.mdp.terminal))
        self.states = jnp.asarray(np.resize(open_cells, roots), jnp.int32)
        self.keys = jax.random.split(jax.random.key(seed), roots)
        self.q_values = np.asarray(jaxplan.q_values(self.mdp, self.values, DISCOUNT)[self.states])

    def ours(self, keys: jax.Array, states: jax.Array, simulations: int = SIMULATIONS) -> jax.Array:
        return jaxplan.mcts(
            keys, self.mdp, states, DISCOUNT, num_simulations=simulations, leaf_values=self.values
        ).action

    def peer(
        self, policy: Callable, max_depth: int | None, keys: jax.Array, states: jax.Array
    ) -> jax.Array:
        """mctx, which is told that the maze is deterministic and draws nothing."""
        mdp, priors = self.mdp, jnp.zeros((len(states), self.mdp.num_actions))

        def step(_params, _key, action, state):
            moved, over = mdp.next_states[state, action, 0], mdp.terminal[state]
            reward = jnp.where(over, 0, mdp.transition_rewards[state, action, 0])
            moved = jnp.where(over, state, moved)
            discount = jnp.where(mdp.terminal[moved], 0, DISCOUNT).astype(reward.dtype)
            output = mctx.RecurrentFnOutput(
                reward=reward, discount=discount, prior_logits=priors, value=self.values[moved]
            )
            return output, moved

        root = mctx.RootFnOutput(prior_logits=priors, value=self.values[states], embedding=states)
        return policy(None, keys[0], root, step, SIMULATIONS, max_depth=max_depth).action

    def measure(
        self, name: str, search: Callable, simulations: int = SIMULATIONS, checked: bool = True
    ) -> float:
        """Prints a line on `search(keys, states)`, and returns its simulations a second."""
        call = functools.partial(search, self.keys, self.states)
        first, memory, seconds = one_time(call), added_memory(call), best_time(call)
        chosen = np.take_along_axis(self.q_values, np.asarray(call())[:, None], 1)[:, 0]
        wrong = np.mean(chosen < self.q_values.max(1) - 1e-4)
        rate = len(self.states) * simulations / seconds
        print(
            f"  {name:38} {rate / 1e6:7.3f} M simulations/s, {1e6 / rate:7.3f} us each; "
            f"{wrong:5.1%} wrong; first call {first:.1f} s; adds {memory / 1e6:,.0f} MB",
            flush=True,
        )
        if checked and wrong > 0.05:
            raise SystemExit(f"{name} chose wrongly at {wrong:.0%} of the roots")
        return rate


def compare(maze: Maze) -> None:
    """Prints each way to call jaxplan and each setting of mctx, then the ratios."""
    calls = {
        "direct": maze.ours,
        "jit": jax.jit(maze.ours),
        "jit(vmap)": jax.jit(jax.vmap(maze.ours)),
    }
    rates = {name: maze.measure(f"jaxplan, {name}", call) for name, call in calls.items()}
    policies = {
        "muzero": functools.partial(mctx.muzero_policy, dirichlet_fraction=0.0, temperature=0.0),
        "gumbel_muzero": functools.partial(mctx.gumbel_muzero_policy, gumbel_scale=0.0),
    }
    fastest = max(
        maze.measure(
            f"mctx {name}, max_depth={depth}",
            jax.jit(functools.partial(maze.peer, policy, depth)),
            checked=False,
        )
        for name, policy in policies.items()
        for depth in MCTX_DEPTHS
    )
    ratios = ", ".join(f"{name} {rate / fastest:.1f}x" for name, rate in rates.items())
    print(f"  against the fastest mctx: {ratios}; target {TARGET}x direct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--roots", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.default_backend()}, {os.cpu_count()} cores")
    print("On a CPU a direct call runs a thread for each core; under jit, XLA alone decides.")
    for precision in ("float32", "float64"):
        print(f"{options.roots} roots x {SIMULATIONS} simulations, {precision}")
        with jax.enable_x64(precision == "float64"):
            compare(Maze(options.roots, options.seed))
    print(f"{options.roots} roots, larger budgets, float32")
    maze = Maze(options.roots, options.seed)
    for budget in BUDGETS:
        search = functools.partial(maze.ours, simulations=budget)
        maze.measure(f"jaxplan, {budget:,} simulations", search, budget)


if __name__ == "__main__":
    main()
