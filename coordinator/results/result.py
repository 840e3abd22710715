"""A run's result: the fields of `result.json`, which `docs/results.md` explains."""

from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np
from msgspec import field
from numpy.typing import ArrayLike, NDArray

from ...protocols.channel.timeline import Timeline
from ...protocols.core.requests import Array
from ...scenarios.config.schema import Scenario, SurveySettings
from ...scenarios.config.serialization import serialize_scenario, to_jsonable
from ...scenarios.errors import BadInput
from ...scenarios.extras import import_extra
from ...scenarios.files import ScratchDirectory, write_atomic
from ...scenarios.record import Record
from ...scenarios.tables.row_report import InputReport
from ...scenarios.tables.time_format import TimeFormat
from .answers import Answer, FieldAnswer
from .figures import (
    AgentSummary,
    Check,
    Estimate,
    FaultyAgent,
    Links,
    Load,
    LostAgent,
    Outlier,
    Partition,
    Privacy,
    SelectedSettings,
    Step,
    TimelineEntry,
    Timings,
    TraceRow,
)
lazy from ...scenarios.export.formats import load_format_of_file
lazy from ...scenarios.export.netcdf import build_dataset
lazy from ...scenarios.export.raster import MapDescription, MapRaster, parse_unit
lazy from ...scenarios.map_extent import MapExtent
lazy from ..blas_threads import limit_blas_threads
lazy from .field_map import FieldMap

RESULT_FORMAT = 3
_UNSERIALIZED_FIELDS = ("answers", "folder", "scratch", "local_warnings")


