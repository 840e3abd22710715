"""The import of the optional dependencies that read and write file formats."""

from importlib import import_module
from types import ModuleType

from .errors import BadInput

_PACKAGES_BY_EXTRA = {
    "parquet": ("pyarrow",),
    "ros": ("rosbags",),
    "px4": ("pyulog",),
    "netcdf": ("netCDF4", "xarray"),
    "geotiff": ("rasterio",),
}


def import_extra(module_name: str, subject: str) -> ModuleType:
    """Import `module_name`, or raise `BadInput` with the install command of the extra that provides it.

    `subject` is the start of the message, such as "flight.ulg: a PX4 log".
    """
    package = module_name.partition(".")[0]
    extra, packages = next(entry for entry in _PACKAGES_BY_EXTRA.items() if package in entry[1])
    try:
        import_module(package)
        return import_module(module_name)
    except ImportError as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == package):
            raise BadInput(f"{subject} needs {package}, which is installed but fails: {error}.") from None
        raise BadInput(
            f"{subject} needs the extra swarmsbl[{extra}]: pip install {' '.join(packages)}."
        ) from None
