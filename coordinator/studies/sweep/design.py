"""The specification of a sweep: the content of `sweep.json`, validated before any run."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ....agents import plugins
from ....agents.runtime.control_messages import PACKAGE_VERSION, escape_surrogates
from ....protocols.core.errors import PluginFault
from ....protocols.plugins.spec import PluginSpec
from ....scenarios.checksums import compute_file_checksum
from ....scenarios.config.schema import Scenario
from ....scenarios.config.serialization import list_scenario_files, to_jsonable
from ....scenarios.errors import BadInput
from ....scenarios.loader import PLUGIN_KEYS, ScenarioSource, load_scenario, normalize_key
from ....scenarios.plan import build_plan
from ....scenarios.plugin_specs import distribute_plugin_options, get_plugin_specs
from ...results.migration import complete_scenario
from .values import MAX_SETTINGS

SWEEP_FORMAT = 2
MAX_RUNS = 1_000_000


class Setting(Struct):
    """One combination of values of the varied keys, and its complete scenario."""

    values: list[Any]
    """One per varied key."""
    scenario: dict[str, Any]


class Design(Struct, kw_only=True):
    """The settings and seeds of a sweep. Runs are indexed seed by seed, so a prefix covers every setting."""

    format: int = SWEEP_FORMAT
    version: str = PACKAGE_VERSION
    driver: Literal["memory", "processes"]
    keys: list[str]
    first_seed: int
    seeds: Annotated[int, Meta(ge=1, le=MAX_RUNS)]
    files: dict[str, str]
    """The SHA-256 of each file that the runs read."""
    settings: Annotated[list[Setting], Meta(min_length=1)]
    plugins: dict[str, str] = {}
    """A checksum of each plug-in, by name only: nothing here says where to load code from."""

    @property
    def run_count(self) -> int:
        return len(self.settings) * self.seeds

    def get_run(self, run_index: int) -> tuple[Setting, int]:
        """Return the setting and the seed of run `run_index`."""
        seed_offset, setting_index = divmod(run_index, len(self.settings))
        return self.settings[setting_index], self.first_seed + seed_offset

    def describe_difference(self, saved_design: Design) -> str | None:
        """Describe the first difference from `saved_design`, or return None if they are equal."""
        # An absent scenario key equals an unset one, so that a new key does not prevent resuming.
        for properties, saved_properties in zip(
            self._iter_properties(), saved_design._iter_properties(), strict=False
        ):
            for name in properties | saved_properties:
                if (value := properties.get(name)) != (saved_value := saved_properties.get(name)):
                    return f"{name} is {saved_value!s:.200} there, and {value!s:.200} here"
        values, saved_values = (
            [setting.values for setting in design.settings] for design in (self, saved_design)
        )
        return None if values == saved_values else "its settings differ"

    def _iter_properties(self) -> Iterator[dict[str, Any]]:
        """Yield the properties that a resumed sweep must share, by name, in groups."""
        yield {"swarmsbl's version": self.version, "the network": self.driver}
        yield {"--runs": self.seeds, "the first seed": self.first_seed, "the list of varied keys": self.keys}
        yield {
            key: ", ".join(dict.fromkeys(format_value(setting.values[index]) for setting in self.settings))
            for index, key in enumerate(self.keys)
        }
        for setting in self.settings:
            yield dict(sorted(flatten_tables(setting.scenario)))
        yield {f"the checksum of {file}": digest[:12] for file, digest in self.files.items()}
        yield {f"the checksum of the {name}": digest for name, digest in self.plugins.items()}


def build_grid_design(
    source: ScenarioSource,
    overrides: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    seed_count: int,
    use_processes: bool,
) -> Design:
    """Return the design with every combination of the values in `vary`, the last key changing fastest."""
    for key, values in vary.items():
        if key == "seed":
            raise BadInput("A sweep varies the seed itself: --runs says how many, and --seed the first.")
        if key in map(normalize_key, overrides):
            raise BadInput(f"{key} is both set and varied. Leave out one of the two.")
        check_values(key, values)
    if (setting_count := prod(map(len, vary.values()))) > MAX_SETTINGS:
        raise BadInput(f"These values make {setting_count:,} settings, past the limit of {MAX_SETTINGS:,}.")
    design_points = [
        (values, {**overrides, **dict(zip(vary, values, strict=True))}) for values in product(*vary.values())
    ]
    return build_design(source, list(vary), design_points, seed_count, use_processes)


def check_values(key: str, values: Sequence[Any]) -> None:
    """Raise `BadInput` if the `values` of `key` include a table or a duplicate."""
    if any(isinstance(value, Mapping) for value in values):
        raise BadInput(f"A sweep varies keys such as radio.loss, but {key} was given a whole table.")
    if len({value if isinstance(value, int | float) else repr(value) for value in values}) < len(values):
        raise BadInput(f"{key} is given a value twice, which would double its runs.")


def build_design(
    source: ScenarioSource,
    keys: Sequence[str],
    design_points: Sequence[tuple[Sequence[Any], Mapping[str, Any]]],
    seed_count: int,
    use_processes: bool,
) -> Design:
    """Return a validated design. Each of `design_points` is a setting's values of `keys`, and overrides."""
    if not 1 <= (run_count := seed_count * len(design_points)) <= MAX_RUNS:
        raise BadInput(f"A sweep has 1 to {MAX_RUNS:,} runs in all, but --runs asks for {run_count:,}.")
    scenarios = distribute_plugin_options(
        [load_scenario(source, overrides) for _, overrides in design_points]
    )
    settings = [
        Setting(to_jsonable(values), to_jsonable(scenario))
        for (values, _), scenario in zip(design_points, scenarios, strict=True)
    ]
    files = sorted({file for scenario in scenarios for file in list_scenario_files(scenario)})
    design = Design(
        driver="processes" if use_processes else "memory",
        keys=list(keys),
        first_seed=settings[0].scenario["seed"],
        seeds=seed_count,
        files={file: compute_file_checksum(file) for file in files},
        settings=settings,
        plugins=plugins.compute_checksums(list_plugin_specs(scenarios)),
    )
    load_scenario(settings[0].scenario, {"seed": design.first_seed + seed_count - 1})
    _check_plans(design)
    return design


