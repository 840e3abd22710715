"""The building blocks of every report: sections of blocks, written as one self-contained page.

    def draw(axes: Axes) -> None:
        axes.plot(agents, sent, marker="o")
        axes.set(xlabel="agents", ylabel="bytes")

    load = Section("Load", [Text("What was sent."), FigureSpec("load", "Bytes by swarm size.", draw)])
    write_page(directory, "A sweep", "20 runs of sinc", [load])

Every string is escaped, except in `TrustedHtml`. The page loads nothing from the network.
"""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import ceil
from pathlib import Path

import jinja2
import numpy as np
from matplotlib import rcParams, style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import BboxTransformFrom, BboxTransformTo
from PIL import Image

from ...agents.runtime.control_messages import PACKAGE_VERSION
from ...scenarios.files import open_atomic, write_atomic
from ..parallel import run_parallel
from .readout import Readout

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
"""Okabe and Ito's, which colour-blind readers can tell apart. Lines take them in this order."""
TEXT_COLOUR, GREY = "#1c2430", "#8a94a3"
OVERLAY_GID = "marks"

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Text:
    """A paragraph. With `is_alert`, it is styled as a warning."""

    text: str
    is_alert: bool = False


@dataclass(frozen=True)
class Code:
    """Preformatted text, to be copied."""

    text: str


@dataclass(frozen=True)
class Highlights:
    """A row of key figures, each a value and its caption."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class DefinitionList:
    """Labels, each with a line of text."""

    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    """A table whose first `label_column_count` columns are left-aligned. The others are numbers."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_column_count: int = 1

    @property
    def min_width_em(self) -> int:
        """The minimum printed width, given that text wraps at spaces and numbers do not."""
        widths = [max(map(len, heading.split()), default=0) for heading in self.headings]
        for row in self.rows:
            for column, cell in enumerate(row):
                words = cell.split() if column < self.label_column_count else [cell]
                widths[column] = max([widths[column], *map(len, words)])
        return ceil(sum(0.7 * width + 1 for width in widths))  # a wide letter, and the padding


@dataclass(frozen=True)
class FigureSpec:
    """A figure to embed and to save in `figures/`. With `save_pdf`, a PDF accompanies its PNG.

    `draw` gets new axes in the reports' style; for several panels, call `split_axes` on them. Two figures
    stand side by side, unless `is_wide`. Pass a user's text through `escape_label`. The layout is
    constrained; if `draw` calls `set_layout_engine(None)` on the figure, it is cropped to its contents.
    """

    name: str
    caption: str
    draw: Callable[[Axes], object]
    size_inches: tuple[float, float] = (5.6, 4.0)
    is_wide: bool = False
    save_pdf: bool = False
    overlay_description: str = ""
    """Describes the artists whose gid is `OVERLAY_GID`, which the reader can hide."""
    readout: Readout | None = None
    """The page shows its mean, unless `name` is "uncertainty", "truth" or "error"."""


@dataclass(frozen=True)
class RenderedFigure:
    """The PNG images of a `FigureSpec`, and their geometry."""

    png: bytes
    width_fraction: float
    """The image's width after cropping, as a fraction of the specified width."""
    axes_bounds: tuple[float, ...]
    """The left, bottom, width and height of the axes, as fractions of the image."""
    png_without_overlay: bytes | None


@dataclass(frozen=True)
class TrustedHtml:
    """Markup that is not escaped. Build it with `render_template`."""

    html: str


Block = Text | Code | Highlights | DefinitionList | Table | FigureSpec | TrustedHtml


@dataclass(frozen=True)
class Section:
    """A titled list of blocks, omitted if empty. With `is_collapsed`, it opens on a click."""

    title: str
    blocks: Sequence[Block]
    is_collapsed: bool = False


def write_page(
    directory: Path, title: str, subtitle: str, sections: Iterable[Section], figure_format: str = "png"
) -> Path:
    """Write `report.html`, and its figures in `figure_format`, into `directory`. Returns the page's path."""
    visible_sections = [section for section in sections if section.blocks]
    specs = [
        block for section in visible_sections for block in section.blocks if isinstance(block, FigureSpec)
    ]
    rendered_figures = run_parallel(
        [partial(_save_figure, spec, directory / "figures", figure_format) for spec in specs]
    )
    images = {
        spec.name: rendered_figure for spec, rendered_figure in zip(specs, rendered_figures, strict=True)
    }
    readouts = list(dict.fromkeys(spec.readout for spec in specs if spec.readout))
    heading = {"title": title, "subtitle": subtitle, "version": PACKAGE_VERSION, "suffix": figure_format}
    page = render_template(
        "page.html", sections=visible_sections, images=images, readouts=readouts, **heading
    )
    path = directory / "report.html"
    write_atomic(path, page.html)
    return path


def render_template(template: str, **values: object) -> TrustedHtml:
    """Render the file `template` with escaped `values`. In a script, write `{{ value | tojson }}`."""
    return TrustedHtml(_get_jinja_environment().get_template(template).render(values))


