"""The background planners as the textbook writes them, in plain Python, given jaxplan's luck.

A world is `(outcomes, start)`. `outcomes[state][action]` lists `(probability, reward, next state)`,
and the next state is None where the episode ends.
"""

import math
from collections import Counter, defaultdict

import numpy as np

from jaxplan.operators.bits import key_words, random_words


def scramble(word):
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        word = (word ^ word >> shift) * factor % 2**32
    return word


def nth(word, index):
    return scramble((word + index * 0x9E3779B9) % 2**32)


class Dice:
    """The random choices that a key gives to each step."""

    def __init__(self, key, steps):
        self.words = np.stack(random_words(key_words(key), np.arange(steps), 0), -1).tolist()

    def derived(self, step, use):
        return scramble(nth(self.words[step][0], use) ^ self.words[step][1])

    def among(self, step, choices):
        return choices[self.words[step][0] * len(choices) >> 32]

    def outcome(self, step, outcomes):
        uniform = self.words[step][1] / 2**32
        for probability, reward, successor in outcomes:
            uniform -= probability
            if uniform < 0:
                return reward, successor
        raise AssertionError("the probabilities do not sum to 1")

    def explores(self, step, epsilon):
        return self.derived(step, 0) >> 8 < epsilon * 2**24

    def pair(self, step, update, taken):
        index, rest = divmod(nth(self.derived(step, 3), update) * len(taken), 2**32)
        state = list(taken)[index]
        return state, taken[state][rest * len(taken[state]) >> 32]


class Table:
    def __init__(self, outcomes, discount, first=0.0):
        self.q = np.full((len(outcomes), len(outcomes[0])), float(first))
        self.counts = np.zeros(self.q.shape, int)
        self.discount = discount

    def target(self, outcomes):
        ahead = [0 if s is None else self.discount * self.q[s].max() for _, _, s in outcomes]
        total = sum(weight * (r + v) for (weight, r, _), v in zip(outcomes, ahead, strict=True))
        return total / sum(weight for weight, _, _ in outcomes)

    def update(self, state, action, target, step_size):
        self.q[state, action] += step_size * (target - self.q[state, action])
        self.counts[state, action] += 1

    def choose(self, dice, step, state, epsilon):
        row = self.q[state]
        best = np.flatnonzero(dice.explores(step, epsilon) | (row == row.max()))
        return int(dice.among(step, best))


class Model:
    """The last outcome of each pair, or in a stochastic world all of them."""

    def __init__(self, outcomes):
        self.last_only = all(len(pair) == 1 for state in outcomes for pair in state)
        self.seen = defaultdict(Counter)

    def record(self, pair, reward, successor, forget=False):
        if self.last_only or forget:
            self.seen[pair].clear()
        self.seen[pair][reward, successor] += 1

    def __getitem__(self, pair):
        return [(count, *outcome) for outcome, count in self.seen[pair].items()]


def walk(world, dice, steps, choose):
    outcomes, start = world
    state = start
    for step in range(steps):
        action = choose(step, state)
        reward, successor = dice.outcome(step, outcomes[state][action])
        yield step, state, action, reward, successor
        state = start if successor is None else successor


def dyna(key, world, discount, steps, planning_steps, step_size, epsilon, bonus=None):
    dice, table, model = (
        Dice(key, steps),
        Table(world[0], discount),
        Model(world[0]),
    )
    taken, last_tried = {}, {}
    moves = walk(world, dice, steps, lambda t, s: table.choose(dice, t, s, epsilon))
    for step, state, action, reward, successor in moves:
        table.update(state, action, table.target([(1, reward, successor)]), step_size)
        if bonus is not None and state not in taken:
            taken[state] = list(range(table.q.shape[1]))
            for untried in taken[state]:
                model.record((state, untried), 0, state)
        if action not in taken.setdefault(state, []):
            taken[state].append(action)
        model.record((state, action), reward, successor, (state, action) not in last_tried)
        last_tried[state, action] = step + 1
        for update in range(planning_steps):
            pair = dice.pair(step, update, taken)
            extra = (bonus or 0) * math.sqrt(step + 1 - last_tried.get(pair, 0))
            table.update(*pair, table.target(model[pair]) + extra, step_size)
    return table


def prioritized_sweeping(
    key, world, discount, steps, planning_steps, step_size, epsilon, threshold
):
    dice, table, model = Dice(key, steps), Table(world[0], discount), Model(world[0])
    queue = {}

    def consider(pair):
        error = abs(table.target(model[pair]) - table.q[pair])
        if error > threshold:
            queue[pair] = max(error, queue.get(pair, 0))

    moves = walk(world, dice, steps, lambda t, s: table.choose(dice, t, s, epsilon))
    for _, state, action, reward, successor in moves:
        model.record((state, action), reward, successor)
        consider((state, action))
        for _ in range(planning_steps):
            if not queue:
                break
            pair = min(queue, key=lambda pair: (-queue[pair], pair))
            del queue[pair]
            table.update(*pair, table.target(model[pair]), step_size)
            for other in model.seen:
                if any(s == pair[0] for _, _, s in model[other]):
                    consider(other)
    return table


def q_planning(key, world, discount, steps, step_size, update, order, epsilon):
    outcomes = world[0]
    dice, table = Dice(key, steps), Table(outcomes, discount)
    pairs = list(np.ndindex(table.q.shape))

    def in_order():
        for step in range(steps):
            state, action = (
                pairs[step % len(pairs)] if order == "sweep" else dice.among(step, pairs)
            )
            yield step, state, action, *dice.outcome(step, outcomes[state][action])

    moves = walk(world, dice, steps, lambda t, s: table.choose(dice, t, s, epsilon))
    for _, state, action, reward, successor in moves if order == "trajectory" else in_order():
        known = outcomes[state][action] if update == "expected" else [(1, reward, successor)]
        table.update(state, action, table.target(known), step_size)
    return table


def rtdp(key, world, discount, steps, first):
    dice, table = Dice(key, steps), Table(world[0], discount, first)

    def back_up_and_choose(step, state):
        for action, target in enumerate([table.target(pair) for pair in world[0][state]]):
            table.update(state, action, target, 1)
        return table.choose(dice, step, state, 0)

    list(walk(world, dice, steps, back_up_and_choose))
    return table
