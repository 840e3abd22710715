"""Storage of a scenario's Python objects as files, which agent processes, sweeps and reruns can read."""

import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from msgspec.structs import replace

from ..agents.learning.statistics import convert_to_real
from ..agents.plugins import Plugins
from ..protocols.core.requests import Array
from .config.schema import FieldSettings, Scenario
from .config.validation import activate_plugins
from .errors import BadInput
from .fields import FIELDS, KnownField, Region, accepts_time
from .files import ScratchDirectory
from .loader import ScenarioSource, normalize_key
from .topologies import is_networkx_graph
lazy from .edge_list import save_graph, save_graph_sequence
lazy from .rasters import save_function_samples, save_raster
lazy from .tables.formats.npz_table import save_columns

_TABLE_LIST_KEYS = ("survey.files", "samples.files")
_TABLE_KEYS = ("survey.test", "samples.groups", "samples.positions")
_FIELD_KEYS = ("field.name", "field.file")
_UNIT_SQUARE: Region = ((0.0, 1.0), (0.0, 1.0))


class ObjectStore:
    """A store for the objects of one API call. Equal objects get the same path.

    In a given `directory` the files are content-addressed, so that a repeated sweep gets the same paths.
    Temporary files are numbered instead: a result saves their names, and `privacy.epsilon` covers no hash.
    """

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self.scratch_directory: ScratchDirectory | None = None
        """The temporary directory that is created on first use if `directory` is None."""
        self._functions: dict[str, _RecordingFunction] = {}
        self._numbers_by_digest: dict[str, int] = {}

    @property
    def has_functions(self) -> bool:
        return bool(self._functions)

    def convert_source(self, source: ScenarioSource) -> ScenarioSource:
        """Return `source` with its objects replaced by paths or names, if it is a mapping."""
        return self.convert_tables(source) if isinstance(source, Mapping) else source

    def convert_tables(self, tables: Mapping[str, Any] | None, prefix: str = "") -> dict[str, Any]:
        """Return the nested or dotted `tables` with each object replaced by a path or a registered name."""
        converted_tables = {}
        for name, value in (tables or {}).items():
            key = normalize_key(f"{prefix}{name}")
            if isinstance(value, Mapping) and key in Scenario.__struct_fields__ and key != "checksums":
                converted_tables[name] = self.convert_tables(value, f"{key}.")
            else:
                key, value = self.convert_setting(key, value)
                converted_tables[key.removeprefix(prefix)] = value
        return converted_tables

    def convert_setting(self, key: str, value: Any) -> tuple[str, Any]:
        """Store `value` if it is an object, and return the key and the path or name that replace it.

        The returned key differs from `key` where a field must be `field.name` or `field.file`.
        """
        if value is None or isinstance(value, str | PathLike):
            return key, value
        if key == "swarm.topology" and is_networkx_graph(value):
            return key, self._store_file("topology.json", partial(save_graph, graph=value))
        if key == "swarm.topology" and isinstance(value, list | tuple):
            return key, self._store_file("topology.json", partial(save_graph_sequence, graphs=value))
        if key in _FIELD_KEYS and callable(value):
            return "field.name", self._register_function(value)
        if key in _FIELD_KEYS and (isinstance(value, np.ndarray) or _is_row_list(value)):
            return "field.file", self._store_file("raster.npz", partial(save_raster, heights=value))
        if key == "matrices.files" and isinstance(value, list | tuple):
            return key, _copy_repeated_files(value, list(map(self._store_matrices, value)))
        if key == "matrices.weights":
            return key, self._store_arrays(key, "weights.npz", {"weights": value})
        if key == "samples.groups" and isinstance(value, Mapping):
            value = {"column": list(map(str, value)), "group": list(map(str, value.values()))}
        if key in _TABLE_KEYS:
            return key, self._store_table(key.partition(".")[2], value)
        if key in _TABLE_LIST_KEYS or (key in _FIELD_KEYS and hasattr(value, "columns")):
            is_table_list = isinstance(value, list | tuple) and not _is_row_list(value)
            items = value if is_table_list else [value]
            files = _copy_repeated_files(
                items, [self._store_table(key.partition(".")[0], item) for item in items]
            )
            return "field.file" if key in _FIELD_KEYS else key, files
        return key, value

    def replace_function_with_samples(self, scenario: Scenario) -> Scenario:
        """Return `scenario` with its field function replaced by a file of the values that the run sampled."""
        field = scenario.field
        if not field or field.file or field.name not in self._functions:
            return scenario
        file = self._save_function_samples(field.name, field.region or _UNIT_SQUARE)
        return replace(scenario, field=replace(field, name=FieldSettings().name, file=(file,), options={}))

    def save_all_function_samples(self) -> None:
        """Save the values sampled from each function over all runs so far."""
        for name, function in self._functions.items():
            if function.calls:
                self._save_function_samples(name, _UNIT_SQUARE)

    def _save_function_samples(self, name: str, region: Region) -> str:
        """Save and clear the recorded calls of the function `name` over `region`, and return the path."""
        calls, self._functions[name].calls = self._functions[name].calls, {}
        points, values = (np.concatenate(arrays) for arrays in zip(*calls.values(), strict=True))
        times = [time for (_, time), call in calls.items() if time is not None for _ in call[1]]
        return self._store_file(
            f"{name}.npz", lambda path: save_function_samples(path, points, values, times or None, region)
        )

    def _register_function(self, function: Callable[..., Any]) -> str:
        """Register `function` as a field on the unit square, and return its generated name."""
        name = "function" + f"-{len(self._functions) + 1}" * bool(self._functions)
        recording_function = self._functions[name] = _RecordingFunction(function)

        def build_field(**options: Any) -> KnownField:
            evaluate = partial(recording_function.call_and_record, options)
            is_changing = accepts_time(function) and "time" not in options
            return KnownField(_UNIT_SQUARE, evaluate if is_changing else partial(evaluate, time=None))

        build_field.__module__ = "__main__"  # so that its errors are reported as a plug-in's
        FIELDS.register(name)(build_field)
        return name

    def _store_table(self, stem: str, data: object) -> object:
        """Return the path of an .npz file, named after `stem`, of the table `data`. A path is unchanged."""
        is_path = isinstance(data, str | PathLike)
        return data if is_path else self._store_file(f"{stem}.npz", partial(save_columns, data=data))

    def _store_matrices(self, pair: Any) -> object:
        """Return the path of an .npz file of the (Phi, y) `pair`. A path is returned unchanged."""
        if isinstance(pair, str | PathLike):
            return pair
        try:
            Phi, y = pair
        except TypeError, ValueError:
            raise BadInput(
                "matrices.files takes files, or a pair of arrays (Phi, y) for each agent."
            ) from None
        return self._store_arrays("matrices.files", "matrices.npz", {"Phi": Phi, "y": y})

    def _store_arrays(self, key: str, file_name: str, values_by_name: Mapping[str, Any]) -> str:
        """Return the path of an .npz file of `values_by_name`. Raises `BadInput` unless they are real."""
        try:
            arrays: dict[str, Any] = {
                name: convert_to_real(name, values) for name, values in values_by_name.items()
            }
        except ValueError as error:
            raise BadInput(f"{key}: {error}.") from None
        return self._store_file(file_name, lambda path: np.savez(path, **arrays))

    def _store_file(self, name: str, save: Callable[[Path], None]) -> str:
        """Write a file with `save`, and return its path: `name` with an ID appended to its stem."""
        if self._directory is None:
            self.scratch_directory = ScratchDirectory()
            self._directory = self.scratch_directory.path
        self._directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self._directory) as staging_directory:
            save(path := Path(staging_directory, name))
            with path.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            number = self._numbers_by_digest.setdefault(digest, len(self._numbers_by_digest) + 1)
            file_id = number if self.scratch_directory else digest[:12]
            return str(path.replace(self._directory.absolute() / f"{path.stem}-{file_id}{path.suffix}"))


