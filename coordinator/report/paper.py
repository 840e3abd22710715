"""The report of `swarmsbl paper`: the figures of section IV, and the evaluation of each claim."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from ...scenarios.fields import compute_pixel_centres
from ...scenarios.loader import load_scenario
from ...scenarios.worlds.field import describe_field, load_known_field
from ..result_loader import open_result
from ..results.answers import FieldAnswer
from ..results.result import Result
from ..studies.paper.claims import (
    Experiment,
    build_load_table,
    evaluate_claims,
    format_heading,
    iter_journals,
)
from ..studies.paper.study import EXPERIMENTS, MAP_DIRECTORY_NAMES, MAP_SNR_DB, get_map_directories
from ..studies.sweep.summary import Summary, format_number, summarise_journal
from .map_figures import get_true_field
from .page import DefinitionList, FigureSpec, Section, Table, Text, split_axes, write_page
from .sweep import LOG_AXIS_CAPTION, build_alerts, build_curves, build_flat_map_curves, draw_curves

_PANELS = (
    ("NMSE, mean", "estimate.nmse", "mean"),
    ("NMSE, median", "estimate.nmse", "median"),
    ("Non-zero weights, mean", "estimate.nonzeros", "mean"),
)
_RASTER_SIZE = 200
_METHOD_TEXT = (
    "The paper gives ρ = 2.5, but neither its scale nor a limit for ADMM. “D-R-ARD” sets it beside ΦᵀΦ, as "
    "we assume the paper did, and “other scale” beside λΦᵀΦ; both stop at a limit of our choice. “auto” runs "
    "until it converges. A claim holds where a line stands out from both DFMLM and R-ARD, seed by seed, with "
    "95% confidence."
)


def write_report(directory: Path, figure_format: str = "png") -> Path:
    """Write the report of the study saved in `directory`, and return its path."""
    subtitle = "Manss, Shutin and Leus (2020), section IV, on the in-memory network"
    return write_page(directory, "The paper's study", subtitle, _build_sections(directory), figure_format)


def _build_sections(directory: Path) -> Iterator[Section]:
    """Yield the claims, the SNR curves, the maps and the load table of the study in `directory`."""
    yield Section(
        "The claims",
        [
            Text(_METHOD_TEXT),
            Table(["claim", "on", "as found"], evaluate_claims(directory), label_column_count=3),
        ],
    )
    for part, journal in iter_journals(directory):
        yield _build_snr_section(part, summarise_journal(journal), experiment := Experiment(journal))
        headings, *rows = experiment.build_table()
        note = Text("The median difference on the same readings, with its 95% confidence interval.")
        yield Section(
            f"{format_heading(part)}: the differences", [note, Table(headings, rows)], is_collapsed=True
        )
    specs = []
    for part in MAP_DIRECTORY_NAMES:
        map_directories = {
            name: map_directory
            for name, map_directory in get_map_directories(directory, part).items()
            if (map_directory / "result.json").is_file()
        }
        if maps := {
            name: result
            for name, map_directory in map_directories.items()
            if (result := open_result(map_directory)).contributors
        }:
            caption = (
                f"The first seed's maps of {next(iter(maps.values())).data}. The colours span the true "
                "field: grey is below it, and pink above. A cross marks the centre of each basis in use."
            )
            name, draw_figure = _format_file_name("5", part), partial(_draw_maps, maps)
            specs.append(FigureSpec(name, caption, draw_figure, (11.2, 5.9), is_wide=True, save_pdf=True))
    yield Section(f"Figure 5: the maps at {MAP_SNR_DB} dB", specs)
    for _, journal in iter_journals(directory, ["load"]):
        headings, *rows = build_load_table(journal)[0]
        note = Text(f"Values that each agent sent, in one run of the first experiment at {MAP_SNR_DB} dB.")
        yield Section("Section IV-C: values sent", [note, Table(headings, rows, label_column_count=7)])


def _format_file_name(figure_number: str, part: str) -> str:
    """Return the image name for figure `figure_number` of the study's `part`."""
    return f"figure{figure_number}" + "-no-offset" * (part == "anomaly")


