"""Recognition of conventional column names, in any letter case and with or without units."""

import math
import re
import unicodedata
from collections.abc import Iterable

BRACKETED_PATTERN = re.compile(r"\((?:[^()]|\([^()]*\))*+\)|\[[^\[\]]*\]")
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DEGREE_UNITS = {"deg", "degree", "degrees", "dd", "°", "ddmm", "dddmm"}
_RADIAN_UNITS = {"rad", "radian", "radians"}
_UNIT_ABBREVIATIONS = {"feet": "ft"} | {
    f"{prefix}{metre}": f"{letter}m"
    for prefix, letter in (("", ""), ("kilo", "k"), ("centi", "c"), ("milli", "m"))
    for metre in ("meter", "meters", "metre", "metres")
}
_LENGTH_UNITS = {"px", *_UNIT_ABBREVIATIONS, *_UNIT_ABBREVIATIONS.values()}
_TIME_UNITS = {
    *("s", "ms", "us", "ns", "sec", "secs", "seconds", "min", "h", "utc", "gmt", "iso", "unix", "local"),
}
_OTHER_UNITS = {"%", "ppm", "ppb", "nt", "ut", "μt", "db", "dbm", "hpa", "pa", "degc"}
_ALL_UNITS = _DEGREE_UNITS | _RADIAN_UNITS | _LENGTH_UNITS | _TIME_UNITS | _OTHER_UNITS
_SENSOR_UNIT_PATTERN = re.compile(r"(?i)(?:[\W_](?:[uµμn]T|gauss)|\(g\)|/s\^?[2²]?)[)\]]?$")  # such as X (µT)

# Words that may accompany a coordinate's name.
_COORDINATE_QUALIFIERS = {
    *("pos", "position", "pose", "coord", "coords", "coordinate", "loc", "location", "point", "in", "utm"),
    *("gps", "decimal", "wgs", "wgs84", "84", "east", "north", "e", "n", "station", "site", "robot"),
    *("field", "translation", "e7"),  # from ROS and MAVLink
}

# Words that mark a quantity derived from a coordinate, rather than the coordinate itself.
_DERIVED_QUANTITY_WORDS = {
    *("accuracy", "acc", "precision", "uncertainty", "unc", "error", "err", "residual", "resolution", "std"),
    *("stdev", "stddev", "sd", "dev", "sigma", "rms", "var", "variance", "cov", "covariance", "velocity"),
    *("vel", "speed", "rate", "delta", "diff", "offset", "flag", "qc", "quality"),
}
_PROJECTED_AXIS_NAMES = ({"easting", "eastings", "utme"}, {"northing", "northings", "utmn"})
_GEOGRAPHIC_AXIS_NAMES = ({"lon", "long", "lng", "longitude"}, {"lat", "latitude"})
_CARTESIAN_AXIS_NAMES = (
    {"x", "xcoord", "xpos", "posx", "utmx", "xloc", "xlocation"},
    {"y", "ycoord", "ypos", "posy", "utmy", "yloc", "ylocation"},
)
_COMPASS_AXIS_NAMES = (_PROJECTED_AXIS_NAMES[0] | {"east"}, _PROJECTED_AXIS_NAMES[1] | {"north"})
# In order of preference. Next to projected coordinates, degrees are often rounded. Next to either,
# x and y or east and north are often sensor axes.
AXIS_NAME_PAIRS = (_PROJECTED_AXIS_NAMES, _GEOGRAPHIC_AXIS_NAMES, _CARTESIAN_AXIS_NAMES, _COMPASS_AXIS_NAMES)
_HEIGHT_WORDS = {"depth", "altitude", "alt", "elevation", "elev", "ele", "height"}

_DIRECTION_WORDS = {
    *("direction", "dir", "heading", "hdg", "bearing", "azimuth", "yaw", "course", "cog", "aspect", "wd"),
    *("wdir", "winddir", "winddirection", "mwd"),
}
# Words that make a direction's name another quantity's, as in `aspect_ratio` and `heading_sin`.
_NOT_DIRECTION_WORDS = _DERIVED_QUANTITY_WORDS | {"ratio", "capacity", "temp", "temperature"}
_NOT_DIRECTION_WORDS |= {"sin", "sine", "cos", "cosine", "x", "y", "z", "u", "v"}
_TEMPERATURE_WORDS = {"c", "f", "k", "celsius", "fahrenheit", "kelvin", "temp", "temperature"}

