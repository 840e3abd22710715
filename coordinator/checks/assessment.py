"""The accuracy of one partition of the swarm. Nothing that a check computes reaches an agent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ...protocols.core.requests import Array
from ...scenarios.config.schema import ConsensusSettings
from ...scenarios.tables.row_report import RejectedRows
from ..results.answers import Answer
from ..results.figures import Check, Estimate, FaultyAgent, Outlier, SelectedSettings, Step, TimelineEntry

FLOAT_SUM_RELATIVE_ERROR = 1e-11
"""The largest float64 rounding error of a long iterative consensus, relative to the summands' norms."""
MAX_SUM_ERROR = 1e100
"""The error of a sum that has diverged. It is finite, so that JSON, means and logarithmic axes accept it."""


@dataclass
class AgentAccuracy:
    """The errors of one agent's estimate."""

    rmse: float | None = None
    sum_error: float | None = None
    central_gap: float | None = None


@dataclass(frozen=True)
class TraceScorer:
    """The RMSE of an agent's iterate, against whatever truth a check has. A function is None without one."""

    score_weights: Callable[[Array], float] | None = None
    score_sum: Callable[[list[Array]], float] | None = None
    """Scores the estimator's fit of a total, given as its flat parts. It may raise `ValueError`."""


@dataclass
class Assessment[AnswerType: Answer]:
    """What a check adds to a result."""

    estimate: Estimate
    check: Check
    answer: AnswerType
    agents: defaultdict[int, AgentAccuracy] = field(default_factory=lambda: defaultdict(AgentAccuracy))
    get_cancellation_ratio: Callable[[], float] = lambda: 1.0
    """Returns the summands' total norm over their sum's norm. It is called only for an inexact sum."""
    is_quantized: bool = False
    """Whether the sums are inexact by design."""
    trace_scorer: TraceScorer = TraceScorer()
    selected_settings: SelectedSettings | None = None
    steps: list[Step] | None = None
    timeline: list[TimelineEntry] | None = None
    reading_counts: dict[int, int] = field(default_factory=dict)
    """By agent, where it may differ from the count that the agent was given: a live robot can leave early."""
    warnings: list[str] = field(default_factory=list)
    rejected_rows: list[RejectedRows] = field(default_factory=list)
    """Rows of the user's tables that the agents did not use."""
    outliers: list[Outlier] = field(default_factory=list)
    faulty_agents: list[FaultyAgent] = field(default_factory=list)

    def compare_sums(
        self,
        agent_sums: Mapping[int, Sequence[Array]],
        exact_sum: Sequence[Array],
        get_local_sums: Callable[[], Iterable[Sequence[Array]]],
    ) -> None:
        """Record each agent's largest relative error among the parts of its sum, against `exact_sum`."""
        errors = {
            agent_id: max(map(compute_sum_error, parts, exact_sum, strict=True))
            for agent_id, parts in agent_sums.items()
        }
        for agent_id, error in errors.items():
            self.agents[agent_id].sum_error = error
        self.check.sum_error = max(errors.values())

        def get_cancellation_ratio() -> float:
            worst_sum = agent_sums[max(errors, key=errors.__getitem__)]
            part_index = int(np.argmax(list(map(compute_sum_error, worst_sum, exact_sum, strict=True))))
            total_norm = sum(_compute_norm(local_sums[part_index]) for local_sums in get_local_sums())
            return total_norm / (_compute_norm(exact_sum[part_index]) or 1.0)

        self.get_cancellation_ratio = get_cancellation_ratio

    def compare_fits(self, agent_fits: Mapping[int, Array], central_fit: Array) -> None:
        """Record the relative difference between each of `agent_fits` and `central_fit`."""
        gaps = {
            agent_id: compute_relative_error(agent_fit, central_fit)
            for agent_id, agent_fit in agent_fits.items()
        }
        for agent_id, gap in gaps.items():
            self.agents[agent_id].central_gap = gap
        self.check.central_gap = max(gaps.values())

    def warn_if_sum_inexact(self, consensus: ConsensusSettings) -> None:
        """Add a warning, with the likely cause, if the sum error exceeds `consensus.tolerance`."""
        if (error := self.check.sum_error) == MAX_SUM_ERROR:
            self.warnings.append(
                f"The protocol {consensus.protocol!r} has diverged: a sum has NaN, infinity or an overflow."
            )
            return
        if error is None or error <= consensus.tolerance or self.is_quantized:
            return
        cancellation = self.get_cancellation_ratio()
        if cancellation > 2 and error <= FLOAT_SUM_RELATIVE_ERROR * cancellation:
            cause = "the shares nearly cancel"
        elif consensus.max_rounds:
            cause = f"the protocol {consensus.protocol!r} did not converge within consensus.max_rounds"
        else:
            cause = f"the protocol {consensus.protocol!r} did not converge"
        self.warnings.append(f"The agreed sums are off by {error:.1e}, more than the tolerance: {cause}.")


def compute_relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, or the absolute error if `expected` is zero."""
    return _compute_norm(np.asarray(actual) - np.asarray(expected)) / (_compute_norm(expected) or 1.0)


def compute_sum_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return `compute_relative_error`, or `MAX_SUM_ERROR` if that is larger or NaN."""
    with np.errstate(all="ignore"):
        return float(np.fmin(compute_relative_error(actual, expected), MAX_SUM_ERROR))


def _compute_norm(values: ArrayLike) -> float:
    """Return the Euclidean norm of `values`, scaled so that their squares neither overflow nor underflow."""
    array = np.asarray(values, dtype=float)
    scale = float(np.abs(array).max(initial=0.0))
    return scale * float(np.linalg.norm(array / scale)) if 0 < scale < np.inf else scale


def compute_rmse(actual: Array, expected: Array) -> float:
    """Return the root mean square of `actual` − `expected`."""
    return float(np.sqrt(np.mean((actual - expected) ** 2)))


def compute_disagreement(rows: Array) -> float:
    """Return the largest distance between two of `rows`, relative to the largest row norm."""
    distinct_rows = np.array(list({row.tobytes(): row for row in rows}.values()))
    distinct_rows = distinct_rows / (max(map(_compute_norm, distinct_rows)) or 1.0)
    offsets = distinct_rows - distinct_rows[0]  # small, so that the squares below do not cancel
    products = offsets @ offsets.T
    squared_norms = products.diagonal()
    return float(np.max(squared_norms[:, None] + squared_norms - 2 * products) ** 0.5)