def _build_snr_section(part: str, summary: Summary, experiment: Experiment) -> Section:
    """Return the section of Figure 2 or 4: the error and the sparsity against the SNR."""

    def draw_figure(axes: Axes) -> None:
        panel_axes = split_axes(axes, 1, len(_PANELS))
        for panel, (title, metric, statistic_name) in zip(panel_axes, _PANELS, strict=True):
            draw_curves(
                panel,
                build_curves(summary, metric, 1),
                statistic_name,
                build_flat_map_curves(summary, metric, 1),
            )
            panel.set(title=title, xlabel="SNR (dB)")
        panel_axes[0].figure.legend(
            *panel_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4
        )

    settings = summary.design.settings
    scenario = load_scenario(settings[-1].scenario)
    assert scenario.field
    definitions = [
        (
            "Readings",
            f"{scenario.swarm.agents} agents × {scenario.field.readings}; V = {scenario.field.validation}",
        ),
        ("Basis", f"a grid of {settings[-1].scenario['basis']['grid']}, width {scenario.basis.width}"),
    ]
    for variant in experiment.admm_variants:
        estimators = [setting.scenario["estimator"] for setting in settings if setting.values[0] == variant]
        rho_range = dict.fromkeys(
            rho if (rho := estimators[end]["rho"]) == "auto" else format_number(rho) for end in (0, -1)
        )
        rho = " to ".join(rho_range) + ", with the SNR" * (len(rho_range) > 1)
        definitions.append(
            (
                variant,
                f"estimator.rho = {rho}; at most {estimators[0]['admm_iterations']:,} iterations in a run",
            )
        )
    caption = (
        f"{summary.design.seeds} runs a point, with 95% confidence bands. Equal lines overlap. "
        + LOG_AXIS_CAPTION
    )
    spec = FigureSpec(
        _format_file_name(EXPERIMENTS[part], part),
        caption,
        draw_figure,
        (11.2, 4.4),
        is_wide=True,
        save_pdf=True,
    )
    title = f"Figure {EXPERIMENTS[part]}: {describe_field(scenario.field)}"
    return Section(title, [spec, DefinitionList(definitions), *build_alerts(summary)])


def _draw_maps(maps: Mapping[str, Result], axes: Axes) -> None:
    """Draw the true field beside each of `maps`, on one colour scale, with the active bases marked."""
    first_result = next(iter(maps.values()))
    assert isinstance(first_result.answer, FieldAnswer) and first_result.settings.field
    truth = get_true_field(first_result.answer, first_result) or load_known_field(first_result.settings.field)
    points = truth.scale_to_region(compute_pixel_centres(_RASTER_SIZE))
    true_values, flat_nmse = truth.evaluate(points), first_result.estimate.flat_nmse
    surfaces = {
        "The true field" + (f"\nA flat map's NMSE is {flat_nmse:.3g}" if flat_nmse else ""): (
            true_values,
            np.empty((0, 2)),
        )
    }
    for name, result in maps.items():
        assert isinstance(result.answer, FieldAnswer)
        centres, support, estimate = result.answer.centres, result.answer.support, result.estimate
        title = f"{name}\nNMSE {estimate.nmse:.3g}, {estimate.nonzeros} non-zeros"
        surfaces[title] = result.predict(points)[0], centres[support[support < len(centres)]]
    # Set by the truth alone, since the maps' errors can be many times its range.
    colour_norm = Normalize(true_values.min(), true_values.max())
    colormap = colormaps["viridis"].with_extremes(under="#d5d9df", over="#f4b6d2")
    panel_axes, extent = (
        split_axes(axes, 2, 3, sharex=True, sharey=True),
        (*truth.region[0], *truth.region[1]),
    )
    for panel, (title, (values, active_centres)) in zip(panel_axes, surfaces.items(), strict=False):
        image = panel.imshow(
            values.reshape(_RASTER_SIZE, -1), colormap, colour_norm, origin="lower", extent=extent
        )
        panel.plot(*active_centres.T, "x", color="black", markersize=3, markeredgewidth=0.6)
        panel.set_title(title, size=10)
    for panel in panel_axes[len(surfaces) :]:
        panel.set_axis_off()
    panel_axes[0].figure.colorbar(image, ax=panel_axes, label=truth.unit, extend="both", shrink=0.8)
