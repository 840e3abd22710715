"""Distinguishes a narrow peak from outliers, by whether significantly many neighbours are raised.

Glitches come in bursts, so a neighbour of similar height is weak evidence. A peak has shoulders.
"""

from math import factorial

import numpy as np
from numpy.typing import NDArray
lazy from scipy.spatial import KDTree

from ..linalg.gram import Array, Indices

type Mask = NDArray[np.bool_]

SHOULDER_SCORE = 3.0  # in robust standard deviations, at which a neighbour is raised towards a suspect
_RING_COUNT = 8  # the neighbours that can support a suspect
_SHOULDER_RATE, _SHOULDER_RATE_EXPONENT = 0.0085, -5.0
"""The probability of `SHOULDER_SCORE` under Student's t with 8 degrees of freedom, and how it falls."""
_MIN_SHOULDER_RATIO = 0.04  # of a peak's height: that of a Gaussian at 2.5 widths
_MAX_SHOULDER_RATIO = 2 / 3  # above which a neighbour is as high as a second glitch would be
_MIN_BURST_RATIO = 0.4  # of a burst's lowest spike to its highest; a peak along a track tapers further
_BURST_RATE = 0.3  # the probability that a glitch also hits the next reading
_MAX_TRACK_ASPECT_RATIO = 0.25  # of samples on a line; five scattered ones are rarely below it
_MIN_SIDE_RATIO = 4.0  # of a sample's distance to its offset along the track: within 15° of straight across
_TRACK_SEARCH_COUNT = 200  # the nearest samples, which reach a track that is 100 of their spacings away
_MAX_FALSE_PEAK_COUNT = 0.01  # the expected number of outliers that are taken for peaks


def find_peak_samples(
    points: Array, residuals: Array, scores: Array, neighbours: Indices, is_suspect: Mask
) -> Mask:
    """Return the mask of the suspects that their `neighbours`, nearest first, support.

    `residuals` are every sample's, from samples that are no suspects, and `scores` their scaled magnitudes.
    """
    rings, heights = neighbours[:, :_RING_COUNT], np.abs(residuals)
    signs = np.sign(residuals) * (scores > SHOULDER_SCORE)
    is_raised = (signs[rings] == signs[:, None]) & (signs[:, None] != 0)
    is_isolated = (signs != 0) & ~is_raised.any(axis=1)
    isolated_scores = {sign: np.sort(scores[is_isolated & (signs == sign)]) for sign in (-1, 0, 1)}
    max_probability = _MAX_FALSE_PEAK_COUNT / (1 + np.sum(is_isolated & is_suspect))
    is_supported, tree = np.zeros(len(signs), bool), KDTree(points)
    for row in np.flatnonzero(is_suspect & ~is_isolated).tolist():
        raised_rows = rings[row, is_raised[row] & (heights[rings[row]] > _MIN_SHOULDER_RATIO * heights[row])]
        ratios = heights[raised_rows] / heights[raised_rows].max(initial=heights[row])
        is_flat = len(ratios) > 1 and ratios.min() > _MIN_BURST_RATIO
        if is_flat and _is_on_one_track(tree, row, raised_rows, residuals):
            continue  # one glitch can last for many readings
        is_shoulder = ratios < _MAX_SHOULDER_RATIO
        probability = _BURST_RATE ** np.sum(~is_shoulder) * _estimate_shoulder_probability(
            scores[raised_rows[is_shoulder]], isolated_scores[signs[row]], len(signs)
        )
        if probability < max_probability:
            is_supported[np.append(raised_rows, row)] = True
    # Support spreads down a peak's flanks and along its top, beyond the rings that show it.
    is_link = is_suspect[:, None] & is_raised & (heights[rings] > _MAX_SHOULDER_RATIO * heights[:, None])
    while (is_new := (is_link & is_supported[rings]).any(axis=1) & ~is_supported).any():
        is_supported |= is_new
    return np.asarray(is_suspect & is_supported)


def _is_on_one_track(tree: KDTree, row: int, equal_rows: Indices, residuals: Array) -> bool:
    """Return whether `row` and `equal_rows` of `tree` lie on a line, with none as high beside it."""
    _, lengths, directions = np.linalg.svd(tree.data[equal_rows] - tree.data[row], full_matrices=False)
    if lengths[1:].sum() > _MAX_TRACK_ASPECT_RATIO * lengths[0]:
        return False
    distances, rows = tree.query(tree.data[row], min(_TRACK_SEARCH_COUNT, tree.n))
    is_beside = _MIN_SIDE_RATIO * np.abs((tree.data[rows] - tree.data[row]) @ directions[0]) < distances
    is_beside &= distances < 1.5 * distances[is_beside].min(initial=np.inf)  # the next track on either side
    return not (residuals[rows[is_beside]] / residuals[row] > _MIN_BURST_RATIO).any()


def _estimate_shoulder_probability(scores: Array, isolated_scores: Array, sample_count: int) -> float:
    """Return the probability that unrelated samples of one ring reach `scores`.

    `isolated_scores` are the sorted scores, of the same sign, of the raised samples with no raised neighbour.
    """
    peer_counts = len(isolated_scores) - np.searchsorted(isolated_scores, scores / 2)
    # At the highest rate of outliers, only about half of them are isolated.
    rates = (
        _SHOULDER_RATE * (scores / SHOULDER_SCORE) ** _SHOULDER_RATE_EXPONENT + 2 * peer_counts / sample_count
    )
    return min(float(np.prod(_RING_COUNT * rates)) / factorial(len(rates)), 1.0)
