"""Loads a saved result. This is above `checks/`, which registers each mission's answer class."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..agents.missions.task import MissionKind
from ..scenarios.config.serialization import deserialize_scenario
from ..scenarios.errors import BadInput
from .checks.registry import get_answer_type
from .results.answers import Answer
from .results.migration import MIGRATIONS
from .results.result import RESULT_FORMAT, Result, get_array_prefix


def open_result(folder: Path | str) -> Result:
    """Load the run saved in `folder` by this or an earlier release. Raises `BadInput` if there is none."""
    folder = Path(folder)
    try:
        result = decode_result(json.loads((folder / "result.json").read_bytes()), folder)
        if result.contributors:
            with np.load(folder / "estimate.npz", allow_pickle=False) as arrays:
                result.answers = [
                    _read_answer(result, arrays, partition_index)
                    for partition_index in range(len(result.parts or [0]))
                ]
    except BadInput:
        raise
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}.") from None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        EOFError,
        RecursionError,
        zipfile.BadZipFile,
    ) as error:
        raise BadInput(f"{folder} does not hold a complete result: {error}.") from None
    result.folder = folder
    return result


def decode_result(fields: dict[str, Any], directory: Path) -> Result:
    """Return the `Result` for the `fields` of a `result.json` in `directory`, migrating older formats."""
    if fields["format"] > RESULT_FORMAT:
        raise BadInput(f"{directory} was written by a later swarmsbl (format {fields['format']}).")
    while fields["format"] != RESULT_FORMAT:
        fields = MIGRATIONS[fields["format"]](fields)
    if fields["kind"] not in MissionKind:
        raise BadInput(
            f"{directory} holds a kind of result that this swarmsbl lacks: {fields['kind']!r:.60}."
        )
    return msgspec.convert(fields | {"scenario": deserialize_scenario(fields["scenario"], directory)}, Result)


def _read_answer(result: Result, arrays: Mapping[str, Any], partition_index: int) -> Answer:
    """Return the answer of partition `partition_index` from the `arrays` of `estimate.npz`."""
    answer_type = get_answer_type(MissionKind(result.kind))
    stored_names = {name: get_array_prefix(partition_index) + name for name in answer_type.__struct_fields__}
    return answer_type(
        **{name: arrays[stored_name] for name, stored_name in stored_names.items() if stored_name in arrays}
    )
