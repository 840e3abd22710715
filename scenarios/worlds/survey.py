"""The `[survey]` world: readings from user-supplied tables."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace
from numpy.typing import NDArray

from ...agents.learning.maps.model import find_remote_points
from ...agents.missions.field import MapField, ReadingLocation, Readings
from ...agents.model_selection.transform_selection import LogSettings
from ..config.schema import Scenario, SurveySettings
from ..errors import BadInput
from ..export.crs import check_area_of_use, parse_crs, resolve_crs
from ..export.raster import parse_unit
from ..fitted_map import parse_thresholds
from ..map_extent import MapExtent
from ..robot_placement import assign_rows_to_agents
from ..tables.formats.table import MissingColumnError
from ..tables.inference.partitioning import RowIndices
from ..tables.options import TimeOptions
from ..tables.projection import Projection, is_valid_lon_lat
from ..tables.readers.survey import Survey, read_survey
from ..tables.row_report import InputReport
from ..tables.source_lines import locate_row
from ..tables.time_format import TimeFormat, validate_compatible_formats
from .mapping import MappingWorld
from .survey_values import validate_survey_values, validate_transform_settings

_HOLDOUT_SEGMENT_COUNT = 20  # enough for a stable score, with each segment long relative to the row spacing
_HOLDOUT_STREAM_ID = 7  # distinguishes this random stream from the others of a seed
_MAX_PROJECTION_RADIUS_M = 6.7e6  # 60° of arc


class SurveyWorld(MappingWorld):
    """A mapping world whose readings come from tables, optionally with a test file or a holdout."""

    def __init__(self, scenario: Scenario, agent_count: int | None) -> None:
        super().__init__(scenario, agent_count)
        assert scenario.survey
        self.description = "the agents' own surveys"
        settings = scenario.survey
        self._survey = None
        self._held_out_time_format: TimeFormat | None = None
        test_time_options = TimeOptions(settings.time, settings.time_unit, settings.day_first)
        validate_transform_settings(scenario)
        parse_thresholds(settings.threshold)
        if settings.crs is not None:
            parse_crs(settings.crs)
        if settings.test and settings.holdout:
            raise BadInput("Give survey.test or survey.holdout, not both.")
        if files := [Path(file) for file in settings.files]:
            self._survey = survey = _read_configured_survey(settings, files, scenario.time_options)
            self.map_time_s = _parse_at_time(settings, survey)
            test_time_options = scenario.time_options.derive_for_points(survey.input_report)
            validate_survey_values(survey, scenario, is_complete=True)
            self.input_report = survey.input_report
            roles = survey.input_report.columns
            projection = survey.projection
            settings = replace(
                settings, x=roles.x, y=roles.y, z=roles.z, value=roles.value_columns, std=roles.std
            )
            settings = replace(settings, centre=projection.centre, from_zero=projection.from_zero)
            unit = settings.unit or parse_unit(survey.value_headers[0]) or None
            settings = replace(settings, robot=roles.robot, unit=unit)
            self.scenario = replace(scenario, survey=settings)
            _validate_export_settings(settings, survey)
            self._partition_survey(survey, agent_count)
            source_name = files[0].name if len(files) == 1 else f"{len(files)} files"
            self.description = f"{', '.join(roles.value_columns)} from {source_name}"
        elif settings.holdout:
            raise BadInput(
                "survey.holdout needs survey.files. Where agents bring their own, give survey.test."
            )
        if settings.test:
            # The test file uses the survey's projection, and needs no robot or std column.
            test_settings = replace(settings, std=None, robot=None, degrees=settings.centre is not None)
            try:
                test_survey = _read_configured_survey(test_settings, [Path(settings.test)], test_time_options)
            except MissingColumnError as error:
                names = ", ".join(filter(None, [settings.x, settings.y, settings.z, *settings.value]))
                raise BadInput(f"{error} Rename the test table's columns to the survey's: {names}.") from None
            self._held_out_time_format = test_survey.input_report.time_format
            self.held_out = _to_readings(test_survey).observations
            self.input_report = self.input_report and replace(
                InputReport.merge_reports([self.input_report, test_survey.input_report]),
                columns=self.input_report.columns,
            )
        self.configure_map_task(axis_count=3 if settings.z else 2)
        if not scenario.time_options.is_disabled:
            self._update_model_config(has_times=self._survey.times is not None if self._survey else None)
        if settings.transform == "log":
            self.task = MapField(self.model_config, scenario.estimator, LogSettings(settings.log_shift))
        if self._survey and not self.model_config.is_grid:
            _validate_projection_extent(self._survey)

    def _partition_survey(self, survey: Survey, agent_count: int | None) -> None:
        """Split off the holdout of `survey`, and partition the other readings among the agents.

        If `agent_count` is None, it defaults to the number of robots in the data.
        """
        assert self.scenario.survey
        readings, tracks = _to_readings(survey).observations, survey.tracks
        if fraction := self.scenario.survey.holdout:
            holdout_mask = _sample_holdout_mask(tracks.row_indices, fraction, self.scenario.seed)
            self.held_out = readings.select_rows(holdout_mask)
            tracks = copy.replace(
                tracks, row_indices=[rows[~holdout_mask[rows]] for rows in tracks.row_indices]
            )
        self.agent_count = (
            agent_count or tracks.robot_count or min(self.agent_count, sum(map(len, tracks.row_indices)))
        )
        self._rows_by_agent, self.input_report = assign_rows_to_agents(
            tracks, self.scenario.swarm, self.agent_count, survey.input_report, survey.sources
        )
        self.shares = [Readings(*readings.select_rows(rows)) for rows in self._rows_by_agent]

    def get_reading_location(self, agent_id: int, reading_index: int) -> ReadingLocation:
        assert self._survey
        row = int(self._rows_by_agent[agent_id][reading_index])
        return ReadingLocation(*locate_row(self._survey.sources, row))

    @classmethod
    def read_share(cls, scenario: Scenario, file: Path) -> tuple[Readings, InputReport]:
        assert scenario.survey
        survey = _read_configured_survey(scenario.survey, [file], scenario.time_options)
        if survey.projection.centre and not scenario.survey.centre:
            longitude, latitude = survey.projection.centre
            raise BadInput(
                f"{file} has positions in degrees, which all agents must project about one point. "
                f"Give the coordinator one nearby: --set 'survey.centre=[{longitude:.1f}, {latitude:.1f}]'."
            )
        validate_survey_values(survey, scenario, is_complete=False)
        _validate_export_settings(scenario.survey, survey)
        _parse_at_time(scenario.survey, survey)

        def locate_reading(row: int) -> ReadingLocation:
            return ReadingLocation(file.name, *locate_row(survey.sources, row)[1:])

        return replace(_to_readings(survey), locate_reading=locate_reading), survey.input_report

    def validate_agent_inputs(self, input_reports: Mapping[int, InputReport]) -> None:
        time_formats = {f"agent {agent_id}": report.time_format for agent_id, report in input_reports.items()}
        validate_compatible_formats(time_formats | {"survey.test": self._held_out_time_format})

    def get_source_settings(self) -> dict[str, Any]:
        return {"survey": to_builtins(self.scenario.survey), "privacy": to_builtins(self.scenario.privacy)}


def _to_readings(survey: Survey) -> Readings:
    """Return `survey` as an agent's local data, with any z as a third coordinate."""
    return Readings(survey.coordinates, survey.values, survey.std, survey.times)


