"""Readers of the formats with named, typed columns: .npz, Parquet, GeoParquet, GPX and GeoJSON."""

import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any
lazy from xml.etree.ElementTree import iterparse

import numpy as np
lazy from pyproj import CRS

from ...errors import BadInput
from ...extras import import_extra
from ...files import decode_text
from .. import limits
from ..row_report import RejectionReason, RowReport
from .npz_table import NUMERIC_TYPES, TEXT_TYPES, TypedColumn, read_columns, to_column

_Array = np.ndarray[Any, Any]
_Points = Sequence[Sequence[object]]  # the coordinates of one record's points
_WKB_POINT, _WKB_MULTIPOINT = 1, 4
_GPX_POINT_TAGS = ("trkpt", "wpt", "rtept")  # in order of preference
_GEOJSON_TYPES = ("FeatureCollection", "Feature", "MultiPoint")
_MAX_ID_BYTES = 32  # a SHA-256 digest


@dataclass(frozen=True)
class TypedColumns:
    """The columns of a typed file, with the indices of its coordinates if the format defines them."""

    names: list[str]
    columns: list[TypedColumn]
    row_report: RowReport
    position_columns: tuple[int, int] | None = None


def read_typed_file(file: Path) -> TypedColumns | None:
    """Return the columns of `file`, or None if its suffix is not that of a typed format."""
    if (reader := _READERS_BY_SUFFIX.get(file.suffix.lower())) is None:
        return None
    with limits.convert_parser_errors(file, f"{file.suffix} file"):
        return reader(file)


def _build_numbered_columns(
    file: Path, names: list[str], columns: list[TypedColumn], row_count: int
) -> TypedColumns:
    """Return the `names` and `columns` of `file`, with rows numbered from 1 to `row_count`."""
    row_report = RowReport(file, "row")
    row_report.set_line_numbers(np.arange(1, row_count + 1))
    return TypedColumns(names, columns, row_report)


def _read_parquet(file: Path) -> TypedColumns:
    """Return the columns of the Parquet `file`, with structs flattened and pandas' unnamed index dropped."""
    parquet, types = (import_extra(f"pyarrow.{name}", f"{file}: Parquet") for name in ("parquet", "types"))
    with parquet.ParquetFile(file) as parquet_file:
        metadata = parquet_file.metadata
        limits.validate_table_size(file, metadata.num_rows, metadata.num_columns)
        byte_count = sum(metadata.row_group(k).total_byte_size for k in range(metadata.num_row_groups))
        limits.enforce_limit(file, byte_count, limits.MAX_FILE_BYTES, "bytes unpacked")
        table = parquet_file.read(use_threads=False)
    geo_metadata = json.loads((table.schema.metadata or {}).get(b"geo", "{}"))
    points: list[_Points] = []
    if (geometry_name := geo_metadata.get("primary_column")) in table.column_names:
        geometry = geo_metadata["columns"][geometry_name]
        points = [_parse_geometry(cell, geometry["encoding"]) for cell in table[geometry_name].to_pylist()]
        table = table.drop_columns(geometry_name)
    while any(types.is_struct(column_type) for column_type in table.schema.types):
        table = table.flatten()  # to dotted names, such as pose.position.x
    names, arrays = [], []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name.startswith("__index_level_"):  # pandas' row labels
            continue
        names.append(name)
        try:
            is_numpy_type = types.is_primitive(cells.type) and not types.is_time(cells.type)
            arrays.append(cells.to_numpy() if is_numpy_type else _to_object_array(cells.to_pylist()))
        except ValueError, OverflowError, NotImplementedError:  # a type that Python cannot represent
            arrays.append(np.full(len(cells), str(cells.type), object))
    if any(points):
        is_geographic = "crs" not in geometry or bool(geometry["crs"] and CRS(geometry["crs"]).is_geographic)
        return _build_point_columns(RowReport(file, "row"), points, is_geographic, names, arrays)
    if not arrays:
        raise ValueError("it has no columns")
    has_default_labels = names == list(map(str, range(len(names))))
    columns = [to_column(array, str(file)) for array in arrays]
    return _build_numbered_columns(
        file, [""] * len(names) if has_default_labels else names, columns, table.num_rows
    )


def _parse_geometry(cell: Any, encoding: str) -> _Points:
    """Return the points of the GeoParquet geometry `cell`, or none if it is of another type."""
    if not cell or encoding not in ("WKB", "point", "multipoint"):
        return []
    if encoding != "WKB":
        return [list(point.values()) for point in ([cell] if encoding == "point" else cell)]
    byte_order = "<" if cell[0] else ">"
    type_code, point_count = struct.unpack_from(f"{byte_order}2I", cell, 1)
    dimensions, geometry_type = divmod(type_code, 1000)  # ISO's codes add 1000 for z, and 2000 for a measure
    if geometry_type == _WKB_POINT:
        return [struct.unpack_from(f"{byte_order}{2 + dimensions % 2}d", cell, 5)]
    if geometry_type != _WKB_MULTIPOINT or not point_count:
        return []
    size = (len(cell) - 9) // point_count
    return [_parse_geometry(cell[k : k + size], encoding)[0] for k in range(9, len(cell), size)]


