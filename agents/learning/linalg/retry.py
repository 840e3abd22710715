"""Bounded retries of a factorization, since quantized sums can leave D indefinite."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from .gram import NotPositiveDefiniteError

# The noise variance then grows by 4³⁰ ≈ 1e18, which exceeds every γ·D_nn/σ² that float64 can resolve.
MAX_NOISE_DOUBLINGS = 30


def retry_until_definite[T](compute: Callable[[float], T], values: Sequence[float], name: str) -> T:
    """Return `compute(value)` for the first of `values` that raises no `NotPositiveDefiniteError`.

    Raises that error if all of them fail. `name` describes the values in its message.
    """
    for value in values:
        with suppress(NotPositiveDefiniteError):
            return compute(value)
    raise NotPositiveDefiniteError(
        "stats is not the statistics of any data: its D is far from positive semi-definite. "
        f"The Cholesky factorization failed for every {name} from {values[0]:.3g} to {values[-1]:.3g}"
    )


def retry_with_larger_noise[T](fit: Callable[[float], T], noise_std: float) -> T:
    """Return `fit(noise_std)`, doubling `noise_std` until D factorizes, since errors in D act as noise."""
    noise_stds = [noise_std * 2**doublings for doublings in range(MAX_NOISE_DOUBLINGS + 1)]
    return retry_until_definite(fit, noise_stds, "noise_std")