_ROBOT_WORDS = {"robot", "agent", "vehicle", "drone", "uav", "auv", "rover"}
_ID_WORDS = {"id", "no", "nr", "number", "name", "index"}
_TIMESTAMP_WORDS = {"t", "time", "timestamp", "datetime", "date", "stamp", "epoch", "elapsed"}
TIME_UNITS_BY_WORD = {
    word: words[0]
    for words in map(
        str.split,
        (
            "ns nsec nsecs nanos nanosec nanosecond nanoseconds",
            "us μs usec usecs micros microsec microsecond microseconds",
            "ms msec msecs millis millisec millisecond milliseconds",
            "s sec secs second seconds",
            "min mins minute minutes",
            "h hr hrs hour hours",
            "d day days",
        ),
    )
    for word in words
}
_ABSOLUTE_TIME_WORDS = {"utc", "gmt", "unix", "unixtime", "posix"}
_TIME_WORDS = _TIMESTAMP_WORDS - {"t", "epoch"} | _ABSOLUTE_TIME_WORDS
_TIME_WORDS |= {"millis", "micros", "seconds", "secs", "hhmmss", "utctime", "gpstime", "uptime"}
_TIME_QUALIFIERS = {"gps", "gnss", "local", "system", "sys", "ros", "header", "field", "log", "iso", "%"}
_TIME_QUALIFIERS |= {"epoch", "boot", "since", "start", "of", "in", "and", "sample", "obs", "observation"}
_TIME_QUALIFIERS |= {"measurement", "reading"}
_CALENDAR_WORDS = {"year", "month", "day", "hour", "minute", "seconds"}
_INDEX_WORDS = {"id", "index", "idx", "row", "record", "sample", "step", "frame", "seq", "fid", "objectid"}


def escape_control_characters(text: str, allowed_character: str = "") -> str:
    """Return `text` with terminal control characters, other than `allowed_character`, escaped."""
    if text.replace(allowed_character, "").isprintable():
        return text
    return _CONTROL_CHARACTER_PATTERN.sub(
        lambda match: match[0] if match[0] == allowed_character else ascii(match[0])[1:-1], text
    )


def normalize_name(name: str) -> str:
    """Return `name` with whitespace collapsed and control characters escaped."""
    return escape_control_characters(" ".join(name.split()))


def canonicalize_labels(labels: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to the first that is equal up to case, NFKC form and trailing periods.

    For example, `Ada`, `ada` and `Ada.` are one label.
    """
    first_label_by_key: dict[str, str] = {}
    canonical_labels = {}
    for label in dict.fromkeys(labels):
        normalized_label = unicodedata.normalize("NFKC", label).rstrip(".")
        # Single letters stay case-sensitive: T differs from t.
        canonical_labels[label] = first_label_by_key.setdefault(
            normalized_label.casefold() if len(normalized_label) > 1 else normalized_label, label
        )
    return canonical_labels


def split_words(name: str) -> list[str]:
    """Return the case-folded words of `name`: `stationLongitude_deg` gives station, longitude and deg."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W_]+|[°%]", spaced_name.casefold())


def get_name_variants(name: str) -> tuple[str, str, str, str]:
    """Return `name` and three variants: case-folded, without brackets or punctuation, and without units."""
    words = split_words(BRACKETED_PATTERN.sub(" ", name))
    unitless_words = words[:1] + [word for word in words[1:] if word not in _ALL_UNITS]
    return name, name.strip().casefold(), "".join(words), "".join(unitless_words)


def score_position_name(name: str, axis_names: set[str]) -> int:
    """Return how well `name` matches a coordinate's `axis_names`, from 0 (no match) to 3 (exact)."""
    if _SENSOR_UNIT_PATTERN.search(name):
        return 0
    # In a path like `odom.pose.position.x`, the last two parts distinguish position from orientation.
    words = split_words(" ".join(re.split(r"[./]", BRACKETED_PATTERN.sub(" ", name).strip(". "))[-2:]))
    if "".join(words) in axis_names:
        return 3
    if axis_names.isdisjoint(words) or not _DERIVED_QUANTITY_WORDS.isdisjoint(words):
        return 0
    if all(word in axis_names or word in _ALL_UNITS or word in _COORDINATE_QUALIFIERS for word in words):
        return 2
    # `mag_x` is not a position, but `buoy_latitude` is.
    return int(any(word in axis_names - {"east", "north", "long"} and len(word) > 2 for word in words))


def get_length_unit(name: str) -> str:
    """Return the length unit in `name`, such as km for `x (kilometres)` or `x_km`, or "" if it has none."""
    return next(
        (_UNIT_ABBREVIATIONS.get(word, word) for word in split_words(name)[:0:-1] if word in _LENGTH_UNITS),
        "",
    )


def is_direction_name(name: str) -> bool:
    """Return whether `name` denotes a direction, such as `windDir` or `heading (deg)`."""
    words = split_words(name)
    return not _DIRECTION_WORDS.isdisjoint(words) and _NOT_DIRECTION_WORDS.isdisjoint(words)


def get_angle_period(name: str) -> float | None:
    """Return 360 or 2π if the unit in `name` is degrees or radians, but not of a temperature or a rate."""
    words = split_words(name)[1:]  # a first word is no unit: `rad` may be radiation
    if "/" in name or not (_TEMPERATURE_WORDS | _TIME_UNITS).isdisjoint(split_words(name)):
        return None
    if not _DEGREE_UNITS.isdisjoint(words):
        return 360.0
    return math.tau if words and words[-1] in _RADIAN_UNITS else None