@contextmanager
def open_object_store(plugins: Plugins, directory: Path | None = None) -> Iterator[ObjectStore]:
    """Yield an `ObjectStore` in `directory` with `plugins` active. Registrations end with the context."""
    with activate_plugins(plugins):
        yield ObjectStore(directory)


class _RecordingFunction:
    """A field function that records its calls. It takes rows of points, or arrays of x and of y."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.calls: dict[tuple[bytes, float | None], tuple[Array, Array]] = {}
        """The points and values of each call, by the points' digest and the time."""

    def call_and_record(self, options: Mapping[str, Any], points: Array, time: float | None) -> Any:
        """Call the function with the keywords `options`, and with `time` unless that is None."""
        original_points = points.copy()
        options = options if time is None else {**options, "time": time}
        values = self._function(*(points.T if self._takes_separate_axes(options) else [points]), **options)
        if np.shape(values) == (len(original_points),) and np.isrealobj(values):
            self.calls[hashlib.sha256(original_points.tobytes()).digest(), time] = (
                original_points,
                np.array(values, dtype=float),
            )
        return values

    def _takes_separate_axes(self, options: Mapping[str, Any]) -> bool:
        """Return whether the function takes x and y as two arguments, besides `options`."""
        if isinstance(self._function, np.ufunc):
            return self._function.nin == 2
        try:
            inspect.signature(self._function).bind(None, **options)
        except TypeError:
            return True
        except ValueError:  # no signature is available
            pass
        return False


def _copy_repeated_files(items: Sequence[object], files: Sequence[Any]) -> list[Any]:
    """Return the `files` of `items`, with a copy for each object that equals an earlier one.

    Two agents may have equal data, but one path that is given twice is rejected as a mistake.
    """
    distinct_files, repeat_counts = [], Counter[str]()
    for item, file in zip(items, files, strict=True):
        if file is not item:
            repeat_counts[file] += 1
            if repeat_counts[file] > 1:
                copy_path = Path(file).with_stem(f"{Path(file).stem}-copy-{repeat_counts[file]}")
                file = str(copy_path if copy_path.exists() else Path(file).copy(copy_path))
        distinct_files.append(file)
    return distinct_files


def _is_row_list(value: object) -> bool:
    """Return whether `value` is a single table given as a list of rows, rather than a list of tables."""
    first_item = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first_item, list | tuple) and not any(
        isinstance(cell, list | tuple) for cell in first_item
    )
