"""Each result's mean and median over the seeds, with 95% confidence intervals."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike
lazy from scipy.special import bdtr, stdtrit

from ....scenarios.config.serialization import to_jsonable
from ....scenarios.tables.csv_writer import write_csv
from .design import Design, format_value
from .journal import Journal

HEADLINE_METRICS = (
    "estimate.nmse",
    "estimate.top_k_recall",
    "estimate.f1",
    "estimate.nonzeros",
    "estimate.edges",
    "load.broadcast_bytes",
)
_MIN_WORST_RMSE_RATIO = 1.001  # a smaller difference would not show in the table's three digits
_MAX_NOTES = 5


class Statistic(Struct):
    """The mean and the median of a metric. An interval is None if there are too few runs for one."""

    count: int
    mean: float
    std: float | None
    mean_low: float | None
    mean_high: float | None
    median: float
    median_low: float | None
    median_high: float | None

    @classmethod
    def from_values(cls, values: ArrayLike) -> Statistic:
        """Summarize `values`, with Student's interval for the mean and order statistics for the median's."""
        sorted_values = np.sort(values)
        sample_count, median = len(sorted_values), float(np.median(sorted_values))
        mean = median if sorted_values[0] == sorted_values[-1] else float(sorted_values.mean())
        statistic = cls(sample_count, mean, None, None, None, median, None, None)
        if sample_count > 1:
            statistic.std = float(np.linalg.norm(sorted_values - mean) / np.sqrt(sample_count - 1))
            half_width = float(stdtrit(sample_count - 1, 0.975) * statistic.std / np.sqrt(sample_count))
            statistic.mean_low, statistic.mean_high = mean - half_width, mean + half_width
        if rank := np.count_nonzero(bdtr(np.arange(sample_count // 2), sample_count, 0.5) <= 0.025):
            statistic.median_low, statistic.median_high = map(float, sorted_values[[rank - 1, -rank]])
        return statistic

    def __str__(self) -> str:
        half_width = self.mean_high and self.mean_high - self.mean
        return format_number(self.mean) + (f" ± {format_number(half_width, 2)}" if half_width else "")


class SettingSummary(Struct):
    """The statistics of one setting. Failed runs count toward the metric "failed", and no other."""

    values: list[Any]
    runs: int
    failed: int
    results: dict[str, Statistic]
    degraded: int = 0
    """Runs that lost agents. They count towards every result."""


class Summary(Struct):
    """The statistics of every setting of a sweep."""

    design: Design
    setting_summaries: list[SettingSummary]
    notes: list[str]
    """The most frequent errors and warnings."""

    @property
    def failed_count(self) -> int:
        return sum(setting.failed for setting in self.setting_summaries)

    def list_metrics(self) -> list[str]:
        """Return the sorted names of the metrics that any setting has."""
        return sorted({name for setting in self.setting_summaries for name in setting.results})

    def _has_unequal_rmses(self) -> bool:
        """Return whether the worst agent's RMSE exceeds the first agent's in any setting."""
        return any(
            results["estimate.max_rmse"].mean > _MIN_WORST_RMSE_RATIO * results["estimate.rmse"].mean
            for results in (setting.results for setting in self.setting_summaries)
            if {"estimate.max_rmse", "estimate.rmse"} <= results.keys()
        )

    def list_headline_metrics(self, requested_metrics: Sequence[str] = ()) -> list[str]:
        """Return `requested_metrics` and the default metrics, as far as the runs have them."""
        available_metrics = self.list_metrics()
        # A loose tolerance affects the checks long before it affects the error against ground truth.
        check_metrics = ("check.sum_error", "check.central_gap") * ("consensus.tolerance" in self.design.keys)
        radio_metrics = ("seconds.consensus", "load.energy_j") * ("load.energy_j" in available_metrics)
        # Privacy noise increases the RMSE, and the coverage shows whether the error bars include it.
        accuracy_metrics = ("estimate.rmse", "estimate.coverage") * ("privacy.epsilon" in self.design.keys)
        if "consensus.max_rounds" in self.design.keys or self._has_unequal_rmses():
            accuracy_metrics += ("estimate.max_rmse",)
        return [
            name
            for name in dict.fromkeys(
                [*requested_metrics, *accuracy_metrics, *HEADLINE_METRICS, *radio_metrics, *check_metrics]
            )
            if name in available_metrics
        ]

    def build_table(self, requested_metrics: Sequence[str] = ()) -> list[list[str]]:
        """Return a heading row and one row per setting, with run counts and the headline metrics."""
        names = self.list_headline_metrics(requested_metrics)
        count_names = ["runs", "failed"] + ["degraded"] * any(
            setting.degraded for setting in self.setting_summaries
        )
        return [[*self.design.keys, *count_names, *names]] + [
            [
                *map(format_value, setting.values),
                *(f"{getattr(setting, count_name):,}" for count_name in count_names),
                *(str(setting.results.get(name, "-")) for name in names),
            ]
            for setting in self.setting_summaries
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        design = self.design
        header = {"format": design.format, "driver": design.driver, "keys": design.keys}
        return header | {"settings": to_jsonable(self.setting_summaries), "notes": self.notes}

    def write_csv(self, directory: Path) -> None:
        """Write `summary.csv` into `directory`, with a row per setting and metric."""
        rows = (
            [*map(format_value, setting.values), name, *structs.astuple(statistic)]
            for setting in self.setting_summaries
            for name, statistic in setting.results.items()
        )
        write_csv(
            directory / "summary.csv", [*self.design.keys, "result", *Statistic.__struct_fields__], rows
        )


def summarise_journal(journal: Journal) -> Summary:
    """Return the summary of `journal`, with only one setting's values in memory at a time."""
    setting_summaries = []
    notes: Counter[str] = Counter()
    for index, setting in enumerate(journal.design.settings):
        columns: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        degraded_count = 0
        for _, fields in journal.iter_runs(index):
            columns["failed"].append(has_failed := fields["status"] == "failed")
            if has_failed:
                notes[f"failed: {fields.get('error')}"] += 1
                continue
            degraded_count += fields["status"] == "degraded"
            if fields.get("estimate.converged") is False:
                notes[f"did not converge: {fields.get('estimate.stop_reason')}"] += 1
            for name, value in fields.items():
                if isinstance(value, int | float):
                    columns[name].append(value)
        results = {name: Statistic.from_values(values) for name, values in columns.items()}
        failures = columns["failed"]
        setting_summaries.append(
            SettingSummary(setting.values, len(failures), int(sum(failures)), results, degraded_count)
        )
    frequent_notes = notes.most_common(_MAX_NOTES)
    if degraded_count := sum(setting_summary.degraded for setting_summary in setting_summaries):
        frequent_notes.insert(
            0, ("degraded: agents were lost, and the results are those of the survivors", degraded_count)
        )
    note_texts = [f"{run_count:,} run{'s' * (run_count > 1)} {note}" for note, run_count in frequent_notes]
    return Summary(journal.design, setting_summaries, note_texts)


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to at least `digits` significant digits, with thousands separators."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"
