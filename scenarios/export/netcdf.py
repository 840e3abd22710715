"""Converts a raster to an xarray dataset, and to a NetCDF file, that follow the CF conventions."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
lazy import xarray

from ..files import FileWriteError
from .raster import MapRaster, parse_unit

_CF_NAME_CHARACTERS = str.maketrans({".": "_", "-": "minus", "+": ""})  # CF 1.11, section 2.3
_COORDINATE_ENCODING = {"_FillValue": None}  # section 2.5.1: a coordinate has no missing values


def build_dataset(raster: MapRaster) -> xarray.Dataset:
    """Return the layers of `raster` as variables over any z, and y and x or else lat and lon."""
    crs, description = raster.crs, raster.description
    names = ["lon", "lat"] if crs and crs.is_geographic else ["x", "y"]
    coordinates: dict[str, Any] = {
        name: (name, ticks, attributes, _COORDINATE_ENCODING)
        for name, ticks, attributes in zip(
            [*names, "z"], raster.ticks, _build_axis_attributes(raster), strict=False
        )
    }
    dimensions, encoding = tuple(reversed(coordinates)), dict[str, object](zlib=True, _FillValue=np.nan)
    if description.time_s is not None and description.time_format.kind == "epoch":
        time = np.datetime64(round(description.time_s * 1e6), "us")
        attributes = {"standard_name": "time", "units_metadata": "leap_seconds: none"}
        time_encoding = {"units": "seconds since 1970-01-01", "dtype": "float64", **_COORDINATE_ENCODING}
        coordinates["time"] = ((), time, attributes, time_encoding)
    if crs:
        with warnings.catch_warnings(action="ignore"):  # of parameters that only `crs_wkt` can hold
            coordinates["crs"] = ((), np.int32(0), crs.to_cf())
        encoding["grid_mapping"] = "crs"
    variables = {
        name.translate(_CF_NAME_CHARACTERS): (dimensions, values, attributes, encoding)
        for name, values, attributes in raster.iter_layers()
    }
    attributes = raster.build_attributes()
    attributes |= {"Conventions": "CF-1.11", "history": f"Created by {attributes['source']}"}
    return xarray.Dataset(variables, coordinates, attributes)


def encode_netcdf(raster: MapRaster) -> bytes:
    """Return the dataset of `raster` as a NetCDF-4 file."""
    # A file that netCDF4 builds in memory is padded, loses the variables' order, and cannot be edited later.
    with TemporaryDirectory() as directory:
        path = Path(directory, "map.nc")
        try:
            build_dataset(raster).to_netcdf(path, engine="netcdf4")
        except RuntimeError as error:  # how netCDF4 reports a full disk
            raise FileWriteError(f"The temporary file {path} could not be written: {error}.") from error
        return path.read_bytes()


def _build_axis_attributes(raster: MapRaster) -> list[dict[str, str]]:
    """Return the CF attributes of x, y and z."""
    crs, z_name = raster.crs, raster.description.z_name
    axes = [{"axis": name.upper(), "long_name": name} for name in "xy"]  # GDAL needs `axis` without a system
    if crs and crs.is_geographic:
        axes[0] |= {"standard_name": "longitude", "long_name": "longitude", "units": "degrees_east"}
        axes[1] |= {"standard_name": "latitude", "long_name": "latitude", "units": "degrees_north"}
    elif crs:
        metres = crs.axis_info[0].unit_conversion_factor
        for name, axis in zip("xy", axes, strict=True):
            axis["standard_name"] = f"projection_{name}_coordinate"
            axis["units"] = "m" if metres == 1 else f"{metres:.15g} m"
    return [*axes, {"long_name": z_name} | ({"units": unit} if (unit := parse_unit(z_name)) else {})]
