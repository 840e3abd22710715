"""Checks that a survey's values suit `survey.transform`: no negatives under log, and no angles."""

import numpy as np

from ...agents.model_selection.transform_selection import describe_invalid_value, find_invalid_values
from ..config.schema import Scenario
from ..errors import BadInput
from ..tables.inference.directions import find_period_by_name, find_period_by_values
from ..tables.readers.survey import Survey
from ..tables.row_report import InvalidCellError

MAX_LOG_NOISE_STD = 10.0
"""A factor of 22,000. A larger `estimator.noise_std` was surely meant in the readings' own unit."""


def validate_transform_settings(scenario: Scenario) -> None:
    """Raise `BadInput` if the other keys of `scenario` conflict with `survey.transform`."""
    assert scenario.survey
    shift, privacy = scenario.survey.log_shift, scenario.privacy
    if scenario.survey.transform != "log":
        if shift is not None:
            raise BadInput('survey.log_shift needs survey.transform = "log".')
        return
    if (noise_std := scenario.estimator.fixed_noise_std or 0) > MAX_LOG_NOISE_STD:
        raise BadInput(
            f"With --transform log, estimator.noise_std is a relative error, such as 0.1 for 10%, but is "
            f"{noise_std:g}. For a noise in the readings' own unit, give a column of it as --std."
        )
    configured_values = {
        "estimator.wild": [entry[-1] for entry in scenario.estimator.wild or () if entry],
        "privacy.value_range": list(privacy.value_range or ()) if privacy.epsilon else [],
    }
    for key, values in configured_values.items():
        if find_invalid_values(np.array(values), shift).any():
            raise BadInput(f"{key}: {describe_invalid_value(min(values), shift)}")


def validate_survey_values(survey: Survey, scenario: Scenario, is_complete: bool) -> None:
    """Raise `BadInput` if `survey` cannot be mapped under the `survey.transform` of `scenario`.

    `is_complete` is whether it has all agents' readings. Under `privacy.epsilon` no value may cause an error,
    since the error would reveal it.
    """
    assert scenario.survey
    settings, values, is_private = scenario.survey, survey.values, bool(scenario.privacy.epsilon)
    if settings.transform == "log" and not is_private:
        if (is_invalid := find_invalid_values(values, settings.log_shift)).any():
            row = int(values.argmin())
            other_text = f" {count:,} readings lack one." if (count := is_invalid.sum()) > 1 else ""
            message = describe_invalid_value(values[row], settings.log_shift)
            raise InvalidCellError(survey.format_location(row), f": {message}{other_text}")
    elif settings.transform is None and len(survey.value_headers) == 1:
        period = find_period_by_name(survey.value_headers[0], values, is_complete and not is_private)
        if not (period or is_private):
            period = find_period_by_values(survey.coordinates, values)
        if period:
            seam = (
                "359° and 1° would average to 180°" if period == 360 else "6.2 and 0.1 rad would average to π"
            )
            raise BadInput(
                f"The column {survey.value_headers[0]!r} looks like directions, which wrap around: {seam}. "
                "Map its components instead, the sine and the cosine, and combine the two maps with atan2. "
                "To map the numbers as they are, add --transform none, or set survey.transform."
            )
