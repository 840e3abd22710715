"""Tests the paper's claims on the runs of its study. Algorithms are compared on the same seeds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..sweep.journal import Journal, RunFields, read_journal
from ..sweep.summary import Statistic, format_number
from .study import ADMM_AUTO, ADMM_OTHER_SCALE, ADMM_PAPER_SCALE, DEFAULT_ALGORITHM, EXPERIMENTS

EQUALITY_TOLERANCE = 1e-3
"""Two results with a smaller relative difference count as equal."""
HIGH_SNR_DB = 20
ADMM_VARIANTS = (ADMM_PAPER_SCALE, ADMM_OTHER_SCALE, ADMM_AUTO)
"""D-R-ARD under each assumption about ρ. A claim is decided only if all of them agree."""
REFERENCE_ALGORITHMS = ("DFMLM", "R-ARD")
"""The paper compares D-R-ARD with all its other algorithms, of which FMLM equals DFMLM."""
_HOLDS, _TOO_FEW_RUNS = "holds", "too few runs"
_METRICS = ("estimate.nmse", "estimate.flat_nmse", "estimate.nonzeros", "estimate.converged")

TableRows = list[list[str]]


def iter_journals(
    directory: Path, parts: Sequence[str] = tuple(EXPERIMENTS)
) -> Iterator[tuple[str, Journal]]:
    """Yield each of `parts` in `directory` that has runs, with its journal. A 0.1.0 study has no anomaly."""
    for part in parts:
        if part != "anomaly" or (directory / part).exists():
            with read_journal(directory / part) as journal:
                if journal.completed_count:
                    yield part, journal


def format_heading(part: str) -> str:
    """Return the figure title of the study's `part`."""
    return f"Figure {EXPERIMENTS[part]}" + ", offset removed" * (part == "anomaly")


def evaluate_claims(directory: Path) -> TableRows:
    """Return a row of claim, experiment and conclusion for each completed part in `directory`."""
    rows = []
    for part, journal in iter_journals(directory):
        rows += [
            [claim, format_heading(part), conclusion]
            for claim, conclusion in Experiment(journal).iter_claims()
        ]
    for _, journal in iter_journals(directory, ["load"]):
        rows.append(["D-R-ARD sends more", "section IV-C", build_load_table(journal)[1]])
    return rows


