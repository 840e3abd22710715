"""The scenario schema. None means that a key is unset. `docs/scenarios.md` documents each key."""

from os.path import isabs
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ...agents.missions.estimators import EstimatorSettings, Positive
from ...protocols.link.settings import MAX_AGENTS, RadioSettings
from ...protocols.plugins.registry import Options
from ..tables.options import LogOptions, TableOptions, TimeOptions

MAX_GRID_BASIS_COUNT = 40_000  # on a grid of one level
MAX_READING_COUNT = 20_000_000

_MAX_EXACT_TOLERANCE = 1e-8
_ERROR_BOUNDED_PROTOCOLS = ("average", "chebyshev", "push-sum")  # which run until they meet the tolerance
_AXIS_COUNT_CONSTRAINT = Meta(min_length=2, max_length=3)
_AGENT_COUNT_CONSTRAINT = Meta(min_length=1, max_length=MAX_AGENTS)
type FiniteFloat = Annotated[float, Meta(ge=-1e100, le=1e100)]
type Probability = Annotated[float, Meta(gt=0, le=1)]
type BoundingBox = tuple[tuple[FiniteFloat, FiniteFloat], tuple[FiniteFloat, FiniteFloat]]
type TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "d", "hhmmss"]
type Decibels = Annotated[float, Meta(ge=-100, le=200)]
type Count = Annotated[int, Meta(ge=0, le=MAX_READING_COUNT)]
type PositiveCount = Annotated[int, Meta(ge=1, le=MAX_READING_COUNT)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of a scenario's tables: immutable, and rejecting unknown keys."""


class SwarmSettings(Settings, frozen=True):
    """The `[swarm]` table: the agent count and the topology."""

    agents: Annotated[int, Meta(ge=1, le=MAX_AGENTS)] | None = None
    topology: str = "ring"
    radius: Positive | None = None
    link_probability: Probability | None = None
    directed: bool | None = None
    min_delivery: Probability = 0.2
    link_uptime: Annotated[float, Meta(ge=0.001, le=1)] | None = None
    options: Options = {}

    @property
    def has_edge_list(self) -> bool:
        """Whether `topology` is a file. The loader makes paths absolute, and registered names never are."""
        return isabs(self.topology)


class FieldSettings(Settings, frozen=True):
    """The `[field]` table: simulated sensors on a known field."""

    name: str = "sinc"
    readings: PositiveCount | Annotated[tuple[Count, ...], _AGENT_COUNT_CONSTRAINT] = 9
    snr_db: Decibels | Annotated[tuple[Decibels, ...], _AGENT_COUNT_CONSTRAINT] = 20.0
    partition: Literal["uniform", "territory"] | None = None
    validation: Annotated[int, Meta(ge=1, le=1_000_000)] = 2000
    file: tuple[str, ...] = ()
    x: str | None = None
    y: str | None = None
    value: tuple[str, ...] = ()
    region: BoundingBox | None = None
    remove_offset: bool = False
    options: Options = {}

    def list_unequal_keys(self) -> list[str]:
        """Return the keys that give each agent a value or a territory of its own."""
        keys = [f"field.{name}" for name in ("readings", "snr_db") if isinstance(getattr(self, name), tuple)]
        return keys + ["field.partition"] * (self.partition == "territory")


class TableSettings(Settings, frozen=True):
    """Input files, and the parsing options that override auto-detection."""

    files: tuple[str, ...] = ()
    header_row: Annotated[int, Meta(ge=0, le=MAX_READING_COUNT)] | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    missing: tuple[FiniteFloat | str, ...] | None = None
    sheet: str | None = None

    @property
    def table_options(self) -> TableOptions:
        return TableOptions(self.header_row, self.delimiter, self.decimal, self.missing, self.sheet)


class SurveySettings(TableSettings, frozen=True):
    """The `[survey]` table: files of readings, their column roles and their projection."""

    x: str | None = None
    y: str | None = None
    z: str | None = None
    value: tuple[str, ...] = ()
    std: str | None = None
    robot: str | None = None
    position_topic: str | None = None
    max_fix_gap_s: Positive | None = None
    test: str | None = None
    holdout: Annotated[float, Meta(gt=0, lt=1)] | None = None
    degrees: bool | None = None
    centre: tuple[Annotated[float, Meta(ge=-180, le=360)], Annotated[float, Meta(ge=-90, le=90)]] | None = (
        None
    )
    from_zero: bool = False
    transform: Literal["log", "none"] | None = None
    log_shift: Annotated[float, Meta(ge=0, le=1e100)] | None = None
    time: str | None = None
    time_unit: TimeUnit | None = None
    day_first: bool | None = None
    at_time: str | None = None
    unit: str | None = None
    crs: str | None = None
    cell_size: Positive | None = None
    threshold: tuple[FiniteFloat, ...] | None = None

    @property
    def quantity(self) -> str:
        """The name of what the map shows."""
        names = self.value or ("value",)
        return names[0] if len(names) == 1 else f"length of ({', '.join(names)})"

    @property
    def log_options(self) -> LogOptions:
        return LogOptions(self.position_topic, self.max_fix_gap_s)


class MatricesSettings(Settings, frozen=True):
    """The `[matrices]` table: one .npz file of Phi and y per agent, and any file of the true weights."""

    files: tuple[str, ...] = ()
    weights: str | None = None


class SensingSettings(Settings, frozen=True):
    """The `[sensing]` table: random measurements of a planted sparse vector."""

    features: Annotated[int, Meta(ge=1, le=10_000)] = 500
    nonzeros: PositiveCount = 10
    measurements: PositiveCount = 12
    snr_db: Decibels = 20.0


class SamplesSettings(TableSettings, frozen=True):
    """The `[samples]` table: files of multivariate samples, and the grouping of columns into nodes."""

    groups: str | None = None
    block_size: PositiveCount | None = None
    positions: str | None = None


class PlantedSettings(Settings, frozen=True):
    """The `[planted]` table: a synthetic vector network with a known graph."""

    nodes: Annotated[int, Meta(ge=2, le=10_000)] = 30
    block_sizes: Annotated[tuple[Annotated[int, Meta(ge=1, le=100)], ...], Meta(min_length=1)] = (3, 5, 8)
    degree: Annotated[float, Meta(ge=0, le=10_000)] = 3.0
    samples: PositiveCount = 100
    autocorrelation: Annotated[float, Meta(ge=0, lt=1)] = 0.0


class BasisSettings(Settings, frozen=True):
    """The `[basis]` table: the grid of Gaussian basis functions."""

    grid: Annotated[tuple[PositiveCount, ...], _AXIS_COUNT_CONSTRAINT] | None = None
    width: Positive | Annotated[tuple[Positive, ...], _AXIS_COUNT_CONSTRAINT] | None = None
    angle: Annotated[float, Meta(ge=-360, le=360)] | None = None
    levels: Annotated[int, Meta(ge=1, le=24)] | None = None
    cells: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**38)], ...], _AXIS_COUNT_CONSTRAINT] | None = None
    region: Annotated[tuple[tuple[FiniteFloat, FiniteFloat], ...], _AXIS_COUNT_CONSTRAINT] | None = None
    constant: bool = True