class Result(Record, kw_only=True):
    """A run's estimate, its accuracy and its communication cost."""

    format: int = RESULT_FORMAT
    version: str
    kind: str
    status: Literal["ok", "degraded", "failed"]
    error: str | None
    warnings: list[str]
    driver: Literal["processes", "memory"]
    title: str
    data: str
    skipped_rows: int | None
    input: InputReport | None = None
    settings: Scenario = field(name="scenario")
    chosen: SelectedSettings | None
    privacy: Privacy = field(default_factory=Privacy)
    contributors: list[int]
    lost: list[LostAgent]
    faulty_agents: list[FaultyAgent] = field(default_factory=list)
    outliers: list[Outlier] = field(default_factory=list)
    parts: list[Partition] | None
    estimate: Estimate
    check: Check
    load: Load
    seconds: Timings
    agents: list[AgentSummary]
    network: Links
    channel: Timeline | None = None
    needs_total: bool = True
    trace: list[TraceRow] | None = None
    error_by_round: list[tuple[int, float]] | None = None
    steps: list[Step] | None
    timeline: list[TimelineEntry] | None = None
    answers: list[Answer] = field(default_factory=list)
    """One for each partition of the swarm. The first represents the run."""
    folder: Path | None = None
    scratch: ScratchDirectory | None = None
    """Stores the data that came as Python objects, for as long as the result lives."""
    local_warnings: list[str] = field(default_factory=list)
    """Warnings on the readings that `privacy.epsilon` does not cover. They are shown, but never saved."""

    @property
    def answer(self) -> Answer | None:
        """The first partition's arrays, or None if the run has no estimate."""
        return self.answers[0] if self.answers else None

    @property
    def scenario(self) -> dict[str, Any]:
        """`settings` as plain tables, which can be run again."""
        return serialize_scenario(self.settings)

    @property
    def arrays(self) -> dict[str, NDArray[np.generic]]:
        """The arrays of `estimate.npz`, by name."""
        return {
            get_array_prefix(partition_index) + name: array
            for partition_index, answer in enumerate(self.answers)
            for name, array in answer.get_arrays().items()
        }

    @property
    def time_format(self) -> TimeFormat:
        """How the survey writes its times. A simulation's are in seconds."""
        return (self.input.time_format if self.input else None) or TimeFormat("elapsed")

    @property
    def method_name(self) -> str:
        """What sent most of the bytes: the protocol, or an estimator that needs no total."""
        return str(self.settings.consensus.protocol if self.needs_total else self.settings.estimator.method)

    @property
    def exit_status(self) -> int:
        """The CLI's status: 1 if the run failed, 3 if an unplanned loss cost data, and otherwise 0."""
        if self.status == "failed":
            return 1
        return 3 if any(not (loss.planned or loss.agent in self.contributors) for loss in self.lost) else 0

    def keys(self) -> tuple[str, ...]:
        return (*_JSON_FIELDS, "arrays", "folder")

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `result.json`."""
        scenario = serialize_scenario(self.settings, self.folder)
        return {name: scenario if name == "scenario" else to_jsonable(self[name]) for name in _JSON_FIELDS}

    def get_field_map(self) -> FieldMap:
        """Return the fitted map. Raises `ValueError` if the run did not map a field."""
        return FieldMap.from_answer(self.answer, self.estimate, self.chosen, self.settings)

    def predict(self, points: ArrayLike, time: object = None) -> tuple[Array, Array]:
        """Return a map's mean, and the standard deviation of a new reading, at `points`.

        `points` has rows of x, y and any z. `time` is one time or one per point, written as in the survey
        or as a date of Python, NumPy or pandas. None is the latest. A static map is the same at all times.
        """
        field_map = self.get_field_map()
        return field_map.predict(field_map.project_positions(points), self.parse_times(time))

    def predict_exceedance(self, points: ArrayLike, threshold: float, time: object = None) -> Array:
        """Return the probability that the field, without sensor noise, exceeds `threshold` at `points`."""
        field_map = self.get_field_map()
        return field_map.predict_exceedance(
            field_map.project_positions(points), threshold, self.parse_times(time)
        )

    def export(
        self,
        path: str | PathLike[str],
        *,
        threshold: ArrayLike | None = None,
        cell_size: float | None = None,
        crs: str | None = None,
        time: object = None,
        z: ArrayLike | None = None,
    ) -> Path:
        """Write the layers of `to_xarray` to `path`, and return it: .tif is GeoTIFF, and .nc is CF NetCDF."""
        raster_format = load_format_of_file(path)
        write_atomic(
            Path(path), raster_format.encode_raster(build_raster(self, threshold, cell_size, crs, time, z))
        )
        return Path(path)

    def to_xarray(
        self,
        *,
        threshold: ArrayLike | None = None,
        cell_size: float | None = None,
        crs: str | None = None,
        time: object = None,
        z: ArrayLike | None = None,
    ) -> Any:
        """Return an `xarray.Dataset` of a map's `mean`, `std` and `field_std` on a grid.

        Each number in `threshold` adds the probability that the field exceeds it. `threshold`, `cell_size`,
        `crs` and `time` default to the keys of `[survey]`. `z` has the heights of a 3-D map's slices.
        """
        import_extra("xarray", "to_xarray")
        return build_dataset(build_raster(self, threshold, cell_size, crs, time, z))

    def parse_times(self, time: object) -> Array | None:
        """Return `time`, as `predict` takes it, in seconds. Raises `BadInput` if it is no time."""
        return None if time is None else self.time_format.parse_times(time)

    def get_map_time(self) -> float | None:
        """Return the time in seconds that `predictions.csv` and the report show, or None for a static map."""
        if not self.estimate.time_range:
            return None
        times = self.parse_times(self.settings.survey.at_time if self.settings.survey else None)
        return self.estimate.time_range[1] if times is None else float(times[0])

    def __repr__(self) -> str:
        return (
            f"Result(status={self.status!r}, estimate={self.estimate}, check={self.check}, load={self.load})"
        )

    def _repr_html_(self) -> str:
        """Return HTML for Jupyter. The renderer is resolved by name, because `report` imports this module."""
        return str(resolve_name("swarmsbl.coordinator.report.run:render_notebook_cell")(self))


_JSON_FIELDS = tuple(name for name in Result.__struct_encode_fields__ if name not in _UNSERIALIZED_FIELDS)


def get_map_extent(result: Result) -> MapExtent:
    """Return the bounding box of the readings or true field of `result`, or else of its finest bases."""
    field_map, answer = result.get_field_map(), result.answer
    assert isinstance(answer, FieldAnswer)
    return MapExtent.from_predictor(
        field_map.predictor, field_map.projection, answer.extent, answer.reading_points
    )


def build_raster(
    result: Result,
    threshold: ArrayLike | None = None,
    cell_size: float | None = None,
    crs: str | None = None,
    time: object = None,
    z: ArrayLike | None = None,
) -> MapRaster:
    """Return the raster of `result` that `Result.to_xarray` describes."""
    survey, time_s = result.settings.survey or SurveySettings(), result.get_map_time()
    if (times := result.parse_times(time)) is not None:
        if len(times) != 1:
            raise BadInput(f"A raster is of one time, but time has {len(times)}.")
        time_s = None if time_s is None else float(times[0])
    unit = survey.unit or parse_unit(survey.value[0] if survey.value else "")  # earlier results have none
    with limit_blas_threads():
        return MapRaster.from_map(
            result.get_field_map(),
            get_map_extent(result),
            MapDescription(survey.quantity, unit, time_s, result.time_format, survey.z or "z"),
            threshold=survey.threshold if threshold is None else threshold,
            cell_size=survey.cell_size if cell_size is None else cell_size,
            crs=survey.crs if crs is None else crs,
            z=z,
        )


def get_array_prefix(partition_index: int) -> str:
    """Return the prefix of the arrays of partition `partition_index` in `estimate.npz`."""
    return f"part_{partition_index}_" if partition_index else ""
