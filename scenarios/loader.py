"""Loading and validation of a `Scenario` from a built-in name, a TOML file or a mapping."""

import glob
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import msgspec.inspect

from ..protocols.link.presets import PRESETS, RadioPreset, resolve_preset
from .builtin_scenarios import list_builtin_scenarios
from .config.schema import DATA_SOURCE_TABLES, FILE_KEYS, FILE_LIST_KEYS, UNBOUNDED_KEYS, Scenario
from .config.serialization import restore_infinities, to_jsonable, to_toml
from .config.validation import PLUGIN_LOADING_HINT
from .errors import BadInput, format_suggestion
from .files import decode_text
from .topologies import TOPOLOGIES

MAX_SCENARIO_BYTES = 1_000_000

type ScenarioSource = str | PathLike[str] | Mapping[str, Any]

_COLUMN_LIST_KEYS = {"survey.value", "field.value"}
_CASE_SENSITIVE_KEYS = {
    *(f"survey.{key}" for key in ("x", "y", "z", "std", "robot", "position_topic", "time", "unit", "crs")),
    *(f"{table}.{key}" for table in ("survey", "samples") for key in ("sheet", "delimiter")),
    *("field.x", "field.y", "replay.time"),
}
PLUGIN_KEYS = {"consensus.protocol", "estimator.method", "field.name", "swarm.topology", "explore.policy"}
_TYPE_DESCRIPTIONS = {"int": "an integer", "float": "a number", "str": "text", "bool": "true or false"}
_TYPE_DESCRIPTIONS |= {"array": "a list", "object": "a table"}
_HINTS_BY_SUFFIX = dict.fromkeys(
    (".csv", ".tsv", ".xlsx"), " Tables go to `swarmsbl map` or `swarmsbl graph`."
)
_EXAMPLES_BY_KEY = {
    "basis.grid": "[15, 15]",
    "basis.region": "[[0, 10], [0, 5]]",
    "radio.bits_per_second": "250e3",
    "radio.crash": "[{agent=3, round=2}]",
    "radio.access": "csma, aloha, tdma or separate",
    "radio.duty_cycle": "0.01, for 1%",
    "radio.loss": "0.1, for 10%",
    "survey.crs": "EPSG:32632",
    "survey.decimal": '","',
    "survey.centre": "[8.5, 47.4]",
    "survey.time_unit": "s, ms, us, ns, min, h, d or hhmmss",
    "replay.time_unit": "s, ms, us, ns, min, h, d or hhmmss",
}