class ConsensusSettings(Settings, frozen=True):
    """The `[consensus]` table: the protocol, payload and quantization of global sums."""

    protocol: str | None = None
    payload: Literal["cells", "compact", "dense", "readings"] | None = None
    rounding: Annotated[float, Meta(ge=0, le=1)] | Literal["auto"] | None = None
    max_bytes: Annotated[float, Meta(ge=1, le=1e18)] | None = None
    tolerance: Annotated[float, Meta(ge=1e-13, lt=1)] = 1e-9
    max_rounds: Annotated[int, Meta(ge=1, le=10**8)] | None = None
    trace_fits: Annotated[int, Meta(ge=0, le=10**8)] | None = None
    options: Options = {}

    @property
    def is_exact(self) -> bool:
        """Whether sums are known to be exact to rounding error. Nothing is known of a plug-in's."""
        has_converged = self.tolerance <= _MAX_EXACT_TOLERANCE and not self.max_rounds
        return self.protocol == "tree" or (has_converged and self.protocol in _ERROR_BOUNDED_PROTOCOLS)


class PrivacySettings(Settings, frozen=True):
    """The `[privacy]` table: what the agents hide from each other."""

    secure_aggregation: bool = True
    epsilon: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    value_range: tuple[FiniteFloat, FiniteFloat] | None = None


