"""Encodes a raster as a GeoTIFF."""

import numpy as np
lazy from rasterio import Affine, MemoryFile

from .raster import MapRaster


def encode_geotiff(raster: MapRaster) -> bytes:
    """Return a north-up GeoTIFF with one band per layer, or in three dimensions per layer and height."""
    x, y, *z = raster.ticks
    x_step, y_step = np.ptp(x) / (len(x) - 1), np.ptp(y) / (len(y) - 1)
    suffixes = [f" at z={height:.10g}" for height in z[0]] if z else [""]
    bands = [
        (name + suffix, band, attributes)
        for name, values, attributes in raster.iter_layers()
        for suffix, band in zip(suffixes, values.reshape(-1, len(y), len(x)), strict=True)
    ]
    with MemoryFile() as file:
        with file.open(
            driver="GTiff",
            width=len(x),
            height=len(y),
            count=len(bands),
            dtype="float64",  # float32 would lose a small variation about a large mean
            nodata=np.nan,
            crs=raster.crs,
            transform=Affine(x_step, 0, x[0] - x_step / 2, 0, -y_step, y[-1] + y_step / 2),
            interleave="band",
            compress="deflate",
            predictor=3,
        ) as dataset:
            dataset.update_tags(**raster.build_attributes())
            for index, (name, band, attributes) in enumerate(bands, 1):
                dataset.write(band[::-1], index)
                dataset.set_band_description(index, name)
                dataset.set_band_unit(index, attributes.get("units", ""))
                dataset.update_tags(index, **attributes)
        return bytes(file.read())
