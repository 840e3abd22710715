"""The file formats of a raster, each with the optional libraries that it needs."""

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from ..errors import BadInput
from ..extras import import_extra
from .geotiff import encode_geotiff
from .netcdf import encode_netcdf
from .raster import MapRaster


class RasterFormat(NamedTuple):
    """A file format. The first of `suffixes` is the default."""

    title: str
    suffixes: tuple[str, ...]
    module_names: tuple[str, ...]
    encode_raster: Callable[[MapRaster], bytes]

    @property
    def file_name(self) -> str:
        """The name of the file that a command writes."""
        return f"map{self.suffixes[0]}"


RASTER_FORMATS = {
    "geotiff": RasterFormat("GeoTIFF", (".tif", ".tiff"), ("rasterio",), encode_geotiff),
    "netcdf": RasterFormat("NetCDF", (".nc",), ("netCDF4", "xarray"), encode_netcdf),
}


def load_formats(names: Iterable[str]) -> list[RasterFormat]:
    """Return the distinct formats of `--export`. Raises `BadInput` for an unknown name or a missing extra."""
    formats = []
    for name in dict.fromkeys(map(str.lower, names)):
        if not (raster_format := RASTER_FORMATS.get(name)):
            raise BadInput(f"--export takes {' or '.join(RASTER_FORMATS)}, but got {name!r:.60}.")
        for module_name in raster_format.module_names:
            import_extra(module_name, f"A {raster_format.title} export")
        formats.append(raster_format)
    return formats


def load_format_of_file(path: str | PathLike[str]) -> RasterFormat:
    """Return the format that the suffix of `path` selects, or raise `BadInput` as `load_formats` does."""
    for name, raster_format in RASTER_FORMATS.items():
        if Path(path).suffix.lower() in raster_format.suffixes:
            return load_formats([name])[0]
    raise BadInput(f"{path}: the name of an export must end in .tif for GeoTIFF, or in .nc for NetCDF.")
