"""Patches that skip costly work on which a test asserts nothing. Forked commands apply them too."""

from matplotlib.figure import Figure
from matplotlib.layout_engine import PlaceHolderLayoutEngine

from swarmsbl.coordinator.checks import central_map
from swarmsbl.coordinator.report import exceedance, explore, map_figures, node, page, paper
from swarmsbl.coordinator.studies.sweep import workers

active_shortcuts = []
"""The functions below that the current test has applied."""


def use_draft_figures(monkeypatch):
    """Draw coarse rasters at 30 dpi with no layout or cropping, and write vector figures as empty files."""
    layout = PlaceHolderLayoutEngine(adjust_compatible=False, colorbar_gridspec=False)
    monkeypatch.setattr(page, "Figure", lambda **options: Figure(**options | {"dpi": 30, "layout": layout}))
    monkeypatch.setattr(page, "_crop_figure", lambda figure: None)
    monkeypatch.setattr(page, "_save_vector_figure", lambda figure, path: path.touch())
    monkeypatch.setattr(map_figures, "_MEAN_RASTER_SIZE", 72)
    monkeypatch.setattr(map_figures, "_STD_RASTER_SIZE", 24)
    for module in exceedance, explore, node, paper:
        monkeypatch.setattr(module, "_RASTER_SIZE", 32)


def use_coarse_map_gap(monkeypatch):
    """Measure `check.map_gap` at about 60 points. The central check and its warning still run."""
    monkeypatch.setattr(central_map, "_MAP_GAP_POINT_COUNT", 60)


def use_inline_sweeps(monkeypatch):
    """Run a sweep's jobs in its own process, which saves the start of a worker's interpreter."""
    monkeypatch.setattr(workers, "_open_local_pool", lambda worker_count: workers.open_inline_pool())