class Experiment:
    """The runs of Figure 2 or 4 that did not fail, by algorithm, SNR and seed."""

    def __init__(self, journal: Journal) -> None:
        self._runs: defaultdict[tuple[str, float], dict[int, RunFields]] = defaultdict(dict)
        design = journal.design
        for index, setting in enumerate(design.settings):
            name, snr_db = setting.values
            for run_index, fields in journal.iter_runs(index):
                if fields["status"] != "failed":
                    metrics = {key: fields.get(key, np.nan) for key in (*_METRICS, "check.central_gap")}
                    self._runs[name, snr_db][design.get_run(run_index)[1]] = metrics
        self.snr_levels = sorted({snr_db for _, snr_db in self._runs})
        self.admm_variants = [
            name for name in ADMM_VARIANTS if any(name == algorithm for algorithm, _ in self._runs)
        ]

    def get_paired_values(
        self, metric: str, algorithm: str, other_algorithm: str, snr_db: float
    ) -> np.ndarray:
        """Return `metric` for `algorithm` and `other_algorithm` as two rows, over their common seeds."""
        runs = self._runs[algorithm, snr_db], self._runs[other_algorithm, snr_db]
        seeds = sorted(runs[0].keys() & runs[1].keys())
        return np.array(
            [[runs_by_seed[seed][metric] for seed in seeds] for runs_by_seed in runs], dtype=float
        )

    def iter_claims(self) -> Iterator[tuple[str, str]]:
        """Yield each of the paper's claims with its conclusion."""
        yield "DFMLM equals FMLM", self._evaluate_equality_claim()
        yield "D-R-ARD is less sparse", self._evaluate_excess_claim("estimate.nonzeros", self.snr_levels)
        high_levels = [snr_db for snr_db in self.snr_levels if snr_db >= HIGH_SNR_DB]
        informative_levels = [snr_db for snr_db in high_levels if not self._is_worse_than_flat_map(snr_db)]
        accuracy_conclusion = (
            self._evaluate_excess_claim("estimate.nmse", informative_levels)
            if informative_levels or not high_levels
            else "No verdict."
        )
        if uninformative_levels := [snr_db for snr_db in high_levels if snr_db not in informative_levels]:
            accuracy_conclusion += (
                f" At {_format_snr_levels(uninformative_levels)}, "
                "all the paper's maps are worse than a flat one."
            )
        yield "D-R-ARD is less accurate at high SNR", accuracy_conclusion
        yield (
            "D-R-ARD converged",
            "\n".join(map(self._describe_convergence, self.admm_variants)) or "Not tested.",
        )

    def build_table(self) -> TableRows:
        """Return the median differences between each ADMM variant and each reference, by SNR."""
        metrics = {"NMSE": "estimate.nmse", "non-zeros": "estimate.nonzeros"}
        rows = [
            [
                "line",
                "SNR (dB)",
                *(f"{name}, less {reference}'s" for name in metrics for reference in REFERENCE_ALGORITHMS),
            ]
        ]
        for variant in self.admm_variants:
            for level_db in self.snr_levels:
                differences = (
                    self._compute_difference(metric, variant, reference, level_db)
                    for metric in metrics.values()
                    for reference in REFERENCE_ALGORITHMS
                )
                rows.append([variant, f"{level_db:g}", *map(_format_median_interval, differences)])
        return rows

    def _compute_difference(
        self, metric: str, variant: str, reference: str, snr_db: float
    ) -> Statistic | None:
        """Return the statistic of `variant` minus `reference` in `metric`, or None without common seeds."""
        variant_values, reference_values = self.get_paired_values(metric, variant, reference, snr_db)
        excess = np.where(
            np.abs(variant_values - reference_values) <= EQUALITY_TOLERANCE * reference_values,
            0,
            variant_values - reference_values,
        )
        return Statistic.from_values(excess) if len(reference_values) else None

    def _is_worse_than_flat_map(self, snr_db: float) -> bool:
        """Return whether every algorithm has a larger NMSE than a flat map for most seeds at `snr_db`."""
        runs_by_algorithm = [
            self._runs[name, snr_db].values() for name in (*REFERENCE_ALGORITHMS, *self.admm_variants)
        ]
        comparisons = [
            [run["estimate.nmse"] > run["estimate.flat_nmse"] for run in runs] for runs in runs_by_algorithm
        ]
        return all(2 * sum(is_worse) > len(is_worse) for is_worse in comparisons)

    def _describe_convergence(self, name: str) -> str:
        """Return how many runs of the ADMM variant `name` converged, and how many match R-ARD."""
        runs = [run for level_db in self.snr_levels for run in self._runs[name, level_db].values()]
        converged_count = sum(run["estimate.converged"] for run in runs)
        matching_count = sum(run["check.central_gap"] <= EQUALITY_TOLERANCE for run in runs)
        return (
            f"{name}: in {converged_count:,} of {len(runs):,} runs; "
            f"{matching_count:,} are within {EQUALITY_TOLERANCE:.1%} of R-ARD's weights."
        )

    def _evaluate_equality_claim(self) -> str:
        """Return the conclusion on whether DFMLM has the same sparsity and NMSE as FMLM."""
        errors, counts = (
            np.hstack(
                [
                    np.empty((2, 0)),
                    *(
                        self.get_paired_values(metric, "DFMLM", "FMLM", level_db)
                        for level_db in self.snr_levels
                    ),
                ]
            )
            for metric in ("estimate.nmse", "estimate.nonzeros")
        )
        is_equal = (np.abs(errors[0] - errors[1]) <= EQUALITY_TOLERANCE * errors[1]) & (
            counts[0] == counts[1]
        )
        if not len(is_equal):
            return "Not tested: there are no runs."
        conclusion = (
            "Holds" if is_equal.all() else "Holds in most runs" if is_equal.mean() > 0.5 else "Does not hold"
        )
        return (
            f"{conclusion}: {is_equal.sum():,} of {len(is_equal):,} have equal non-zeros, "
            f"and NMSE within {EQUALITY_TOLERANCE:.1%}."
        )

    def _evaluate_excess_claim(self, metric: str, levels: Sequence[float]) -> str:
        """Return the conclusion on whether D-R-ARD's `metric` exceeds each reference's at SNR `levels`."""
        classes_by_variant = {
            variant: [self._classify_difference(metric, variant, level_db) for level_db in levels]
            for variant in self.admm_variants
        }
        if not levels or not classes_by_variant:
            return "Not tested."
        if any(_TOO_FEW_RUNS in classes for classes in classes_by_variant.values()):
            return "Too few runs to tell."
        patterns = {
            tuple(classification == _HOLDS for classification in classes)
            for classes in classes_by_variant.values()
        }
        if len(classes_by_variant) < len(ADMM_VARIANTS):
            conclusion = "No verdict, since not all three settings were run."
        elif len(patterns) > 1:
            conclusion = "Hangs on ρ, and on stopping ADMM early."
        elif holding_levels := [
            level_db for level_db, does_hold in zip(levels, patterns.pop(), strict=True) if does_hold
        ]:
            conclusion = f"Holds at {_format_snr_levels(holding_levels)}, with all three settings."
        else:
            conclusion = "Does not hold, with any of the three settings."
        lines = [conclusion]
        for variant, classes in classes_by_variant.items():
            groups: defaultdict[str, list[float]] = defaultdict(list)
            for level_db, classification in zip(levels, classes, strict=True):
                groups[classification].append(level_db)
            clauses = (f"{name} at {_format_snr_levels(group)}" for name, group in groups.items())
            lines.append(f"{variant}: {'; '.join(clauses)}.")
        return "\n".join(lines)

    def _classify_difference(self, metric: str, variant: str, snr_db: float) -> str:
        """Return whether the median differences' intervals are all above zero, all below, or neither."""
        signs = set()
        for reference in REFERENCE_ALGORITHMS:
            statistic = self._compute_difference(metric, variant, reference, snr_db)
            if statistic is None or statistic.median_low is None or statistic.median_high is None:
                return _TOO_FEW_RUNS
            signs.add((statistic.median_low > 0) - (statistic.median_high < 0))
        return _HOLDS if signs == {1} else "the opposite holds" if signs == {-1} else "does not stand out"


