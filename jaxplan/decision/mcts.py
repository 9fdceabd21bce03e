"""Monte-Carlo tree search: selection, expansion, a rollout and backup, repeated.

Every step of every simulation is drawn afresh from the model. The tree only keeps the returns that
followed each action at each node.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxplan.decision.records import Decision
from jaxplan.decision.returns import TYPICAL_STEPS, Episode
from jaxplan.decision.tree import Edges, Tree
from jaxplan.models.mdp import MDP
from jaxplan.models.simulator import Simulator
from jaxplan.operators.batching import Arrays
from jaxplan.operators.bits import scramble
from jaxplan.operators.in_place import in_any_lane
from jaxplan.operators.lanes import some, total, where_lanes
from jaxplan.operators.problem import static_count
from jaxplan.operators.sampling import Noise, draw_best, entry
from jaxplan.tasks.member import Member
from jaxplan.tasks.task import Task

DEFAULT_EXPLORATION = {"ucb": 2**0.5, "epsilon_greedy": 0.3}
# Visits are counted in floats.
_MOST_SIMULATIONS = 2**24
_CPU_LANES = 32
_NODES_PER_WIDTH = 16
_WIDEST_ON_CPU = 2**16


def mcts(
    key: Array,
    model: MDP | Simulator,
    state: Any,
    discount: ArrayLike,
    *,
    num_simulations: int,
    max_depth: ArrayLike | None = None,
    exploration: ArrayLike | None = None,
    tree_policy: Literal["ucb", "epsilon_greedy"] = "ucb",
    rollout_policy: Any = None,
    leaf_values: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    horizon: ArrayLike | None = None,
    choose_by: Literal["value", "visits"] = "value",
    merge_states: bool = True,
    backup: Literal["best", "mean"] = "best",
) -> Decision:
    """The action that Monte-Carlo tree search finds best, ties at random.

    Args:
        key, model, state, discount: as in `estimate_q_values`.
        num_simulations: in all, static under `jit`. Each adds at most one node.
        max_depth: `[...]`, the most steps that a simulation takes in the tree. None is no limit.
        exploration: `[...]`. For "ucb" it is c in `mean + c * range * sqrt(log(N) / n)`, where the
            range is that of the returns seen at the node, and the default is sqrt(2). For
            "epsilon_greedy" it is the chance of a random action, and the default is 0.3.
        tree_policy: how to select in the tree. Both try each allowed action first.
        rollout_policy: a table or `(key, state) -> action`, to follow below the tree. The default
            is any allowed action, each as likely.
        leaf_values: `[..., S]` or `state -> value`, used instead of a rollout. With a
            `rollout_policy` too, it values the state in which `horizon` stops the rollout.
        horizon: `[...]`, the most steps from the root, in the tree and below it together.
        choose_by: the highest mean return, or the most visits.
        merge_states: whether equal states at equal depths share a node, however they are reached.
        backup: "mean" passes returns up as they were drawn. "best" adds, at each node, how far the
            mean of the action taken is below the best, so exploring does not lower the values.
    """
    count = static_count("num_simulations", num_simulations, 1)
    if count > _MOST_SIMULATIONS:
        raise ValueError(f"num_simulations must be at most {_MOST_SIMULATIONS:,}; found {count}")
    _require_among("tree_policy", tree_policy, tuple(_TREE_POLICIES))
    _require_among("choose_by", choose_by, ("value", "visits"))
    _require_among("backup", backup, ("best", "mean"))
    task = Task(key, model, state, discount)
    task.horizon(horizon)
    if max_depth is not None:
        task.count("max_depth", max_depth, 1)
    if exploration is None:
        exploration = DEFAULT_EXPLORATION[tree_policy]
    if tree_policy == "ucb":
        task.number("exploration", exploration, "finite and not negative")
    else:
        task.number("exploration", exploration, "from 0 to 1 for 'epsilon_greedy'", 1)
    if rollout_policy is not None:
        task.policy("rollout_policy", rollout_policy)
    if callable(leaf_values):
        task.state_function("leaf_values", leaf_values)
    elif leaf_values is not None and isinstance(model, Simulator):
        raise ValueError("leaf_values must be a function state -> value for a Simulator")
    elif leaf_values is not None:
        task.values("leaf_values", leaf_values)

    estimates = leaf_values is not None
    rolls_out = rollout_policy is not None or not estimates
    options = _Options(
        count, tree_policy, choose_by, bool(merge_states), backup, rolls_out, estimates
    )
    # A node is so small that many take the room of one episode.
    width, work = -(-count // _NODES_PER_WIDTH), TYPICAL_STEPS * count
    cpu_width = min(_CPU_LANES * width, _WIDEST_ON_CPU)
    return Decision(
        **task.run(_search, options, width=width, work=work, cpu_width=cpu_width, sequential=True)
    )


def _require_among(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}; found {value!r}")


class _Options(NamedTuple):
    num_simulations: int
    tree_policy: str
    choose_by: str
    merge_states: bool
    backup: str
    rolls_out: bool
    estimates: bool


class _Path(NamedTuple):
    """The edge taken and the reward drawn at each depth.

    Members side by side share the longest `length`. The others go on with edges of no node.
    """

    edges: Array
    rewards: Array
    length: Array


class _Walk(NamedTuple):
    """A simulation in the tree: at `node`, or just out of it. `origin` is as in `Tree`."""

    node: Array
    origin: Array
    state: Any
    depth: Array
    done: Array
    sound: Array


def _search(member: Member, options: _Options) -> Arrays:
    count, allowed = options.num_simulations, member.sampler.allowed(member.state)
    limit, cuts_off = member.step_limit()
    deepest = jnp.minimum(member.arrays.get("max_depth", limit), limit)

    def simulate(number: Array, search: tuple) -> tuple:
        tree, path, sound, truncated = search
        # Selection: follow the tree policy until a step leaves the tree.
        leaf, path = _select(member, options, tree, path, number, deepest)
        # Expansion: the state reached becomes a node.
        grows = ~leaf.done & (leaf.depth < deepest)
        tree = tree.with_child(number + 1, leaf.origin, leaf.state, grows)
        # Rollout: estimate what follows.
        rest = _roll_out(member, options, leaf, number, limit)
        # Backup: each edge on the path gets the return from there on.
        tree = _back_up(member, options, tree, path, leaf.depth, rest.total)
        return tree, path, sound & leaf.sound & rest.sound, truncated | ~rest.over

    tree = Tree.empty(count + 1, len(allowed), member.state, member.dtype)
    path = _Path(jnp.zeros(count, jnp.int32), jnp.zeros(count, member.dtype), jnp.int32(0))
    start = tree, path, jnp.asarray(True), jnp.asarray(False)
    tree, _, sound, truncated = jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), simulate, start)

    root = tree.edges(jnp.int32(0))
    merits, tried = (
        root.advantages if options.choose_by == "value" else root.visits,
        root.visits > 0,
    )
    return {
        "action": draw_best(merits, tried, Noise.at(member.words, count, 0).for_action),
        "q_values": jnp.where(tried, root.mean, -jnp.inf),
        "visits": root.visits.astype(jnp.int32),
        "status": member.status(sound & jnp.isfinite(root.mean).all(), truncated & cuts_off),
    }


def _ucb(edges: Edges, allowed: Array, weight: Array, word: Array) -> Array:
    visits, visits_here = edges.visits, total(edges.visits)
    bounds = edges.advantages + weight * edges.spread * jnp.sqrt(jnp.log(visits_here) / visits)
    # Untried actions are due. So are those far behind, as the range may have missed a rare prize.
    due = allowed & (visits**2 * len(visits) <= weight**2 * visits_here)
    return draw_best(jnp.where(some(due), -visits, bounds), allowed, word)


def _epsilon_greedy(edges: Edges, allowed: Array, epsilon: Array, word: Array) -> Array:
    # The word's high bits decide whether to explore, and its remainder picks the action.
    explores = (scramble(word) >> 8).astype(edges.mean.dtype) < epsilon * 2**24
    scores = jnp.where(edges.visits == 0, jnp.inf, jnp.where(explores, 0, edges.advantages))
    return draw_best(scores, allowed, word)


_TREE_POLICIES = {"ucb": _ucb, "epsilon_greedy": _epsilon_greedy}


def _select(
    member: Member, options: _Options, tree: Tree, path: _Path, number: Array, deepest: Array
) -> tuple[_Walk, _Path]:
    """Where simulation `number` leaves the tree, and its path."""
    model, choose = member.sampler, _TREE_POLICIES[options.tree_policy]

    def descend(going: tuple) -> tuple:
        walk, path, noise = going
        step = path.length
        allowed, exploration = model.allowed(walk.state), member.arrays["exploration"]
        action = choose(tree.edges(walk.node), allowed, exploration, noise.for_action)
        state, reward, done = model.step(noise, walk.state, action)
        if not options.estimates:
            done |= model.is_spent(state)
        edge = walk.node * model.num_actions + action
        origin = step + 1 if options.merge_states else edge
        node = jnp.where(done | (step + 1 >= deepest), tree.none, tree.child(origin, state))
        moved = _Walk(node, origin, state, step + 1, done, walk.sound & some(allowed))
        path = _Path(path.edges.at[step].set(edge), path.rewards.at[step].set(reward), step + 1)
        walk = where_lanes(walk.node == tree.none, walk, moved)
        return walk, path, Noise.at(member.words, number, step + 1)

    zero = jnp.int32(0)
    root = _Walk(zero, zero, member.state, zero, jnp.asarray(False), jnp.asarray(True))
    start = root, path._replace(length=zero), Noise.at(member.words, number, zero)
    return jax.lax.while_loop(lambda c: in_any_lane(c[0].node != tree.none), descend, start)[:2]


def _roll_out(
    member: Member, options: _Options, leaf: _Walk, number: Array, limit: Array
) -> Episode:
    """The rest of the episode after `leaf`. It is not `over` if something was left out."""

    def advance(going: tuple) -> tuple:
        episode, step, noise = going
        return episode.advance(member, noise), step + 1, Noise.at(member.words, number, step + 1)

    episode = Episode.start(member, leaf.state)._replace(over=leaf.done)
    if options.rolls_out:
        start = episode, leaf.depth, Noise.at(member.words, number, leaf.depth)
        episode = jax.lax.while_loop(lambda c: ~c[0].over & (c[1] < limit), advance, start)[0]
    if not options.estimates:
        return episode
    function = member.function("leaf_values")
    value = function(episode.state) if function else entry(member.arrays["values"], episode.state)
    value = jnp.where(episode.over, 0, episode.weight * jnp.asarray(value, member.dtype))
    return episode._replace(total=episode.total + value, over=jnp.asarray(True))


def _back_up(
    member: Member, options: _Options, tree: Tree, path: _Path, depth: Array, value: Array
) -> Tree:
    """The tree after a simulation that earned `value` below `depth`."""

    def climb(climbed: Array, going: tuple[Tree, Array]) -> tuple[Tree, Array]:
        (tree, below), step = going, path.length - 1 - climbed
        edge, value = path.edges[step], path.rewards[step] + member.discount * below
        tree = tree.with_return(edge, value)
        if options.backup == "best":
            # Pass on the luck of this simulation, but not what it lost by exploring here.
            node, action = jnp.divmod(edge, member.sampler.num_actions)
            edges = tree.edges(node)
            value = (value - entry(edges.mean, action)) + edges.best
        return tree, jnp.where(step < depth, value, below)

    return jax.lax.fori_loop(jnp.int32(0), path.length, climb, (tree, value))[0]
