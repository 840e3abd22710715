"""The variance inflation of null correlations that autocorrelation and heavy tails cause.

Autocorrelation is measured by each node's spectrum, since sensor noise masks it at any one lag. An orthogonal
transform splits the series into bands. If band j has n_j coefficients and contains the fraction F_aj of node
a's whitened covariance, then √T times the cross-covariance of independent nodes a and b has the covariance

    C = T Σ_j F_aj ⊗ F_bj / n_j                                  (Bartlett's formula, by frequency)

The high-frequency bands come from the cosine transform of each worker's rows, and the low-frequency ones from
that of the means of segments, which are runs of consecutive workers. So a drift is detected although each
worker observes little of it. Segments and bands are merged until several workers contribute to each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray
lazy from scipy.fft import dct
lazy from scipy.special import chdtrc, chdtri

from .collectives import Collective, Communicator, Integers
from .layout import Array, BlockLayout, Indices
from .penalty import Inflation
from .problem import WhitenedProblem
from .refit import invert_positive_definite

MAX_SEGMENT_COUNT = 16
"""The workers' means are summed in at most this many segments, or one per four workers if that is more."""
MIN_CONTRIBUTOR_COUNT = 3
"""The minimum number of workers in a segment or band. Of two, each could subtract its own term."""
HIGH_FREQUENCY_BAND_EDGES = np.array([6, 8, 12, 16, 24, 32, 40, 48, 56, 60, 62, 63]) / 64
"""The band edges above 1/16 of the Nyquist frequency, which resolve vibration and alternating readings.

The lower bands are octaves.
"""
LOW_FREQUENCY_COUNT = 16
"""The autocorrelation test uses this many of the lowest frequencies, and also the lowest eighth."""
MAHALANOBIS_OUTLIER_FACTOR = 2.0
"""An outlier's squared Mahalanobis distance exceeds this multiple of the Gaussian 99.99% quantile.

If the columns are strongly correlated, such a row can be typical in each one.
"""
FALSE_ALARM_RATE = 1e-3
"""The false positive rate of the autocorrelation test. A false positive costs only the spectra's bytes."""


@dataclass(frozen=True)
class RowDiagnostics:
    """The results of the cheap initial tests of the rows."""

    kurtosis_ratio: float
    """The factor by which jointly heavy tails inflate the variance of a null correlation."""
    is_autocorrelated: bool
    outlier_mask: NDArray[np.bool_] | None
    """The mask of this worker's multivariate outliers, or None if no worker has one."""
    dct_coefficients: Array
    """The cosine transform of this worker's whitened rows."""


def diagnose_rows(
    communicator: Communicator, centred_rows: Array, problem: WhitenedProblem
) -> Collective[RowDiagnostics]:
    """Test for heavy tails, autocorrelation and outliers. `centred_rows` has the global mean removed."""
    row_count, d = problem.sample_count, problem.blocks.column_count
    whitened_rows = yield from communicator.run_local_task(lambda: problem.whiten_rows(centred_rows))
    dct_coefficients, squared_norms = yield from communicator.run_local_task(
        lambda: (_apply_dct(whitened_rows), _compute_squared_norms(whitened_rows, problem))
    )
    local_norm_sums = np.column_stack([squared_norms.sum(axis=1), (squared_norms**2).sum(axis=1) / d])
    local_power = yield from communicator.run_local_task(
        lambda: _compute_low_frequency_power(dct_coefficients, row_count)
    )
    outlier_mask = squared_norms[1] > MAHALANOBIS_OUTLIER_FACTOR * chdtri(d, 1e-4)
    norm_sums, low_frequency_power, outlier_count = yield from communicator.sum(
        [local_norm_sums, local_power, [outlier_mask.sum()]]
    )
    is_autocorrelated, has_outliers = yield from communicator.allreduce_any(
        [_detect_autocorrelation(low_frequency_power, norm_sums[0, 0] / d, row_count), outlier_count[0] > 0.5]
    )
    return RowDiagnostics(
        _compute_kurtosis_ratio(norm_sums, problem),
        bool(is_autocorrelated),
        outlier_mask if has_outliers else None,
        dct_coefficients,
    )


