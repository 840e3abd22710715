"""The formats of robot logs, which hold named time series instead of one table."""

from enum import StrEnum
from pathlib import Path


class LogFormat(StrEnum):
    """A format of robot logs. The value is its name in messages."""

    ROS = "ROS bag"
    PX4 = "PX4 log"
    NETCDF = "NetCDF file"


_BAG_STORAGE_SUFFIXES = (".db3", ".mcap")
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".bag", *_BAG_STORAGE_SUFFIXES), LogFormat.ROS),
    **dict.fromkeys((".ulg", ".ulog"), LogFormat.PX4),
    **dict.fromkeys((".nc", ".nc4", ".cdf"), LogFormat.NETCDF),
}


def list_bag_files(directory: Path) -> list[Path]:
    """Return the metadata and storage files of the ROS 2 bag `directory`, or [] if it is not one."""
    return sorted(
        file
        for file in directory.glob("*")
        if file.name == "metadata.yaml"
        or Path(file.name.removesuffix(".zstd")).suffix in _BAG_STORAGE_SUFFIXES
    )


def get_log_format(path: Path) -> LogFormat | None:
    """Return the format of the file or bag directory `path`, or None if it is not a robot log."""
    return LogFormat.ROS if list_bag_files(path) else _FORMATS_BY_SUFFIX.get(path.suffix.lower())