def load_scenario(source: ScenarioSource, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Return the validated scenario of `source` with `overrides` applied.

    Paths become absolute. Those in a file are relative to its directory, and all others to the working
    directory.
    """
    tables, base_directory = (source, Path()) if isinstance(source, Mapping) else _read_scenario_file(source)
    settings = dict(_flatten_settings(tables, base_directory))
    flat_overrides = dict(_flatten_settings(overrides or {}, Path()))
    if str(flat_overrides.get("swarm.topology", "ring")) not in TOPOLOGIES:
        settings.pop("swarm.agents", None)  # an edge list that overrides the topology sets the agent count
    if any(isinstance(flat_overrides.get(key), list | tuple) for key in ("field.readings", "field.snr_db")):
        settings.pop("swarm.agents", None)  # so does a list with one value per agent
    settings = _apply_radio_preset(settings, flat_overrides)
    if flat_overrides.get("radio.preset"):
        del flat_overrides["radio.preset"]  # radio.spreading_factor may have selected another
    for key in PLUGIN_KEYS & flat_overrides.keys() & settings.keys():
        if flat_overrides[key] != settings[key]:  # drop the options of the replaced plug-in
            options_prefix = f"{key.partition('.')[0]}.options."
            settings = {
                name: value for name, value in settings.items() if not name.startswith(options_prefix)
            }
    nested_tables: dict[str, Any] = {}
    for key, value in (settings | flat_overrides).items():
        *parent_tables, name = key.split(".", 2)
        if value is None:
            continue
        table = reduce(lambda outer, inner: outer.setdefault(inner, {}), parent_tables, nested_tables)
        if parent_tables or key in _get_scenario_keys():
            table[name] = value
        else:
            table.setdefault(name, {})
    try:
        scenario = msgspec.convert(nested_tables, Scenario)
    except msgspec.ValidationError as error:
        raise BadInput(_format_validation_error(str(error), settings | flat_overrides)) from None
    sources = [f"[{name}]" for name in DATA_SOURCE_TABLES if name in nested_tables]
    if len(sources) != 1:
        choices = ", ".join(f"[{name}]" for name in DATA_SOURCE_TABLES)
        raise BadInput(f"A scenario needs one of {choices}, but has {' and '.join(sources) or 'none'}.")
    return scenario


def _apply_radio_preset(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` merged with the values of `radio.preset`.

    A preset in `overrides` takes precedence over `settings`. A preset in `settings` only supplies defaults.
    """
    name = (settings | dict(overrides)).get("radio.preset")
    if name is None:
        return settings
    if not isinstance(name, str) or name not in PRESETS:
        raise BadInput(
            f"radio.preset: there is no radio {name!r:.60}. {format_suggestion(str(name), PRESETS)}"
        )
    file_values, override_values = (
        {key: source[f"radio.{key}"] for key in RadioPreset._fields if f"radio.{key}" in source}
        for source in (settings, overrides)
    )
    if "radio.preset" in overrides:
        settings, file_values = settings | {"radio.deadline_s": None}, {}
    # A saved scenario lists every value. Those that the preset supplies anyway must follow `overrides`.
    custom_values = {}
    for key, value in file_values.items():
        other_values = {other: file_values[other] for other in file_values.keys() - {key}}
        if value != resolve_preset(name, other_values)[key]:
            custom_values[key] = value
    values = resolve_preset(name, custom_values | override_values)
    return settings | {f"radio.{key}": value for key, value in values.items()}


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it stripped if it is not valid TOML."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        return text.strip()


def _read_scenario_file(source: str | PathLike[str]) -> tuple[dict[str, Any], Path]:
    """Return the parsed TOML of `source`, a path or a built-in name, and the file's directory."""
    path = Path(source)
    try:
        if not path.is_file():
            if str(source).lower() not in list_builtin_scenarios():
                if (rerun_file := path / "rerun.toml").is_file():
                    raise BadInput(f"{source} is a saved run. To repeat it, give {rerun_file}.")
                suggestion = format_suggestion(str(source), list_builtin_scenarios())
                raise BadInput(f"{source} is neither a file nor a built-in. {suggestion}")
            path = list_builtin_scenarios()[str(source).lower()]
        if path.stat().st_size > MAX_SCENARIO_BYTES:
            raise BadInput(f"{path}: a scenario can have at most {MAX_SCENARIO_BYTES:,} bytes.")
        return tomllib.loads(decode_text(path.read_bytes())), path.parent
    except BadInput:
        raise
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except RecursionError:
        raise BadInput(f"{path}: its lists or tables are nested too deeply.") from None
    except ValueError as error:
        hint = _HINTS_BY_SUFFIX.get(path.suffix.lower(), "")
        raise BadInput(f"{path}: this is not a TOML scenario: {error}.{hint}") from None


@cache
def _get_scenario_keys() -> dict[str, bool]:
    """Return a mapping from each dotted scenario key to whether its default is None."""

    def iter_keys(struct: msgspec.inspect.StructType, prefix: str) -> Iterator[tuple[str, bool]]:
        for field in struct.fields:
            field_types = getattr(field.type, "types", [field.type])
            if tables := [
                field_type for field_type in field_types if isinstance(field_type, msgspec.inspect.StructType)
            ]:
                yield from iter_keys(tables[0], f"{field.name}.")
            else:
                yield prefix + field.name, field.default is None

    scenario = msgspec.inspect.type_info(Scenario)
    assert isinstance(scenario, msgspec.inspect.StructType)
    return dict(iter_keys(scenario, ""))


def _flatten_settings(
    tables: Mapping[str, Any], base_directory: Path, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and normalized value of each setting in `tables`, with `prefix` prepended.

    Each table's name precedes its keys, with the value True. Paths are resolved against `base_directory`.
    """
    for name, value in tables.items():
        key = normalize_key(f"{prefix}{name}")
        if key.count(".") > 1 and key.rsplit(".", key.count(".") - 1)[0] in _get_option_tables():
            yield key, _normalize_plugin_option(key, value)
        elif key in _get_option_tables():
            if not isinstance(value, Mapping | None):
                raise BadInput(f"{key} is a table, such as {{bits = 4}}, but has {value!r:.60}.")
            yield from _flatten_settings(value or {}, base_directory, f"{key}.")
        elif key in _get_scenario_keys():
            yield key, _normalize_value(key, value, base_directory)
        elif key not in Scenario.__struct_fields__:
            raise BadInput(f"There is no scenario key {key!r}. {_suggest_key(key)}")
        elif isinstance(value, Mapping):
            yield key, True
            yield from _flatten_settings(value, base_directory, f"{key}.")
        elif value is not None:
            raise BadInput(f"{key} is a table, not a value. {_suggest_key(f'{key}.name')}")


def normalize_key(key: str) -> str:
    """Return `key` in lower case, except for a plug-in's option name, which is case-sensitive."""
    parts = key.strip().split(".", 2)
    return ".".join([*map(str.lower, parts[:2]), *parts[2:]])


def _get_option_tables() -> set[str]:
    """Return the dotted names of the tables of plug-in options."""
    return {f"{key.partition('.')[0]}.options" for key in PLUGIN_KEYS}


def _normalize_plugin_option(key: str, value: Any) -> Any:
    """Return `value` as built-in types that TOML can store, so that all processes and reruns agree."""
    try:
        jsonable = to_jsonable(value)
        to_toml({"value": jsonable})
    except TypeError, AttributeError, RecursionError:
        raise BadInput(f"{key} must be a number, text, or a list or table of them: {value!r:.60}.") from None
    return restore_infinities(jsonable)


def _suggest_key(key: str) -> str:
    """Return a hint that names the valid keys closest to the unknown `key`."""
    table, _, name = key.rpartition(".")
    if same_name_keys := [
        valid_key
        for valid_key in _get_scenario_keys()
        if valid_key.rpartition(".")[2] == name and table in ("", "swarm")
    ]:
        return f"Did you mean {' or '.join(map(repr, same_name_keys))}?"
    sibling_keys = [valid_key for valid_key in _get_scenario_keys() if valid_key.startswith(f"{table}.")]
    return format_suggestion(
        key, sibling_keys or (_get_scenario_keys() if table else Scenario.__struct_fields__)
    )


def _normalize_value(key: str, value: Any, base_directory: Path) -> Any:
    """Return `value` in the form that the schema expects for `key`.

    Paths are resolved against `base_directory`, scalars are expanded to lists, and keywords are lowercased.
    """
    if key == "survey.at_time" and value is not None:  # a number, text, or a date, time or duration
        return str(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if key in FILE_LIST_KEYS:
        patterns = value if isinstance(value, list | tuple) else [value]
        return [
            str(file) for pattern in patterns for file in _resolve_file_pattern(key, pattern, base_directory)
        ]
    if key in FILE_KEYS and isinstance(value, str | PathLike):
        if key == "swarm.topology" and str(value).lower() in TOPOLOGIES:
            return str(value).lower()
        return str(_resolve_file_pattern(key, value, base_directory)[0])
    if key in _COLUMN_LIST_KEYS and isinstance(value, str | int):
        return [name.strip() for name in str(value).split(",")]
    if key in ("survey.missing", "samples.missing", "survey.threshold") and isinstance(
        value, str | int | float
    ):
        return [value]
    if key == "basis.grid" and isinstance(value, int):
        return [value, value]
    if key in _CASE_SENSITIVE_KEYS:
        return str(value) if isinstance(value, int) else value
    if isinstance(value, str):
        value = value.strip().lower()
        if key in UNBOUNDED_KEYS and value == "inf":
            return math.inf
        # "auto" means unset, except for consensus.rounding, where it is a distinct value.
        if _get_scenario_keys()[key] and value == "auto" and key != "consensus.rounding":
            return None
    return value


def _resolve_file_pattern(key: str, pattern: Any, base_directory: Path) -> list[Path]:
    """Return the absolute paths that match the path or glob `pattern` in `base_directory`.

    They are in natural order, with agent_2 before agent_10. If none match, raises `BadInput` citing `key`.
    """
    if not isinstance(pattern, str | PathLike):
        raise BadInput(f"{key} must name files, but has {pattern!r}.")
    try:
        name = str(Path(pattern).expanduser())
        matches = [name] if (base_directory / name).exists() else glob.glob(name, root_dir=base_directory)
    except OSError, ValueError, RuntimeError:
        matches = []
    if not matches and key == "swarm.topology":
        suggestion = format_suggestion(str(pattern), TOPOLOGIES)
        raise BadInput(
            f"{key}: {pattern!r} is neither a file nor a topology. {suggestion} {PLUGIN_LOADING_HINT}"
        )
    if not matches:
        raise BadInput(f"{key}: there is no file {base_directory / pattern}.")
    matches.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file))
    return [(base_directory / file).absolute() for file in matches]


def _format_validation_error(error: str, settings: Mapping[str, Any]) -> str:
    """Rewrite msgspec's `error` as a message that names the key, its value in `settings` and an example."""
    cause, _, key = error.partition(" - at `$.")
    key = key.rstrip("`")
    cause = re.sub(r"`([a-z |]+)`", lambda types: _describe_types(types[1]), cause)
    value_text = f" = {settings[key]!r:.60}" if key in settings else ""
    example = _EXAMPLES_BY_KEY.get(key.partition("[")[0])
    return f"{key}{value_text}: {cause[0].lower()}{cause[1:]}." + (
        f" For example: {example}." if example else ""
    )


def _describe_types(types: str) -> str:
    """Return a description of msgspec's union `types`, such as "an integer or text" for `int | str`."""
    return " or ".join(_TYPE_DESCRIPTIONS.get(name, name) for name in types.split(" | ") if name != "null")