def list_plugin_specs(scenarios: Iterable[Scenario]) -> list[PluginSpec]:
    """Return the distinct registered plug-ins that `scenarios` name."""
    specs_by_name = {
        str(spec): spec for scenario in scenarios for spec in get_plugin_specs(scenario).values()
    }
    return [spec for spec in specs_by_name.values() if spec.name in spec.registry]


def _check_plans(design: Design) -> None:
    """Raise the planning error if `design`, or one of its plug-ins, fails for every sampled run.

    A setting that fails only for some seeds or combinations is a result of the sweep.
    """

    @cache
    def get_planning_error(run_index: int) -> Exception | None:
        setting, seed = design.get_run(run_index)
        try:
            build_plan(load_scenario(setting.scenario, {"seed": seed}))
        except (BadInput, PluginFault) as error:
            return error
        return None

    sampled_runs = range(min(design.run_count, 3 * len(design.settings)))
    groups: dict[tuple[str, str], list[int]] = {("", ""): list(sampled_runs)}
    for run_index in sampled_runs:
        for key, value in zip(design.keys, design.get_run(run_index)[0].values, strict=True):
            if key in PLUGIN_KEYS:
                groups.setdefault((key, format_value(value)), []).append(run_index)
    for run_indices in groups.values():
        if all(map(get_planning_error, run_indices)) and (error := get_planning_error(run_indices[0])):
            raise error


def hash_design(designs: Design | Mapping[str, Design]) -> str:
    """Return a short hash of `designs`, which names the directory that the same command resumes."""
    encoded_designs = msgspec.json.encode(escape_surrogates(msgspec.to_builtins(designs)))
    return hashlib.sha256(encoded_designs).hexdigest()[:8]


def open_design(directory: Path) -> Design:
    """Load `sweep.json` from `directory`. Raises `BadInput` if it is invalid or of a later format."""
    try:
        fields = json.loads((directory / "sweep.json").read_bytes())
        is_later_format = fields["format"] > SWEEP_FORMAT
        design = None if is_later_format else msgspec.convert(fields, Design)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(f"{directory} does not hold a complete sweep.json: {error}.") from None
    if design is None:
        raise BadInput(f"{directory} was written by a later swarmsbl (format {fields['format']}).")
    if design.run_count > MAX_RUNS:
        raise BadInput(f"{directory} names more than the limit of {MAX_RUNS:,} runs.")
    for setting in design.settings:
        setting.scenario |= complete_scenario(setting.scenario)
    return design


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of the nested `tables` under dotted keys that start with `prefix`."""
    for name, value in tables.items():
        if isinstance(value, Mapping):
            yield from flatten_tables(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def format_value(value: Any) -> str:
    """Return a varied `value` as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def iter_strings(scenario: Mapping[str, Any]) -> Iterator[str]:
    """Yield every string value in `scenario`, including those in lists."""
    for _, value in flatten_tables(scenario):
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))