def _sample_holdout_mask(tracks: Sequence[RowIndices], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Return a mask that holds out `fraction` of the rows of `tracks`, in contiguous segments.

    A single held-out row would be predictable from the adjacent rows, whose errors are correlated with its
    own.
    """
    row_indices = np.concatenate(tracks)
    if not 1 <= (holdout_count := round(fraction * len(row_indices))) < len(row_indices):
        raise BadInput(
            f"survey.holdout = {fraction:g} of {len(row_indices):,} readings leaves none to test on, "
            "or none to map."
        )
    # One segment at a random offset in each of `segment_count` equal parts of the survey.
    segment_count = min(_HOLDOUT_SEGMENT_COUNT, holdout_count, len(row_indices) - holdout_count)
    holdout_mask, rng = np.zeros(len(row_indices), bool), np.random.default_rng([seed, _HOLDOUT_STREAM_ID])
    for part, segment in zip(
        np.array_split(row_indices, segment_count),
        np.array_split(np.arange(holdout_count), segment_count),
        strict=True,
    ):
        holdout_mask[part[rng.integers(len(part) - len(segment) + 1) + np.arange(len(segment))]] = True
    return holdout_mask


def _validate_projection_extent(survey: Survey) -> None:
    """Raise `BadInput` if over 5% of `survey`, and more than one reading, is too distant to project.

    A few distant readings are more likely position errors, which are harmless.
    """
    distant_count = (
        int((np.linalg.norm(survey.points, axis=1) > _MAX_PROJECTION_RADIUS_M).sum())
        if survey.projection.centre
        else 0
    )
    if distant_count > max(1, len(survey.values) / 20):
        raise BadInput(
            f"The survey is too wide for one flat projection: {distant_count:,} readings lie more than "
            f"{_MAX_PROJECTION_RADIUS_M / 1e3:,.0f} km from its centre, where distances are stretched by a "
            "fifth or more. Map its regions one at a time."
        )


def _validate_export_settings(settings: SurveySettings, survey: Survey) -> None:
    """Raise `BadInput` if `settings.crs` or `settings.cell_size` does not suit `survey`, or add notes."""
    if (
        settings.crs
        and (crs := resolve_crs(settings.crs, bool(survey.projection.centre)))
        and crs.is_projected
    ):
        survey.input_report.notes += check_area_of_use(settings.crs, survey.points)
    if settings.cell_size:
        inliers = survey.coordinates[~find_remote_points(survey.points)]
        extent = MapExtent.from_points(inliers, survey.projection, np.zeros(2))
        extent.add_margin(0).build_grid_ticks(settings.cell_size)


def _parse_at_time(settings: SurveySettings, survey: Survey) -> float | None:
    """Return `settings.at_time` in the seconds of `survey.times`, or None if it is unset."""
    if settings.at_time is None:
        return None
    if not (time_format := survey.input_report.time_format):
        raise BadInput("--at-time needs the readings' times. Omit it, or name their column with --time.")
    try:
        return time_format.parse_time(settings.at_time)
    except BadInput as error:
        raise BadInput(f"--at-time: {error}") from None


def _read_configured_survey(
    settings: SurveySettings, files: Sequence[Path], time_options: TimeOptions
) -> Survey:
    """Read `files` with the column roles, projection and table options of `settings`."""
    projection = Projection(settings.centre, settings.from_zero) if settings.centre else None
    survey = read_survey(
        files,
        settings.value,
        settings.x,
        settings.y,
        settings.robot,
        projection,
        settings.degrees,
        settings.z,
        settings.std,
        options=settings.table_options,
        time_options=time_options,
        log_options=settings.log_options,
    )
    if (
        settings.crs
        and settings.degrees is None
        and not survey.projection.centre
        and parse_crs(settings.crs).is_geographic
        and is_valid_lon_lat(survey.points).mean() > 0.5  # otherwise `resolve_crs` has the better message
    ):
        return _read_configured_survey(replace(settings, degrees=True), files, time_options)
    return survey
