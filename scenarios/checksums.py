"""The SHA-256 of a run's data files and plug-ins, by which a rerun detects that one was edited."""

import hashlib
import inspect
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ..protocols.plugins.spec import PluginSpec
from .config.schema import Scenario
from .config.serialization import list_scenario_files
from .files import SURROGATE_PATTERN
from .plugin_specs import get_plugin_specs
from .tables.log_formats import list_bag_files


def compute_input_checksums(scenario: Scenario) -> dict[str, str]:
    """Return the checksum of each data file and plug-in of `scenario`, by name.

    Readings under `privacy.epsilon` get none: anyone could test a guess of them against it.
    """
    private_files = scenario.survey.files if scenario.survey and scenario.privacy.epsilon else ()
    checksums = {
        name: compute_file_checksum(file)
        for file, name in _get_distinct_names(list_scenario_files(scenario)).items()
        if file not in private_files
    }
    for spec in get_plugin_specs(scenario).values():
        if spec.name in spec.registry and not spec.is_builtin:
            checksums[str(spec)] = _compute_plugin_checksum(spec)
    return {name: checksum for name, checksum in checksums.items() if checksum}


def describe_edited_inputs(expected: Mapping[str, str], actual: Mapping[str, str]) -> list[str]:
    """Return a warning for each input whose `actual` checksum differs from the `expected` one."""
    return [
        f"The input {name} has been edited or replaced since the run that this scenario repeats: its "
        "checksum differs, so the result may differ too."
        for name, checksum in actual.items()
        if expected.get(name, checksum).lower() != checksum
    ]


def compute_file_checksum(file: str) -> str:
    """Return the SHA-256 of `file`, or "" if it is no regular file or cannot be read.

    That of a bag directory is the SHA-256 of what `sha256sum` prints for its metadata and storage files.
    """
    try:
        if bag_files := list_bag_files(Path(file)):
            listing = "".join(f"{compute_file_checksum(str(path))}  {path.name}\n" for path in bag_files)
            return hashlib.sha256(os.fsencode(listing)).hexdigest()
        status = Path(file).stat()
        cache_key = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _hash_file(file, *cache_key) if Path(file).is_file() else ""
    except OSError:
        return ""


@lru_cache(4096)
def _hash_file(file: str, *_: int) -> str:
    """Return the SHA-256 of `file`. The other arguments, its size and times, only key the cache."""
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _compute_plugin_checksum(spec: PluginSpec) -> str:
    """Return the SHA-256 of the file that defines `spec`, in a notebook that of its source, or else ""."""
    with suppress(OSError, TypeError):
        target = inspect.unwrap(spec.target)
        file_checksum = compute_file_checksum(inspect.getfile(target))
        return file_checksum or hashlib.sha256(inspect.getsource(target).encode()).hexdigest()
    return ""


def _get_distinct_names(files: Iterable[str]) -> dict[str, str]:
    """Return the name of each of `files`, with as many directories as distinguish it from the others.

    So a name stays valid when the data is moved. Bytes that are not UTF-8 become underscores.
    """
    names, remaining_parts, depth = {}, {file: Path(file).parts for file in files}, 1
    ordered_files = list(remaining_parts)
    while remaining_parts:
        counts = Counter(parts[-depth:] for parts in remaining_parts.values())
        for file, parts in list(remaining_parts.items()):
            if counts[parts[-depth:]] == 1 or depth >= len(parts):
                names[file] = Path(*remaining_parts.pop(file)[-depth:]).as_posix()
        depth += 1
    return {file: SURROGATE_PATTERN.sub("_", names[file]) for file in ordered_files}
