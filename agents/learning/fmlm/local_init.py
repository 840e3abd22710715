"""The initial model for many local bases, computed one patch of neighbouring bases at a time.

A global Newton step must be damped for its worst region, so a large map needs many steps. Patches converge
independently, and leave little work for the global search. The entries of D identify the neighbours. A patch
marginalizes out the active bases in its halo, and fixes the weights of more distant ones, which is a cheap
and close approximation.
"""

import numpy as np
from numpy.typing import NDArray

from ..linalg.cholesky import DenseCholesky
from ..linalg.gram import Array
from ..progress import PROGRESS_LOGGER
from .active_set import DUPLICATE_COSINE, NormalizedProblem
from .schur import build_bordered_block, compute_schur_complement, solve_subproblem

MIN_BASIS_COUNT = 1500
# The counts of the bases nearest to a patch's centre, for bases one width apart:
CORE_BASIS_COUNT = 250  # the remainder of the patch lacks some of its neighbours
PATCH_BASIS_COUNT = 300
HALO_BASIS_COUNT = 600  # four more widths, beyond which the patch barely affects a weight
OVERLAP_BASIS_COUNT = 1500  # eight more widths, beyond which no basis overlaps the halo
MIN_NEIGHBOUR_COSINE = 1e-3  # the cosine below which two bases are not neighbours
GAMMA_TOLERANCE = 0.2  # a smaller relative change in γ is left to the global search
STALL_FRACTION = 0.4
"""The sweeps have stalled if this fraction of the pending γ remains pending. About 0.25 is typical."""
MAX_SWEEPS = 30


def should_use_patches(problem: NormalizedProblem) -> bool:
    """Return whether `problem` is large, and a patch's core covers all neighbours of a typical basis."""
    basis_count = len(problem.c)
    if basis_count < MIN_BASIS_COUNT:
        return False
    sampled_rows = problem.get_rows(np.arange(0, basis_count, basis_count // 8))
    neighbour_counts = np.sort((np.abs(sampled_rows) > MIN_NEIGHBOUR_COSINE).sum(axis=1))
    return bool(1 < neighbour_counts[len(neighbour_counts) // 2] < CORE_BASIS_COUNT)


class PatchInitializer:
    """The current γ and weights of the patchwise search, which starts from the empty model."""

    def __init__(self, problem: NormalizedProblem) -> None:
        self.problem, self._sweep_count = problem, 0
        self.gamma, self.weights = np.zeros((2, len(problem.c)))
        self._relative_change = np.where(problem.bound > 0, 1.0, 0.0)

    def run_sweeps(self, exact_after_stall: bool) -> Array:
        """Sweep until γ converges or stalls, and return γ. Long-range coupling of weights causes a stall.

        If `exact_after_stall` is true, the sweeps then continue with all active bases marginalized out, at
        the cost of factorizing their D for each patch.
        """
        previous_pending_count, has_stalled = np.inf, False
        for sweep in range(MAX_SWEEPS):
            pending_mask = self._relative_change > GAMMA_TOLERANCE
            has_stalled |= bool(pending_mask.sum() > STALL_FRACTION * previous_pending_count)
            if not pending_mask.any() or (has_stalled and not exact_after_stall):
                break
            previous_pending_count = int(pending_mask.sum()) if sweep else np.inf
            self.run_sweep(pending_mask, exact=has_stalled)
        return self.gamma

    def run_sweep(self, pending_mask: NDArray[np.bool_], exact: bool = False) -> None:
        """Solve patches until every basis in `pending_mask` has been in a core. This clears the mask.

        If `exact` is true, each patch's halo includes all active bases.
        """
        problem, gamma, weights = self.problem, self.gamma, self.weights
        split_points = [
            PATCH_BASIS_COUNT,
            *([len(gamma)] * 2 if exact else [HALO_BASIS_COUNT, OVERLAP_BASIS_COUNT]),
        ]
        self._sweep_count += 1
        PROGRESS_LOGGER.info(f"FMLM, initial model, sweep {self._sweep_count}")
        while pending_mask.any():
            priorities = (1 + self._relative_change) * problem.tie_breakers * pending_mask
            centre = priorities.argmax(0, keepdims=True)
            nearest_indices = np.argsort(
                -np.abs(problem.get_rows(centre)[0]) * (problem.bound > 0), kind="stable"
            )
            patch, halo, distant_indices, _ = np.split(nearest_indices, split_points)
            patch = np.sort(patch)
            halo, distant_indices = (
                np.sort(indices[gamma[indices] > 0]) for indices in (halo, distant_indices)
            )
            order = np.concatenate([halo, patch])
            c = problem.c[order] - weights[distant_indices] @ problem.get_block(distant_indices, order)
            bordered = build_bordered_block(problem, order, order)
            bordered[-1, :-1] = bordered[:-1, -1] = c
            self._relative_change[patch] = solve_subproblem(
                problem, gamma, patch, compute_schur_complement(bordered, gamma[halo])
            )
            pending_mask[nearest_indices[:CORE_BASIS_COUNT]] = pending_mask[centre] = False
            if not exact:
                active = gamma[order].nonzero()[0]
                precision = bordered.take(active, 0).take(active, 1) + np.diag(1 / gamma[order[active]])
                weights[order] = 0
                weights[order[active]] = DenseCholesky(precision).solve(c[active])[0]  # equation (4)


def prune_duplicates(problem: NormalizedProblem, gamma: Array) -> Array:
    """Set `gamma` to 0 in place for all but the first of each set of duplicate bases, and return it.

    A patch cannot detect duplicates, since the entries of its Schur complement are not cosines.
    """
    active = np.flatnonzero(gamma)
    is_duplicate_pair = np.abs(problem.get_block(active, active)) > DUPLICATE_COSINE
    gamma[active[np.triu(is_duplicate_pair, 1).any(axis=0)]] = 0
    return gamma