def load_templates() -> None:
    """Compile the page's templates in advance."""
    for template in ("page.html", "page.css", "readout.html"):
        _get_jinja_environment().get_template(template)


@cache
def _get_jinja_environment() -> jinja2.Environment:
    """Return the cached Jinja environment, with autoescaping and the reports' filters."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["data_url"] = to_data_url
    return environment


def to_data_url(png: bytes) -> str:
    """Return the image `png` as a base64 data URL."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def split_axes(
    axes: Axes, row_count: int, column_count: int, *, sharex: bool = False, sharey: bool = False
) -> list[Axes]:
    """Replace `axes` by a grid of `row_count` × `column_count` axes, and return them in row-major order."""
    figure = axes.figure
    axes.remove()
    return list(figure.subplots(row_count, column_count, sharex=sharex, sharey=sharey, squeeze=False).flat)


def set_margins(axes: Axes, left: float, right: float, bottom: float) -> None:
    """Fix the edges of `axes`, as fractions of the figure. It saves two layout passes if labels are short."""
    axes.figure.set_layout_engine("none")  # type: ignore[union-attr]
    axes.set_position((left, bottom, right - left, 0.92 - bottom))


def escape_label(text: str, max_length: int = 40) -> str:
    """Return `text` truncated to `max_length`, printable, and escaped from matplotlib's math mode."""
    truncated_text = text if len(text) <= max_length else text[: max_length - 1] + "…"
    return "".join(character if character.isprintable() else " " for character in truncated_text).replace(
        "$", r"\$"
    )


def _save_figure(spec: FigureSpec, directory: Path, figure_format: str) -> RenderedFigure:
    """Render `spec`, write its files in `figure_format` into `directory`, and return the rendered figure."""
    directory.mkdir(exist_ok=True)
    if figure_format != "png":
        return render_figure(spec, directory / f"{spec.name}.{figure_format}")
    rendered_figure = render_figure(spec, directory / f"{spec.name}.pdf" if spec.save_pdf else None)
    write_atomic(directory / f"{spec.name}.png", rendered_figure.png)
    if rendered_figure.png_without_overlay:
        write_atomic(directory / f"{spec.name}-unmarked.png", rendered_figure.png_without_overlay)
    return rendered_figure


def render_figure(spec: FigureSpec, vector_path: Path | None = None) -> RenderedFigure:
    """Render `spec` to PNG, and to the PDF or SVG file `vector_path` if given.

    The figure is laid out and rasterized once, where `savefig` would repeat both for each file.
    """
    with style.context(["default", _TEMPLATE_DIRECTORY / "figures.mplstyle"]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # in a user's labels
        figure = Figure(figsize=spec.size_inches, dpi=rcParams["savefig.dpi"], layout="constrained")
        canvas, axes = FigureCanvasAgg(figure), figure.subplots()
        spec.draw(axes)
        if not figure.get_layout_engine():
            _crop_figure(figure)
        overlay_artists = (
            figure.findobj(lambda artist: artist.get_gid() == OVERLAY_GID) if spec.overlay_description else []
        )
        for artist in overlay_artists:
            artist.set_visible(False)
        canvas.draw()  # type: ignore[no-untyped-call]
        png_without_overlay = _encode_png(canvas) if spec.overlay_description else None
        for artist in overlay_artists:
            artist.set_visible(True)
            figure.draw_artist(artist)
        png, axes_bounds = _encode_png(canvas), axes.get_position().bounds
        if vector_path:
            _save_vector_figure(figure, vector_path)
        if vector_path and spec.overlay_description:
            for artist in overlay_artists:
                artist.set_visible(False)
            _save_vector_figure(figure, vector_path.with_stem(f"{vector_path.stem}-unmarked"))
    return RenderedFigure(
        png, min(1.0, figure.get_figwidth() / spec.size_inches[0]), axes_bounds, png_without_overlay
    )


def _save_vector_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path`, in the format of its suffix. It must have been drawn."""
    figure.set_layout_engine(None)  # or `savefig` would repeat the layout, in a further draw
    with open_atomic(path) as stream:
        figure.savefig(stream, format=path.suffix[1:])


def _crop_figure(figure: Figure) -> None:
    """Crop `figure` to its contents and a margin. The axes keep their sizes."""
    bounds = figure.get_tightbbox().padded(0.1)
    transform = BboxTransformTo(figure.bbox_inches.frozen()) + BboxTransformFrom(bounds)
    for axes in figure.axes:
        for axis in axes.xaxis, axes.yaxis:  # or drawing would measure every tick label again
            position = axis.label.get_transform().transform(axis.label.get_position())
            axis.set_label_coords(*axes.transAxes.inverted().transform(position))
        axes.set_position(axes.get_position().transformed(transform))
    figure.set_size_inches(bounds.width, bounds.height)


def _encode_png(canvas: FigureCanvasAgg) -> bytes:
    """Return the pixels of `canvas` as a PNG."""
    stream, pixels = io.BytesIO(), np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    Image.fromarray(pixels).convert("RGB").save(stream, "png", dpi=(canvas.figure.dpi,) * 2, compress_level=3)
    return stream.getvalue()
