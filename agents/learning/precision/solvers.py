"""Two solvers of M_ii X = R, for one block of the precision or a stack of blocks."""

from collections.abc import Callable

import numpy as np

from .layout import Array

type Solver = Callable[[Array, Array], Array]


def solve_by_conjugate_gradient(M: Array, R: Array) -> Array:
    """Solve `M` X = `R` by the slides' Acceleration (II): matrix conjugate gradients under tr(XᵀY)."""

    def compute_inner_product(X: Array, Y: Array) -> Array:
        return np.asarray((X * Y).sum(axis=(-2, -1), keepdims=True))

    X = np.zeros_like(R)
    residual = direction = R
    squared_norm = compute_inner_product(R, R)
    tolerance = 1e-24 * squared_norm
    # Exact arithmetic needs one step per row of M; rounding needs more when M is ill-conditioned.
    for _ in range(10 * M.shape[-1]):
        unsolved = squared_norm > tolerance
        if not unsolved.any():
            break
        product = M @ direction
        step = np.divide(
            squared_norm,
            compute_inner_product(direction, product),
            out=np.zeros_like(squared_norm),
            where=unsolved,
        )
        X += step * direction
        residual = residual - step * product
        previous_squared_norm, squared_norm = squared_norm, compute_inner_product(residual, residual)
        beta = np.divide(squared_norm, previous_squared_norm, out=np.zeros_like(squared_norm), where=unsolved)
        direction = residual + beta * direction
    return X


def solve_directly(M: Array, R: Array) -> Array:
    """Solve `M` X = `R` by LU factorization."""
    return np.asarray(np.linalg.solve(M, R), dtype=np.float64)


SOLVERS: dict[str, Solver] = {"direct": solve_directly, "cg": solve_by_conjugate_gradient}