def _read_gpx(file: Path) -> TypedColumns:
    """Return the track points of the GPX `file`, or else its waypoints, or else its route points."""
    tags: list[str] = []
    points: list[_Points] = []
    records: list[dict[str, object]] = []
    track_number = 1
    for _, element in iterparse(file):
        tag = element.tag.rpartition("}")[2]
        track_number += tag == "trk"
        if tag in _GPX_POINT_TAGS:
            record: dict[str, object] = {}
            for leaf in element.iterfind(".//*"):  # extensions contain readings, such as temperature
                if not len(leaf):
                    record.setdefault(leaf.tag.rpartition("}")[2], leaf.text)
            tags.append(tag)
            points.append([(element.get("lon"), element.get("lat"))])
            records.append(record | ({"track": f"track {track_number}"} if tag == "trkpt" else {}))
            element.clear()
    selected_tag = next(filter(tags.__contains__, _GPX_POINT_TAGS), None)
    points = [point if tag == selected_tag else [] for point, tag in zip(points, tags, strict=True)]
    row_report = RowReport(file, "point")
    typed_columns = _build_point_columns(
        row_report, points, True, *_transpose_records(file, records, points), RejectionReason.OFF_TRACK
    )
    fixes = [str(record.get("fix")).strip() for record in compress(records, points)]
    row_report.reject_rows(RejectionReason.NO_GPS_FIX, np.array(fixes) == "none")
    return typed_columns


def _read_geojson(file: Path) -> TypedColumns:
    """Return the coordinates and properties of the Point and MultiPoint features in the GeoJSON `file`."""
    document = json.loads(decode_text(file.read_bytes()))
    if not isinstance(document, dict) or document.get("type") not in _GEOJSON_TYPES:
        raise BadInput(
            f"{file}: this is JSON, but no table or GeoJSON features. Save it as CSV UTF-8 or .xlsx."
        )
    features = document["features"] if document["type"] == "FeatureCollection" else [document]
    points = [_list_geojson_points(feature.get("geometry", feature) or {}) for feature in features]
    records = [feature.get("properties") or {} for feature in features]
    crs = document.get("crs")  # the standard requires degrees, but older files differ
    is_geographic = not crs or CRS(crs["properties"].get("code") or crs["properties"]["name"]).is_geographic
    return _build_point_columns(
        RowReport(file, "feature"), points, is_geographic, *_transpose_records(file, records, points)
    )


def _list_geojson_points(geometry: Mapping[str, Any]) -> _Points:
    """Return the points of `geometry`, or none if it is neither a Point nor a MultiPoint."""
    if geometry.get("type") == "Point":
        return [geometry["coordinates"]]
    return list(geometry["coordinates"]) if geometry.get("type") == "MultiPoint" else []


def _transpose_records(
    file: Path, records: Sequence[Mapping[str, object]], points: Sequence[_Points]
) -> tuple[list[str], list[_Array]]:
    """Return the names and columns of `records` in `file`. A record without `points` has missing cells."""
    records = [record if record_points else {} for record, record_points in zip(records, points, strict=True)]
    names = list(dict.fromkeys(chain.from_iterable(records)))
    limits.validate_table_size(file, len(records), len(names))
    return names, [_to_object_array(record.get(name) for record in records) for name in names]


def _build_point_columns(
    row_report: RowReport,
    points: Sequence[_Points],
    is_geographic: bool,
    names: Sequence[str],
    arrays: Sequence[_Array],
    skip_reason: RejectionReason = RejectionReason.NOT_A_POINT,
) -> TypedColumns:
    """Return a row for each point in `points`: its coordinates, and its record's cells in `arrays`."""
    file, coordinates = row_report.file, list(chain.from_iterable(points))
    if not coordinates:
        raise BadInput(f"{file}: the file holds no points.")
    limits.validate_table_size(file, len(coordinates), len(names))
    record_indices = np.repeat(np.arange(len(points)), list(map(len, points)))
    row_report.set_line_numbers(record_indices + 1)
    row_report.skip_rows(skip_reason, (k for k, record_points in enumerate(points, 1) if not record_points))
    axes = ["lon", "lat", "altitude"] if is_geographic else ["x", "y", "z"]
    axes = axes[: max(2, *map(len, coordinates))]
    all_arrays = [
        *(
            _to_object_array(point[k] if k < len(point) else None for point in coordinates)
            for k in range(len(axes))
        ),
        *(array[record_indices] for array in arrays),
    ]
    names = axes + [f"properties.{name}" if name in axes else name for name in names]
    return TypedColumns(names, [to_column(array, str(file)) for array in all_arrays], row_report, (0, 1))


def _to_object_array(cells: Iterable[object]) -> _Array:
    """Return `cells` as an object array.

    A cell that is no number, text or time becomes text, so that it is an error only if its column is used.
    """

    def convert_cell(cell: object) -> object:
        if isinstance(cell, bytes):  # may be an ID
            return f"0x{cell[:_MAX_ID_BYTES].hex()}"
        return cell if cell is None or isinstance(cell, scalar_types) else type(cell).__name__

    scalar_types = (float, *TEXT_TYPES, *NUMERIC_TYPES)
    return np.fromiter(map(convert_cell, cells), object)


_READERS_BY_SUFFIX: dict[str, Callable[[Path], TypedColumns]] = {
    ".npz": lambda file: _build_numbered_columns(file, *read_columns(file)),
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
    ".gpx": _read_gpx,
    ".geojson": _read_geojson,
    ".json": _read_geojson,
}
