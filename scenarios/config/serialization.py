"""Conversion between a `Scenario` and nested dicts that JSON and TOML can represent."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
lazy import tomli_w

from .schema import FILE_KEYS, FILE_LIST_KEYS, UNBOUNDED_KEYS, Scenario


def serialize_scenario(scenario: Scenario, directory: Path | None = None) -> dict[str, Any]:
    """Return `scenario` as nested dicts. Paths inside `directory` become relative, so that it is movable."""
    base_directory = directory and directory.absolute()

    def to_relative_path(file: str) -> str:
        return (
            Path(file).relative_to(base_directory).as_posix()
            if base_directory and Path(file).is_relative_to(base_directory)
            else file
        )

    return _map_file_values(to_jsonable(scenario), to_relative_path)


def deserialize_scenario(serialized: Mapping[str, Any], directory: Path) -> Scenario:
    """Invert `serialize_scenario`, resolving relative paths against `directory`.

    Unlike `load_scenario`, this requires neither the files nor the plug-ins to exist.
    """

    def to_absolute_path(file: str) -> str:
        return str(directory.absolute() / file) if "/" in file else file  # names have no slash

    tables = _map_file_values(serialized, to_absolute_path)
    for table, _, name in (key.partition(".") for key in UNBOUNDED_KEYS):
        if name in (tables.get(table) or ()):
            tables[table][name] = restore_infinities(tables[table][name])
    return msgspec.convert(tables, Scenario)


def list_scenario_files(scenario: Scenario) -> list[str]:
    """Return the absolute paths of the input files of `scenario`."""
    files: list[str] = []
    _map_file_values(to_jsonable(scenario), files.append)
    return [file for file in files if Path(file).is_absolute()]


def map_scenario_files(scenario: Scenario, transform: Callable[[str], str]) -> Scenario:
    """Return `scenario` with `transform` applied to the value of each file key."""
    return deserialize_scenario(_map_file_values(to_jsonable(scenario), transform), Path())


def _map_file_values(serialized: Mapping[str, Any], transform: Callable[[str], object]) -> dict[str, Any]:
    """Return a copy of `serialized` with `transform` applied to each value of a file key."""
    tables = {name: dict(table) if isinstance(table, dict) else table for name, table in serialized.items()}
    for table, _, name in (key.partition(".") for key in sorted(FILE_LIST_KEYS | FILE_KEYS)):
        if files := (tables.get(table) or {}).get(name):
            tables[table][name] = transform(files) if isinstance(files, str) else list(map(transform, files))
    return tables


def to_jsonable(value: Any) -> Any:
    """Convert `value` to JSON-compatible built-in types. Infinity becomes "inf", and NaN becomes None."""

    def encode_non_finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: encode_non_finite(element) for key, element in item.items()}
        if isinstance(item, list | tuple):
            return [encode_non_finite(element) for element in item]
        if isinstance(item, float) and not math.isfinite(item):
            return None if math.isnan(item) else str(item)
        return item

    return encode_non_finite(
        msgspec.to_builtins(
            value, enc_hook=lambda item: str(item) if isinstance(item, Path) else item.tolist(), str_keys=True
        )
    )


def to_toml(tables: Mapping[str, Any]) -> str:
    """Return `tables` as TOML, omitting None values and empty `options` tables."""

    def drop_unset_keys(table: Mapping[str, Any]) -> dict[str, Any]:
        set_values = {
            key: value
            for key, value in table.items()
            if value is not None and (key, value) != ("options", {})
        }
        return {
            key: drop_unset_keys(value) if isinstance(value, Mapping) else value
            for key, value in set_values.items()
        }

    # Collapse each list to one line. Newlines in strings are escaped, so strings are unaffected.
    text = re.sub(r"(?<=\[)\n +|,\n *(?=\])", "", tomli_w.dumps(drop_unset_keys(tables)))
    return re.sub(r",\n +", ", ", text)


def restore_infinities(value: Any) -> Any:
    """Recursively convert "inf" and "-inf" in `value`, as written by `to_jsonable`, back to floats."""
    if isinstance(value, dict):
        return {key: restore_infinities(element) for key, element in value.items()}
    if isinstance(value, list):
        return list(map(restore_infinities, value))
    return float(value) if value in ("inf", "-inf") else value