class ExploreSettings(Settings, frozen=True):
    """The `[explore]` table: robots that select where to measure."""

    policy: str = "uncertainty"
    steps: Annotated[int, Meta(ge=1, le=10_000)] = 50
    reach: Annotated[float, Meta(ge=1e-100)] | None = None
    target: Positive | None = None
    options: Options = {}


class LiveSettings(Settings, frozen=True):
    """The keys common to `[patrol]` and `[replay]`."""

    steps: Annotated[int, Meta(ge=1, le=10_000)] = 80
    range: Annotated[float, Meta(ge=0)] | None = None
    snapshots: Annotated[int, Meta(ge=1, le=100)] = 8
    real_step_s: Annotated[float, Meta(ge=1e-3, le=1e6)] = 0.1


class PatrolSettings(LiveSettings, frozen=True):
    """The `[patrol]` table: a live swarm on random-waypoint tracks."""

    step_s: Annotated[float, Meta(ge=1e-3, le=1e6)] = 60.0
    reach: Positive | None = None


class ReplaySettings(LiveSettings, frozen=True):
    """The `[replay]` table: a live swarm on the tracks of a recorded survey."""

    time: str | None = None
    time_unit: TimeUnit | None = None


class WorldTable(NamedTuple):
    """The marker of a table whose presence selects a world class in `worlds/registry.py`."""

    requires: str | None = None
    """The table that supplies the data, if this one does not."""


class Scenario(Settings, frozen=True):
    """The complete configuration of a run."""

    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    swarm: SwarmSettings = SwarmSettings()
    field: Annotated[FieldSettings | None, WorldTable()] = None
    survey: Annotated[SurveySettings | None, WorldTable()] = None
    matrices: Annotated[MatricesSettings | None, WorldTable()] = None
    sensing: Annotated[SensingSettings | None, WorldTable()] = None
    samples: Annotated[SamplesSettings | None, WorldTable()] = None
    planted: Annotated[PlantedSettings | None, WorldTable()] = None
    basis: BasisSettings = BasisSettings()
    estimator: EstimatorSettings = EstimatorSettings()
    consensus: ConsensusSettings = ConsensusSettings()
    privacy: PrivacySettings = PrivacySettings()
    radio: RadioSettings = RadioSettings()
    explore: Annotated[ExploreSettings | None, WorldTable(requires="field")] = None
    patrol: Annotated[PatrolSettings | None, WorldTable(requires="field")] = None
    replay: Annotated[ReplaySettings | None, WorldTable(requires="survey")] = None
    checksums: dict[str, str] | None = None
    """The `input.checksums` of the run that this scenario repeats."""

    @property
    def time_options(self) -> TimeOptions:
        """The options for the survey's times. A key of `[replay]` overrides that of `[survey]`."""
        survey, replay = self.survey or SurveySettings(), self.replay or ReplaySettings()
        return TimeOptions(
            replay.time or survey.time,
            replay.time_unit or survey.time_unit,
            survey.day_first,
            is_required=bool(survey.time or survey.time_unit or survey.at_time),
            needs_durations=self.replay is not None,
        )


WORLD_TABLES: dict[str, WorldTable] = {
    table: marker
    for table, annotation in Scenario.__annotations__.items()
    for marker in getattr(annotation, "__metadata__", ())
    if isinstance(marker, WorldTable)
}
DATA_SOURCE_TABLES = tuple(table for table, marker in WORLD_TABLES.items() if marker.requires is None)
"""The tables that supply data. A scenario has exactly one."""

FILE_LIST_KEYS = {"survey.files", "matrices.files", "samples.files", "field.file"}
FILE_KEYS = {"survey.test", "matrices.weights", "samples.groups", "samples.positions", "swarm.topology"}
UNBOUNDED_KEYS = {
    "estimator.max_variance",
    "radio.bits_per_second",
    "explore.reach",
    "patrol.range",
    "replay.range",
}
"""The keys whose value may be infinite."""
