"""A map as a raster: its options, its coordinate system, and the writers of GeoTIFF and NetCDF."""
