"""Discrete Laplace noise that several agents generate in parts.

A discrete Laplace variable is the difference of two geometric ones, and a geometric variable is the sum of n
Pólya (negative binomial) variables of shape 1/n. So the sum of n differences of those is discrete Laplace.

Every random bit comes from `get_random_bytes`. NumPy's generators are not cryptographically secure.
"""

from math import expm1, log, prod

import numpy as np

from ..core.context import RandomSource
from ..core.requests import Array
from ..encoding.integer_codec import Integers

_UNIFORM_BITS = 52


def sample_noise_part(
    get_random_bytes: RandomSource, decay: float, part_count: int, shape: tuple[int, ...]
) -> Integers:
    """Return one agent's part of discrete Laplace noise, as an array of `shape`.

    Each entry of the sum of `part_count` independent parts has P(k) ∝ exp(−`decay` · |k|).
    """
    samples = _sample_polya(get_random_bytes, decay, 1 / part_count, 2 * prod(shape)).reshape(2, *shape)
    return np.asarray(samples[0] - samples[1])


def _sample_polya(
    get_random_bytes: RandomSource, decay: float, polya_shape: float, sample_count: int
) -> Integers:
    """Return `sample_count` Pólya variables with the ratio exp(−`decay`).

    Each is the sum of a Poisson number of logarithmic variables (Quenouille, 1949). Those are geometric
    variables with a random ratio (Devroye, Non-Uniform Random Variate Generation, 1986, section X.5).
    """
    log_complement = log(-expm1(-decay))
    samples, indices = np.zeros(sample_count, np.int64), np.arange(sample_count)
    remaining_times = np.full(sample_count, -polya_shape * log_complement)
    while len(indices):  # one arrival of each unfinished Poisson process
        remaining_times = remaining_times + np.log(_sample_uniform(get_random_bytes, len(indices)))
        indices, remaining_times = indices[remaining_times > 0], remaining_times[remaining_times > 0]
        mixing_samples, uniform_samples = _sample_uniform(get_random_bytes, 2 * len(indices)).reshape(2, -1)
        with np.errstate(divide="ignore"):  # a ratio of 0 gives a term of 1
            log_ratios = np.log1p(-np.exp(mixing_samples * log_complement))
        samples[indices] += 1 + (np.log(uniform_samples) / log_ratios).astype(np.int64)
    return samples


def _sample_uniform(get_random_bytes: RandomSource, sample_count: int) -> Array:
    """Return `sample_count` uniform variables strictly between 0 and 1."""
    integers = np.frombuffer(get_random_bytes(8 * sample_count), "<u8") >> 64 - _UNIFORM_BITS
    return np.asarray(np.ldexp(integers + 0.5, -_UNIFORM_BITS))
