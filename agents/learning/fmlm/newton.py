"""The projected Newton step for many γ at once, within their bounds."""

import numpy as np
from scipy.linalg import lapack

from ..linalg.gram import Array


def build_quadratic_model(coupling: Array, S: Array, Q: Array) -> tuple[Array, Array, Array]:
    """Return the objective's curvature and gradient in scaled variables x, and dx/dγ.

    With t = Q/√S and R the correlations in ΦᵀΣ⁻¹Φ, the gradient in γS is t² − 1 and the curvature is
    2ttᵀ∘R − R∘R. The variables are scaled so that an uncoupled basis satisfies equation (11) after one
    step of any length. At a fixed point t² = 1, and this is Newton's method.

    Off its diagonal, `coupling` is −ΦᵀΣ⁻¹Φ. It is overwritten. The caller must set the curvature's diagonal,
    which is 1 without damping.
    """
    scale = 1 / np.sqrt(S)
    coupling *= scale
    coupling *= scale[:, None]
    t = Q * scale
    excess = t * t - 1
    step_scale = 1 / np.sqrt(2 * np.maximum(excess, 0) + 1)
    t *= step_scale
    curvature = np.multiply.outer(-2 * t, t)
    curvature -= coupling
    curvature *= coupling
    return curvature, excess * step_scale, S * step_scale


def solve_projected_newton_step(
    curvature: Array, gradient: Array, lower: Array, upper: Array
) -> Array | None:
    """Return the Newton step within `lower` and `upper`, or None if `curvature` is not positive definite.

    Variables that violate a bound are fixed at it, and the system is solved again for the free ones.
    """
    fixed_mask = gradient <= lower * curvature[0, 0]
    x: Array = lower * fixed_mask
    for _ in range(4):
        free_indices = (~fixed_mask).nonzero()[0]
        if len(free_indices) == len(x):
            _, x, failed = lapack.dposv(curvature.T, gradient, 1)
        elif len(free_indices):
            x[free_indices] = 0
            free_rows = curvature.take(free_indices, 0)
            _, x[free_indices], failed = lapack.dposv(
                free_rows.take(free_indices, 1).T, gradient[free_indices] - free_rows @ x, 1, 1, 1
            )
        else:
            break
        if failed:
            return None
        clipped_step = np.minimum(np.maximum(x, lower), upper)
        violated_mask = clipped_step != x
        if not np.count_nonzero(violated_mask):
            break
        x = clipped_step
        fixed_mask |= violated_mask
    return x
