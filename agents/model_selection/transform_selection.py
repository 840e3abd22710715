"""Selects the parameters of `survey.transform = "log"` from two masked sums, or from public settings."""

from collections.abc import Callable
from dataclasses import replace
from math import exp, fsum, ldexp, log

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ...protocols.collectives import Swarm
from ...protocols.core.errors import Refusal
from ...protocols.core.requests import Array, Talk
from ...protocols.encoding.integer_sums import BigIntegerSum
from ..learning.maps.log_transform import LogTransform
from .config import ModelConfig, round_significant
from .data_summary import COUNT_BITS

PUBLIC_SHIFT_FRACTION = 0.01
"""The shift as a fraction of the upper end of `privacy.value_range`, where its lower end is 0."""
_FRACTION_BITS, _LOG_BITS = 22, 10  # the logarithm of a float64 is below 2¹⁰ in magnitude
_NORM_ORDER = 16  # ‖y‖₁₆ exceeds the largest of n readings by at most n^(1/16): 2.4 for a million
_POWER_BITS = 960  # near float64's limit, so that a reading counts up to 2⁶⁰ times the geometric mean
_ROUNDING_MARGIN = 1.001  # so that the norm is still a bound when rounded to four digits


class LogSettings(Struct, frozen=True):
    """A request to fit on logarithms."""

    shift: float | None = None
    """None for 0 if all readings are positive, and otherwise the geometric mean of the positive ones.

    A smaller shift makes the step from 0 to any positive reading dominate the fit.
    """


def select_log_transform(
    swarm: Swarm, values: Array, settings: LogSettings, config: ModelConfig
) -> Talk[LogTransform]:
    """Return the transform for all members' `values`. It is proportional to their unit, to four digits.

    `find_invalid_values` must find none of them.
    Under differential privacy it depends only on `config.privacy.value_range`, and nothing is sent.
    """
    if config.privacy:
        return build_public_transform(settings, config.privacy.value_range)
    shift = settings.shift or 0.0
    logs = np.log(values[values > -shift] + shift)
    local_total = int(np.rint(np.ldexp(logs, _FRACTION_BITS)).astype(np.int64).sum())
    zero_count, positive_count, log_total = yield from swarm.allreduce(
        [len(values) - len(logs), len(logs), local_total],
        BigIntegerSum([COUNT_BITS, COUNT_BITS, COUNT_BITS + _FRACTION_BITS + _LOG_BITS]),
    )
    if not positive_count:
        raise Refusal('survey.transform = "log" needs a positive reading, and the swarm has none.')
    geometric_mean = round_significant(exp(ldexp(log_total / positive_count, -_FRACTION_BITS)))
    if zero_count:
        shift = geometric_mean

    # A maximum cannot be masked, but a norm can, and bounds it.
    log_ratios = np.log(values + shift) - log(geometric_mean)
    powers = np.exp(np.minimum(_NORM_ORDER * log_ratios, _POWER_BITS * log(2)))
    (power_total,) = yield from swarm.allreduce(
        [int(ldexp(fsum(powers), _FRACTION_BITS))], BigIntegerSum([COUNT_BITS + _POWER_BITS + _FRACTION_BITS])
    )
    norm = geometric_mean * ldexp(power_total, -_FRACTION_BITS) ** (1 / _NORM_ORDER)
    # With the shift as the scale, a reading of 0 has z = 0, below which a map without negatives is clipped.
    return LogTransform(shift, shift or geometric_mean, round_significant(_ROUNDING_MARGIN * norm) - shift)


def build_public_transform(settings: LogSettings, value_range: tuple[float, float]) -> LogTransform:
    """Return the transform for readings that are clipped to `value_range`, without reference to them."""
    low, high = value_range
    shift = settings.shift
    if shift is None:
        shift = 0.0 if low else PUBLIC_SHIFT_FRACTION * high
    return LogTransform(shift, low + shift, high)


def find_invalid_values(values: Array, shift: float | None) -> NDArray[np.bool_]:
    """Return the mask of the `values` that have no logarithm, given the configured `shift`."""
    return values < 0 if shift is None else values + shift <= 0


def describe_invalid_value(value: float, shift: float | None) -> str:
    """Return the error message for a `value` that `find_invalid_values` rejects."""
    shift_text = "" if shift is None else f" with survey.log_shift = {shift:g}"
    return (
        f"the value {value:g} has no logarithm{shift_text}. Omit --transform log, or set survey.log_shift "
        f"above {abs(value):g}, which is added to every reading."
    )


def transform_config(config: ModelConfig, transform: LogTransform) -> ModelConfig:
    """Return `config` with its outlier values and its value range as logarithms.

    The noise and the prior variances are configured for the logarithms already.
    """
    if config.outliers:
        if min(entry[-1] for entry in config.outliers) + transform.shift <= 0:
            raise Refusal("estimator.wild has the value 0, but no reading is 0. Remove that entry.")
        config = replace(config, outliers=convert_outlier_values(config.outliers, transform.to_log))
    if config.privacy:
        low, high = transform.to_log(np.array(config.privacy.value_range)).tolist()
        config = replace(config, privacy=replace(config.privacy, value_range=(low, high)))
    return config


def convert_outlier_values(
    entries: tuple[tuple[float, ...], ...], convert: Callable[[Array], Array]
) -> tuple[tuple[float, ...], ...]:
    """Return the `estimator.wild` `entries` with `convert` applied to the value, which is last in each."""
    return tuple((*entry[:-1], float(convert(np.array(entry[-1])))) for entry in entries)
