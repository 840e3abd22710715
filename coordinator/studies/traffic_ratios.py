"""How a run's bytes compare with the paper's method and with the raw readings, at equal accuracy.

The paper gives no tolerance. Ours is far tighter than a map needs, and would inflate the factor.
"""

import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ...scenarios.object_store import ObjectStore
from ...scenarios.plan import RunPlan, build_plan
from ..formatting import format_bytes
from ..progress import Progress
from ..results.result import Result
from ..run import execute_plan

TOLERANCES = (0.9, 0.5, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6)
RMSE_MARGIN = 0.05
MAX_MAP_GAP = 0.3
"""In predictive standard deviations. It adds about as much error as `RMSE_MARGIN`."""
MAX_CENTRAL_GAP = 0.05


def is_paper_method(result: Result) -> bool:
    """Return whether `result` used average consensus with the dense payload."""
    consensus = result.settings.consensus
    return (consensus.protocol, consensus.payload) == ("average", "dense")


def format_paper_suffix(result: Result) -> str:
    """Return the suffix that marks the paper's method in a run's name, or "" for other runs."""
    return f" (the paper's, to {result.settings.consensus.tolerance:g})" * is_paper_method(result)


def format_run_name(result: Result) -> str:
    """Return the protocol and payload of `result`, marked if it is the paper's method."""
    payload = result.settings.consensus.payload if result.needs_total else "estimator"
    return f"{result.method_name}, {payload}{format_paper_suffix(result)}"


def match_paper_accuracy(
    plans: Sequence[RunPlan], results: Sequence[Result], progress: Progress, object_store: ObjectStore | None
) -> Result | None:
    """Return the paper's method at the loosest tolerance at which it is as accurate as the first run.

    The search runs in memory, which counts the same bytes but has no real clock. So if `results` ran over
    sockets, the match is repeated there. An exploration has no match: different sums give different tracks,
    so the accuracies are not comparable.
    """
    reference = results[0]
    for plan, paper_run in zip(plans, results, strict=True):
        scenario = plan.scenario
        if (
            not is_paper_method(paper_run)
            or paper_run is reference
            or scenario.explore
            or not is_as_accurate(paper_run, reference)
        ):
            continue
        for tolerance in (value for value in TOLERANCES if value > scenario.consensus.tolerance):
            progress.set_status(f"The paper's method, to a tolerance of {tolerance:g}")
            consensus = replace(scenario.consensus, tolerance=tolerance, trace_fits=0)
            loosened_scenario = replace(scenario, consensus=consensus)
            candidate = execute_plan(
                build_plan(loosened_scenario), time.monotonic(), in_memory=True, object_store=object_store
            )
            if not is_as_accurate(candidate, reference):
                continue
            if candidate.load.broadcast_bytes >= paper_run.load.broadcast_bytes:
                break
            if candidate.driver == paper_run.driver:
                return candidate
            return execute_plan(build_plan(loosened_scenario), time.monotonic(), object_store=object_store)
        return paper_run
    return None


def is_as_accurate(baseline: Result, reference: Result) -> bool:
    """Return whether `baseline` has the contributors of `reference`, and its accuracy within the margins."""
    if "failed" in (baseline.status, reference.status) or baseline.contributors != reference.contributors:
        return False
    if reference.estimate.rmse is not None:
        return (
            max(agent.rmse or 0 for agent in baseline.agents) <= (1 + RMSE_MARGIN) * reference.estimate.rmse
        )
    if baseline.check.map_gap is not None:
        return baseline.check.map_gap <= MAX_MAP_GAP
    return baseline.check.central_gap is not None and baseline.check.central_gap <= MAX_CENTRAL_GAP


def iter_traffic_ratios(
    results: Sequence[Result], matched_paper_run: Result | None
) -> Iterator[tuple[str, str]]:
    """Yield each equally accurate baseline's bytes as a multiple of the first run's, and a description."""
    reference, *other_results = results
    baselines = [
        ("the raw readings", run) for run in other_results if run.settings.consensus.payload == "readings"
    ]
    if matched_paper_run:
        tolerance = matched_paper_run.settings.consensus.tolerance
        baselines.insert(0, (f"the paper's method at a tolerance of {tolerance:g}", matched_paper_run))
    for name, baseline in baselines:
        if reference.load.broadcast_bytes and is_as_accurate(baseline, reference):
            ratio = baseline.load.broadcast_bytes / reference.load.broadcast_bytes
            ratio_text = f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"
            reference_name = format_run_name(reference)
            bytes_text = format_bytes(baseline.load.broadcast_bytes)
            yield ratio_text, f"the bytes of {reference_name}, for {name} ({bytes_text})"


def describe_ratio_method(results: Sequence[Result], matched_paper_run: Result | None) -> str:
    """Return the sentences that define equal accuracy and the paper's method for `results`."""
    reference = results[0]
    if reference.estimate.rmse is not None:
        criterion = f"no agent's RMSE is over {RMSE_MARGIN:.0%} higher"
    elif reference.check.map_gap is not None:
        criterion = f"the map gap is at most {MAX_MAP_GAP}"
    else:
        criterion = f"the central gap is at most {MAX_CENTRAL_GAP}"
    text = f"Factors are at equal accuracy: {criterion}. The paper's method is average with dense"
    if matched_paper_run:
        return f"{text}. The paper gives no tolerance, so it gets the loosest that we found to be enough."
    return (
        f"{text}. It has a factor only where it made one map or fit, as good and from the same agents' data."
    )
