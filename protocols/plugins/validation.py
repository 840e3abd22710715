"""Validation of plug-in results. Errors are reported under the plug-in's name."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..core.errors import PluginFault
from ..core.requests import Array
from .spec import PluginSpec


@contextmanager
def attribute_fit_errors_to(protocol: PluginSpec | None) -> Iterator[None]:
    """Re-raise a `ValueError` from the block as a `PluginFault`, if `protocol` is a plug-in.

    A sufficiently inaccurate sum is not the statistics of any readings, so the solvers reject it.
    """
    try:
        yield
    except ValueError as error:
        if protocol is None or protocol.is_builtin:
            raise
        raise PluginFault(f"The sums of the {protocol} could not be fitted: {error}.") from error


def validate_array(spec: PluginSpec, result: object, shape: tuple[int, ...], description: str) -> Array:
    """Return the plug-in's `result` as a float64 array of `shape`, or raise `PluginFault`.

    `description` identifies the result in the error message.
    """
    try:
        array = np.asarray(result)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise spec.build_error(
            f"returned {type(result).__name__} {description}, expected a numeric array of shape {shape}"
        )
    if array.shape != shape:
        raise spec.build_error(f"returned shape {array.shape} {description}, expected {shape}")
    return array.astype(np.float64)
