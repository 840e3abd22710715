"""A fitted map's predictions in the readings' own unit: the mean, its errors, and exceedance."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import ndtr

from ..agents.learning.linalg.gram import Array
from ..agents.learning.maps.log_transform import LogTransform
from ..agents.learning.maps.model import MapPredictor
from ..agents.learning.posterior import Posterior
from ..agents.learning.statistics import validate_array
from ..agents.missions.estimators import has_error_bars
from .errors import BadInput
from .tables.projection import Projection

MAX_THRESHOLD_COUNT = 20  # each is a layer in memory, and a figure


def parse_thresholds(threshold: ArrayLike | None) -> tuple[float, ...]:
    """Return the distinct numbers of `threshold`, which has none or more. Raises `BadInput` if invalid."""
    values = np.ravel(() if threshold is None else threshold)
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise BadInput(f"--threshold takes finite numbers, but got {threshold!r:.60}.")
    if len(thresholds := tuple(dict.fromkeys((values + 0.0).tolist()))) > MAX_THRESHOLD_COUNT:
        raise BadInput(f"--threshold takes at most {MAX_THRESHOLD_COUNT} values, but got {len(thresholds)}.")
    return thresholds


def format_threshold(threshold: float) -> str:
    """Return the shortest text that identifies `threshold`, such as 200 or 0.5."""
    return repr(threshold).removesuffix(".0")


def format_exceedance_name(threshold: float) -> str:
    """Return the name of the layer of `threshold`, such as `p_above_200`."""
    return f"p_above_{format_threshold(threshold)}"


@dataclass(frozen=True)
class FittedMap:
    """A fitted map, with the projection from the survey's coordinates to its plane."""

    predictor: MapPredictor
    posterior: Posterior
    projection: Projection = field(default_factory=Projection)
    transform: LogTransform | None = None
    """If set, `predictor` and `posterior` describe the transformed values."""

    def project_positions(self, positions: ArrayLike) -> Array:
        """Return `positions`, in the survey's coordinates, in the map's plane.

        A third column is unchanged.
        """
        array = validate_array("points", positions, 2)
        return (
            np.hstack([self.projection.to_plane(array[:, :2]), array[:, 2:]]) if array.shape[1] > 1 else array
        )

    def predict_mean(self, points: Array, times: ArrayLike | None = None) -> Array:
        """Return the mean of `predict`. Without a transform, this is faster."""
        if self.transform:
            return self.predict(points, times)[0]
        return self.predictor.mean(self.posterior, self.predictor.append_times(points, times))

    def predict(self, points: Array, times: ArrayLike | None = None) -> tuple[Array, Array]:
        """Return the mean, and the standard deviation of a new reading, at `points` in the plane.

        `times` is in seconds, for all points or for each. None is the latest time. A point estimate has NaN
        as its standard deviation.
        """
        layers = self.predict_layers(points, times, None)
        return layers["mean"], layers["std"]

    def predict_layers(
        self, points: Array, times: ArrayLike | None, thresholds: Sequence[float] | None
    ) -> dict[str, Array]:
        """Return `predict` as `mean` and `std`, then `field_std` and each of the `thresholds`' probabilities.

        If `thresholds` is None, only the first two are computed.
        The field is Gaussian on the scale of the fit, so P(field > t) = Φ((mean − t) / field_std) there.
        """
        predictor, posterior = self.predictor, self.posterior
        coordinates = predictor.append_times(points, times)
        if has_error_bars(posterior):
            mean, std = predictor.predict(posterior, coordinates)
        else:
            mean = predictor.mean(posterior, coordinates)
            std = np.full(len(mean), np.nan)
        layers = dict(zip(("mean", "std"), self._invert_prediction(mean, std), strict=True))
        if thresholds is None:
            return layers
        field_std = std
        if has_error_bars(posterior):
            # The two come from different priors, and a reading cannot be more certain than the field.
            field_std = np.minimum(
                np.sqrt(predictor.predict_calibrated_variance(posterior, coordinates)), std
            )
        layers["field_std"] = self._invert_prediction(mean, field_std)[1]
        for threshold in thresholds:
            with np.errstate(over="ignore"):
                scores = (mean - self._transform_threshold(threshold)) / field_std.clip(min=1e-300)
            layers[format_exceedance_name(threshold)] = ndtr(scores)
        return layers

    def predict_exceedance(self, points: Array, threshold: float, times: ArrayLike | None = None) -> Array:
        """Return the layer of the one `threshold`, as `predict_layers` does."""
        if len(thresholds := parse_thresholds(threshold)) != 1:
            raise BadInput(f"threshold must be one number, not {threshold!r:.60}.")
        return self.predict_layers(points, times, thresholds)[format_exceedance_name(*thresholds)]

    def to_original_units(self, values: ArrayLike) -> Array:
        """Return readings in their own unit, given the `values` that the predictor was fitted to."""
        array = np.asarray(values, dtype=float)
        return self.transform.from_log(array) if self.transform else array

    def _invert_prediction(self, mean: Array, std: Array) -> tuple[Array, Array]:
        """Return the `mean` and `std` of the fit in the readings' unit. A `std` of NaN stays NaN."""
        if not self.transform:
            return mean, std
        inverted_mean, inverted_std = self.transform.invert_prediction(mean, np.nan_to_num(std))
        return inverted_mean, np.where(np.isnan(std), np.nan, inverted_std)

    def _transform_threshold(self, threshold: float) -> float:
        """Return `threshold` on the scale of the fit, or −∞ if it is below every value of the field."""
        if self.transform:
            if threshold <= -self.transform.shift:
                return -np.inf
            threshold = float(self.transform.to_log(np.array(threshold)))
        floor = self.predictor.model.floor
        return -np.inf if floor is not None and threshold < floor else threshold