def have_different_units(name: str, other_name: str) -> bool:
    """Return whether `name` and `other_name` each have a unit or a bracketed qualifier that the other lacks.

    °C equals C, and metres m. `Mass (dry)` agrees with `Mass (dry) (kg)`, but not with `Mass (wet) (kg)`.
    """

    def extract_units(text: str) -> set[str]:
        if is_position_name(text):  # all angle formats are converted to degrees
            return {get_length_unit(text)} - {""}
        return {
            "".join(
                _UNIT_ABBREVIATIONS.get(word, word) for word in words if word not in _DEGREE_UNITS
            ).removeprefix("deg")
            for words in map(split_words, BRACKETED_PATTERN.findall(text))
        } - {""}

    units, other_units = extract_units(name), extract_units(other_name)
    return bool(units - other_units and other_units - units)


def is_position_name(name: str) -> bool:
    """Return whether `name` matches a conventional name of either horizontal coordinate."""
    return any(score_position_name(name, axis_names) for pair in AXIS_NAME_PAIRS for axis_names in pair)


def is_height_name(name: str, x_name: str) -> bool:
    """Return whether `name` denotes a depth, an altitude, or the z coordinate that matches `x_name`."""
    words = split_words(name)
    z_words = ["z" if word == "x" else word for word in split_words(x_name)]
    return not _HEIGHT_WORDS.isdisjoint(words) or words == z_words


def is_degree_name(name: str, axis: int) -> bool:
    """Return whether `name` has a degree unit, or denotes longitude (`axis` 0) or latitude (`axis` 1)."""
    words = set(split_words(name))
    return bool(
        words & _DEGREE_UNITS
        or (score_position_name(name, _GEOGRAPHIC_AXIS_NAMES[axis]) and words.isdisjoint(_LENGTH_UNITS))
    )


def is_radian_name(name: str) -> bool:
    """Return whether `name` has a radian unit."""
    return not _RADIAN_UNITS.isdisjoint(split_words(name))


def is_unit(cell: str) -> bool:
    """Return whether `cell` is a known unit, bracketed text, or a ratio such as m/s."""
    cell = cell.strip()
    words = split_words(cell)
    starts_with_degrees = not _DEGREE_UNITS.isdisjoint(words[:1])  # such as degrees_north and °C
    is_known_unit = "".join(words) in _ALL_UNITS or starts_with_degrees
    return is_known_unit or bool(BRACKETED_PATTERN.fullmatch(cell)) or "/" in cell.lstrip("/")


def is_robot_id_name(name: str) -> bool:
    """Return whether `name` denotes a robot identifier, such as `robot` or `vehicle_id`."""
    return get_name_variants(name)[2] in {
        robot_word + id_word for robot_word in _ROBOT_WORDS for id_word in ("", *_ID_WORDS)
    }


def is_time_or_index_name(name: str) -> bool:
    """Return whether `name` denotes a time or a row index, rather than a reading."""
    words = split_words(BRACKETED_PATTERN.sub(" ", name))
    if not words or words == ["unnamed", "0"]:
        return True
    keywords = _TIMESTAMP_WORDS | _CALENDAR_WORDS | _INDEX_WORDS | {"unnamed"}
    if words[0] == "t" and len(words) > 1:  # T_min and T_s are more often temperatures
        return name.startswith("t") and words[1:] in (["s"], ["ms"], ["sec"])
    return words[0] in keywords and all(word in keywords | _TIME_UNITS | _ID_WORDS for word in words)


def score_time_name(name: str) -> int:
    """Return how well `name` denotes a reading's time: 3 for `time`, 2 for `gps_time_ms`, 1 for `t`, or 0."""
    words = split_words(BRACKETED_PATTERN.sub(" ", name))
    if name.startswith("t") and words[:1] == ["t"]:  # `T`, `t_min` and `t (°C)` are temperatures
        return int(all(word in TIME_UNITS_BY_WORD.keys() - {"min"} for word in split_words(name)[1:]))
    if "".join(words) in ("time", "timestamp", "datetime"):
        return 3
    allowed_words = _TIME_WORDS | _TIME_QUALIFIERS | TIME_UNITS_BY_WORD.keys()
    has_time_word = not _TIME_WORDS.isdisjoint(words) or words[:1] == ["epoch"]
    return 2 * (has_time_word and allowed_words.issuperset(words))


def is_date_name(name: str) -> bool:
    """Return whether `name` denotes a date without a time of day."""
    words = split_words(BRACKETED_PATTERN.sub(" ", name))
    return "date" in words and "time" not in words


def is_absolute_time_name(name: str) -> bool:
    """Return whether `name` denotes a calendar or clock time, such as `utc`, and so no time since boot."""
    return not _ABSOLUTE_TIME_WORDS.isdisjoint(split_words(name))


def get_time_unit(name: str) -> str | None:
    """Return the unit in `name`, such as us for `time_usec` or hhmmss for `UTC (hhmmss.ss)`, or None."""
    words = split_words(name)
    if "hhmmss" in words:
        return "hhmmss"
    words = " ".join(words).replace("of day", "").split()
    return next((TIME_UNITS_BY_WORD[word] for word in reversed(words) if word in TIME_UNITS_BY_WORD), None)