def estimate_autocorrelation_inflation(
    communicator: Communicator, dct_coefficients: Array, blocks: BlockLayout, row_count: int
) -> Collective[Inflation]:
    """Return the inflation due to autocorrelation, given this worker's `dct_coefficients`.

    `row_count` is the global row count.
    """
    rank, member_count = communicator.members.index(communicator.me), len(communicator.members)
    local_row_count = len(dct_coefficients)
    segment_count = min(
        max(member_count // MIN_CONTRIBUTOR_COUNT, 1), max(MAX_SEGMENT_COUNT, member_count // 4)
    )
    segment_index = rank * segment_count // member_count
    octave_edges = 0.5 ** np.arange(max((row_count - 1).bit_length(), 4), 3, -1)
    band_edges = np.concatenate([[0], octave_edges, HIGH_FREQUENCY_BAND_EDGES, [1]])
    band_offsets = np.ceil(local_row_count * band_edges).astype(np.intp)
    in_segment = (np.arange(segment_count) == segment_index) & (local_row_count > 0)
    flags = np.append(in_segment, np.diff(band_offsets)[1:] > 0).astype(np.int64)[:, None]
    contributor_counts = yield from communicator.sum_integers(flags, 0, np.full(flags.shape, member_count))
    segment_counts, band_counts = np.split(contributor_counts[:, 0], [segment_count])
    in_segment = np.logical_or.reduceat(in_segment, _group_segments(segment_counts))
    band_starts = 1 + _group_bands(band_counts)
    if segment_counts.sum() <= MIN_CONTRIBUTOR_COUNT:
        band_starts = band_starts[1:]  # The sum and the scatter of two other workers' means determine them.
    spectra = yield from communicator.run_local_task(
        lambda: _compute_local_spectra(dct_coefficients, blocks, band_offsets[band_starts], in_segment)
    )
    parts = yield from communicator.sum(spectra)
    return (
        yield from communicator.run_shared_task(lambda: _apply_bartlett_formula(parts, blocks, row_count))
    )


def _group_segments(contributor_counts: Integers) -> list[int]:
    """Return the first index of each run of segments with `MIN_CONTRIBUTOR_COUNT` workers that have rows."""
    boundaries, run_count = [0], 0
    for index, contributor_count in enumerate(contributor_counts.tolist(), 1):
        run_count += contributor_count
        if run_count >= MIN_CONTRIBUTOR_COUNT:
            boundaries.append(index)
            run_count = 0
    return boundaries[:-1] or [0]  # Any remainder joins the last run.


def _group_bands(contributor_counts: Integers) -> Indices:
    """Return the indices of the bands with enough contributors. Each other band joins the one below it.

    If most bands have fewer than `MIN_CONTRIBUTOR_COUNT`, so few workers have nearly all the rows that any
    total is theirs, and the median count is enough.
    """
    occupied_counts = contributor_counts[contributor_counts > 0]
    median_count = np.median(occupied_counts) if len(occupied_counts) else 1
    return np.flatnonzero(contributor_counts >= min(MIN_CONTRIBUTOR_COUNT, median_count))


def _apply_dct(rows: Array) -> Array:
    """Return the orthonormal discrete cosine transform of each column of `rows`."""
    return np.asarray(dct(rows, axis=0, norm="ortho")) if len(rows) else rows


def _compute_squared_norms(whitened_rows: Array, problem: WhitenedProblem) -> Array:
    """Return the squared Euclidean and Mahalanobis norms of `whitened_rows`, as two rows.

    The Mahalanobis norms are zero if S is singular or T < 2d, since S⁻¹ is then unreliable.
    """
    is_reliable = problem.is_full_rank and problem.sample_count >= 2 * problem.blocks.column_count
    solved_rows = (
        whitened_rows @ invert_positive_definite(problem.S) if is_reliable else np.zeros(whitened_rows.shape)
    )
    return np.array([(whitened_rows * whitened_rows).sum(axis=1), (whitened_rows * solved_rows).sum(axis=1)])


def _compute_kurtosis_ratio(norm_sums: Array, problem: WhitenedProblem) -> float:
    """Return Mardia's kurtosis divided by its Gaussian value, at least 1, from the global `norm_sums`.

    For an elliptical distribution, this ratio scales the variance of every correlation.
    """
    d = problem.blocks.column_count
    second_order_sums, fourth_order_sums = norm_sums.T
    gaussian_kurtosis = 1 + 2 * np.array([np.vdot(problem.S, problem.S), d]) / d**2
    is_available = second_order_sums > 0.1 * second_order_sums[0]
    kurtosis = (
        problem.sample_count * d * fourth_order_sums[is_available] / second_order_sums[is_available] ** 2
    )
    return float(np.max(kurtosis / gaussian_kurtosis[is_available], initial=1.0))


def _compute_low_frequency_power(dct_coefficients: Array, row_count: float) -> Array:
    """Return, for two low-frequency bands, the coefficient count and each column's sum of squares."""
    bands = (
        dct_coefficients[: int(np.ceil(len(dct_coefficients) * fraction))]
        for fraction in (min(LOW_FREQUENCY_COUNT / row_count, 1 / 8), 1 / 8)
    )
    return np.array([np.append(len(band), (band**2).sum(axis=0)) for band in bands])


def _detect_autocorrelation(low_frequency_power: Array, mean_power: float, row_count: float) -> bool:
    """Return whether `low_frequency_power` deviates from that of independent rows, per column or in total.

    `mean_power` is the mean sum of squares of a column, over all `row_count` rows.
    """
    dof = low_frequency_power[:, :1].round() - 1
    chi_squared = low_frequency_power[:, 1:] * row_count / max(mean_power, 1)
    if not 0 < dof[0, 0] < row_count / 4:
        return True  # Workers have too few rows for this test, so only the full spectra can decide.
    d = chi_squared.shape[1]
    column_p_values, joint_p_values = chdtrc(dof, chi_squared), chdtrc(dof[:, 0] * d, chi_squared.sum(axis=1))
    min_p_value = min(
        d * np.minimum(column_p_values, 1 - column_p_values).min(),
        np.minimum(joint_p_values, 1 - joint_p_values).min(),
    )
    return bool(8 * min_p_value < FALSE_ALARM_RATE)  # two tails × two bands × two tests


def _pack_node_products(dct_coefficients: Array, blocks: BlockLayout) -> Array:
    """Return the count of `dct_coefficients`, followed by the lower triangle of each node's Gram matrix."""
    values = [np.array([len(dct_coefficients)], dtype=np.float64)]
    for _, columns in blocks.size_groups:
        node_coefficients = dct_coefficients.T[columns]
        values.append(
            (node_coefficients @ node_coefficients.swapaxes(1, 2))[
                :, np.tri(columns.shape[1], dtype=bool)
            ].ravel()
        )
    return np.concatenate(values)


def _compute_local_spectra(
    dct_coefficients: Array, blocks: BlockLayout, band_offsets: Indices, in_segment: NDArray[np.bool_]
) -> list[Array]:
    """Return `_pack_node_products` of each band that `band_offsets` delimit, and the segment table.

    The first band contains this worker's mean. The table has this worker's row count and column sums in the
    row that `in_segment` marks, and zeros elsewhere.
    """
    bands = [_pack_node_products(band, blocks) for band in np.split(dct_coefficients, band_offsets)]
    segments = np.zeros((len(in_segment), 1 + blocks.column_count))
    if row_count := len(dct_coefficients):
        segments[in_segment] = np.append(row_count, np.sqrt(row_count) * dct_coefficients[0])
    return [np.array(bands), segments]


def _merge_bands(parts: list[Array], blocks: BlockLayout) -> Array:
    """Return `_pack_node_products` of every non-empty band, with the segments' means split into octaves."""
    bands, segments = parts
    segments = segments[segments[:, 0] > 0.5]
    counts, sqrt_counts = segments[:, 0], np.sqrt(segments[:, :1])
    times = (counts.cumsum() - counts / 2) / counts.sum()
    cosines = np.linalg.qr(sqrt_counts * np.cos(np.pi * np.outer(times, np.arange(len(counts)))))[0]
    dct_coefficients = cosines.T @ (segments[:, 1:] / sqrt_counts)
    low_frequency_power = [
        _pack_node_products(band, blocks)
        for band in np.split(dct_coefficients, 2 ** np.arange(len(dct_coefficients).bit_length()))
    ]
    # The first octave is the global mean. The remainder is the variation between a segment's workers.
    bands = np.vstack([*low_frequency_power[1:], bands[0] - np.sum(low_frequency_power, axis=0), *bands[1:]])
    return np.asarray(bands[bands[:, 0] > 0.5])


def _apply_bartlett_formula(parts: list[Array], blocks: BlockLayout, row_count: float) -> Inflation:
    """Return tr C, tr C² and tr C³ for each pair of nodes, from the summed spectra in `parts`.

    The trace of a Kronecker product is the product of the traces.
    """
    bands = _merge_bands(parts, blocks)
    weights = np.sqrt(row_count / bands[:, 0].round())
    offset = 1
    spectra: list[Array] = [np.empty(0)] * blocks.node_count
    for nodes, columns in blocks.size_groups:
        lower_mask = np.tri(columns.shape[1], dtype=bool)
        for node in nodes:
            F = np.empty((len(bands), *lower_mask.shape))
            F[:, lower_mask] = F.swapaxes(1, 2)[:, lower_mask] = bands[
                :, offset : (offset := offset + lower_mask.sum())
            ]
            # Imputed values have less variance than readings, so normalize by the bands' total power.
            spectra[node] = F * (len(lower_mask) / max(np.einsum("jaa->", F), 1) * weights)[:, None, None]

    def sum_trace_products(compute_traces: Callable[[Array], Array]) -> Array:
        table = np.array([compute_traces(F).ravel() for F in spectra])
        return table @ table.T

    def sum_cubic_terms(j: int) -> Array:
        return sum_trace_products(lambda F: np.tensordot(F[j] @ F, F, ([1, 2], [1, 2])))

    return Inflation(
        sum_trace_products(lambda F: np.einsum("jaa->j", F)),
        sum_trace_products(lambda F: np.tensordot(F, F, ([1, 2], [1, 2]))),
        reduce(np.add, map(sum_cubic_terms, range(len(bands)))),
    )