def _format_snr_levels(snr_db: Sequence[float]) -> str:
    """Return the levels `snr_db` as a comma-separated list in dB."""
    return ", ".join(f"{level_db:g}" for level_db in snr_db) + " dB"


def _format_median_interval(statistic: Statistic | None) -> str:
    """Return the median of `statistic`, with its confidence interval if it has one."""
    if statistic is None or statistic.median_low is None or statistic.median_high is None:
        return format_number(statistic.median, 2) if statistic else "-"
    return (
        f"{format_number(statistic.median, 2)} ({format_number(statistic.median_low, 2)} to "
        f"{format_number(statistic.median_high, 2)})"
    )


def build_load_table(journal: Journal) -> tuple[TableRows, str]:
    """Return section IV-C's table of values sent per agent beside the formulas, and its conclusion."""
    rows = [["algorithm", "graph", "paper's formula", "with", "formula", "measured", "the difference"]]
    values_per_agent, converged_algorithms = {}, set()
    for index, setting in enumerate(journal.design.settings):
        for _, fields in journal.iter_runs(index):
            if fields["status"] == "failed":
                continue
            (name, topology), basis_count = setting.values, fields["estimate.bases"]
            measured_count = values_per_agent[name, topology] = (
                fields["load.values"] / setting.scenario["swarm"]["agents"]
            )
            converged_algorithms |= {name} if fields["estimate.converged"] else set()
            if name == DEFAULT_ALGORITHM:
                rows.append([name, topology, "", f"N = {basis_count}", "", f"{measured_count:,.0f}", ""])
                continue
            if name == "DFMLM":
                rounds = fields["load.rounds"]
                formula, terms = "I_cons N(N+3)/2", f"I_cons = {rounds}"
                expected_count, extra_counts = (
                    rounds * basis_count * (basis_count + 3) // 2,
                    {"for yᵀy and the count": 2 * rounds},
                )
            else:
                iterations = fields["estimate.details.admm_iterations"]
                formula, terms = "N(N+1)/2 + I_ARD I_ADMM N", f"I_ARD I_ADMM = {iterations:,}"
                expected_count = basis_count * (basis_count + 1) // 2 + iterations * basis_count
                extra_counts = {
                    "for c, yᵀy and the count": basis_count + 2,
                    "votes": fields["estimate.details.votes"],
                }
            if remainder := measured_count - expected_count - sum(extra_counts.values()):
                extra_counts["others"] = remainder
            breakdown = ", ".join(
                f"{value_count:,.0f} {purpose}" for purpose, value_count in extra_counts.items()
            )
            rows.append(
                [
                    name,
                    topology,
                    formula,
                    f"N = {basis_count}, {terms}",
                    f"{expected_count:,}",
                    f"{measured_count:,.0f}",
                    breakdown,
                ]
            )
    dfmlm_values = values_per_agent.get(("DFMLM", "complete"))
    variant_values = {
        name: values_per_agent[name, "complete"]
        for name in ADMM_VARIANTS
        if (name, "complete") in values_per_agent
    }
    if not dfmlm_values or not variant_values:
        return rows, "Not tested."
    conclusion = "Holds" if min(variant_values.values()) > dfmlm_values else "Does not hold"
    ratio_lines = (
        f"{name}: {values / dfmlm_values:.1f} times DFMLM's values, "
        + ("to converge." if name in converged_algorithms else "up to its limit, which is our choice.")
        for name, values in variant_values.items()
    )
    return rows, "\n".join([f"{conclusion}, on a complete graph.", *ratio_lines])
