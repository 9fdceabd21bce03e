"""Random words that are a pure function of a key and two counters.

This is the Threefry-2x32 generator of `jax.random` (Salmon and others, 2011), written out. On a CPU
JAX runs its own as a loop over whole arrays, while this one fuses into the code that uses it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@jax.jit
def key_words(keys: Array) -> Array:
    """`[..., 2]`, the words that stand for typed keys `[...]` of any generator."""
    words = jax.vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32))(keys.ravel())
    return words.reshape(*keys.shape, 2)


def random_words(words: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Two uniform uint32 for each pair of counters. Each of the two `words` broadcasts too."""
    schedule = (words[0], words[1], words[0] ^ words[1] ^ _PARITY)
    x = jnp.asarray(first).astype(jnp.uint32) + schedule[0]
    y = jnp.asarray(second).astype(jnp.uint32) + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x, y = x + schedule[group % 3], y + schedule[(group + 1) % 3] + np.uint32(group)
    return x, y


def uniform_below(count: ArrayLike, word: Array) -> tuple[Array, Array]:
    """An int32 below `count`, and what is left of the random `word` for a further small draw."""
    count = jnp.asarray(count).astype(jnp.uint32)
    return jax.lax.mulhi(word, count).astype(jnp.int32), word * count


def scramble(word: Array) -> Array:
    """The last stage of MurmurHash3: one to one, with each bit depending on all."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def nth_word(word: Array, index: ArrayLike) -> Array:
    """One of a short stream of words that a random `word` seeds, in the manner of SplitMix.

    It costs an eighth of `random_words`, for loops whose steps cost little more.
    """
    return scramble(word + jnp.asarray(index).astype(jnp.uint32) * np.uint32(0x9E3779B9))
