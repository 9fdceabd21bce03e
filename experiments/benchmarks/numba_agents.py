"""The background planners as Numba loops over runs, for a deterministic maze and a known model.

`moves[state, action]` is the next state, or -1 at the goal, which pays 1. Each function returns
the updates made and the reward earned by each run.
"""

import numba
import numpy as np

DISCOUNT, STEP_SIZE, EPSILON = 0.95, 0.1, 0.1
inline = numba.njit(inline="always", fastmath=True)
threaded = numba.njit(parallel=True, fastmath=True)


def seeds(runs, xorshift):
    """A row for each run: the state of a xorshift generator, or nothing for Numba's own."""
    return np.random.default_rng(0).integers(1, 2**63, (runs, int(xorshift)), np.uint64)


@inline
def below(luck, count):
    if len(luck) == 0:
        # Several times as fast as randint.
        return int(np.random.random() * count)
    x = luck[0]
    x ^= x << np.uint64(13)
    x ^= x >> np.uint64(7)
    x ^= x << np.uint64(17)
    luck[0] = x
    return np.int64(((x >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32))


@inline
def best(q, state):
    top = q[state, 0]
    for action in range(1, q.shape[1]):
        top = max(top, q[state, action])
    return top


@inline
def target(q, successor):
    return 1.0 if successor < 0 else DISCOUNT * best(q, successor)


@inline
def choose(luck, q, state, epsilon):
    if below(luck, 10**9) < epsilon * 1e9:
        return below(luck, q.shape[1])
    top, ties = best(q, state), 0
    for action in range(q.shape[1]):
        ties += q[state, action] == top
    left = below(luck, ties)
    for action in range(q.shape[1]):
        left -= q[state, action] == top
        if left < 0:
            return action
    return 0


@threaded
def dyna(lucks, moves, start, steps, planning_steps, bonus):
    states, actions = moves.shape
    earned = np.zeros(len(lucks))
    for run in numba.prange(len(lucks)):
        luck = lucks[run].copy()
        q, last = np.zeros((states, actions)), np.zeros((states, actions), np.int32)
        model, tried = np.zeros((states, actions), np.int32), np.zeros((states, actions), np.int32)
        visited, num_tried = np.zeros(states, np.int32), np.zeros(states, np.int32)
        state, num_visited = start, 0
        for step in range(1, steps + 1):
            action = choose(luck, q, state, EPSILON)
            successor = moves[state, action]
            q[state, action] += STEP_SIZE * (target(q, successor) - q[state, action])
            if num_tried[state] == 0:
                visited[num_visited] = state
                num_visited += 1
                if bonus > 0:
                    num_tried[state] = actions
                    for other in range(actions):
                        tried[state, other], model[state, other] = other, state
            if bonus == 0 and last[state, action] == 0:
                tried[state, num_tried[state]] = action
                num_tried[state] += 1
            model[state, action], last[state, action] = successor, step
            for _ in range(planning_steps):
                s = visited[below(luck, num_visited)]
                a = tried[s, below(luck, num_tried[s])]
                extra = bonus * np.sqrt(step - last[s, a]) if bonus > 0 else 0.0
                q[s, a] += STEP_SIZE * (target(q, model[s, a]) + extra - q[s, a])
            earned[run] += successor < 0
            state = start if successor < 0 else successor
    return np.full(len(lucks), steps * (planning_steps + 1)), earned


@inline
def push(heap, priorities, places, size, pair, priority):
    hole = places[pair]
    if hole >= 0 and priorities[hole] >= priority:
        return size
    if hole < 0:
        hole, size = size, size + 1
    while hole > 0 and priorities[(hole - 1) >> 1] < priority:
        parent = (hole - 1) >> 1
        heap[hole], priorities[hole], places[heap[parent]] = heap[parent], priorities[parent], hole
        hole = parent
    heap[hole], priorities[hole], places[pair] = pair, priority, hole
    return size


@inline
def pop(heap, priorities, places, size):
    first, last, priority, hole = heap[0], heap[size - 1], priorities[size - 1], 0
    while 2 * hole + 2 < size:
        child = 2 * hole + 1
        child += child + 2 < size and priorities[child + 1] > priorities[child]
        if priorities[child] <= priority:
            break
        heap[hole], priorities[hole], places[heap[child]] = heap[child], priorities[child], hole
        hole = child
    heap[hole], priorities[hole], places[last] = last, priority, hole
    places[first] = -1
    return first


@threaded
def sweeping(lucks, moves, start, steps, planning_steps, threshold):
    states, actions = moves.shape
    updates, earned = np.zeros(len(lucks), np.int64), np.zeros(len(lucks))
    for run in numba.prange(len(lucks)):
        luck = lucks[run].copy()
        q, model = np.zeros((states, actions)), np.full((states, actions), -2, np.int32)
        heap, priorities = np.zeros(moves.size, np.int32), np.zeros(moves.size)
        places, links = np.full(moves.size, -1, np.int32), np.zeros(moves.size, np.int32)
        heads, state, size = np.full(states, -1, np.int32), start, 0
        for _ in range(steps):
            action = choose(luck, q, state, EPSILON)
            successor, pair = moves[state, action], state * actions + action
            if model[state, action] == -2 and successor >= 0:
                links[pair], heads[successor] = heads[successor], pair
            model[state, action] = successor
            error = abs(target(q, successor) - q[state, action])
            if error > threshold:
                size = push(heap, priorities, places, size, pair, error)
            for _ in range(planning_steps):
                if size == 0:
                    break
                s, a = divmod(pop(heap, priorities, places, size), actions)
                size -= 1
                q[s, a] += STEP_SIZE * (target(q, model[s, a]) - q[s, a])
                updates[run] += 1
                link, ahead = heads[s], target(q, s)
                while link >= 0:
                    error = abs(ahead - q.ravel()[link])
                    if error > threshold:
                        size = push(heap, priorities, places, size, link, error)
                    link = links[link]
            earned[run] += successor < 0
            state = start if successor < 0 else successor
    return updates, earned


@threaded
def q_planning(lucks, moves, live, start, updates):
    """In place of the reward earned, it returns the start's value."""
    found = np.zeros(len(lucks))
    for run in numba.prange(len(lucks)):
        luck = lucks[run].copy()
        q = np.zeros(moves.shape)
        for _ in range(updates):
            s, a = live[below(luck, len(live))], below(luck, moves.shape[1])
            q[s, a] += STEP_SIZE * (target(q, moves[s, a]) - q[s, a])
        found[run] = best(q, start)
    return np.full(len(lucks), updates), found


@threaded
def rtdp(lucks, moves, start, steps):
    earned = np.zeros(len(lucks))
    for run in numba.prange(len(lucks)):
        luck = lucks[run].copy()
        q, values, state = np.ones(moves.shape), np.ones(len(moves)), start
        for _ in range(steps):
            for action in range(moves.shape[1]):
                successor = moves[state, action]
                q[state, action] = 1.0 if successor < 0 else DISCOUNT * values[successor]
            values[state] = best(q, state)
            successor = moves[state, choose(luck, q, state, 0.0)]
            earned[run] += successor < 0
            state = start if successor < 0 else successor
    return np.full(len(lucks), steps * moves.shape[1]), earned
