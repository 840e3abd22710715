"""The user's settings for a map's model, and the limits on its size."""

from dataclasses import dataclass, field
from typing import Literal

from ...protocols.core.errors import Refusal
from .payloads import Compact, Payload

MAX_BASIS_COUNT = 250_000  # on the finest level


@dataclass(frozen=True)
class DifferentialPrivacy:
    """The ε of a whole run per reading, and the public range to which values are clipped."""

    epsilon: float
    value_range: tuple[float, float]


@dataclass(frozen=True)
class ModelConfig:
    """The configured parts of a model. The swarm selects whatever is None or "auto"."""

    grid: tuple[int, ...] | None = None
    width: tuple[float, ...] | None = None
    angle: float = 0.0
    """The rotation of `width`'s first two axes, in degrees from x towards y."""
    region: tuple[tuple[float, float], ...] | None = None
    """Per axis, the first and the last centre."""
    levels: int | None = None
    cell_divisions: tuple[int, ...] | None = None
    """Per axis, the number of cells across the bounds of the readings."""
    constant: bool = True
    noise_std: float | None = None
    max_variance: float | tuple[float, ...] | Literal["auto"] = "auto"
    """One bound for all the bases, or one per level."""
    shared_std: float | None = None
    outliers: tuple[tuple[float, ...], ...] | None = None
    payload: Payload = field(default_factory=Compact)
    max_selected_bases: int = 36_000
    """The limit on a selected finest level: about 1.1 GB and a minute of CPU."""
    memory_bytes: float | None = None
    """The memory available to each agent, if known."""
    privacy: DifferentialPrivacy | None = None
    has_times: bool | None = False
    """Whether every reading has a time. None if only the agents know, each of its own file."""
    is_sum_exact: bool = True
    """Whether the protocol's sums are known to be exact to rounding error."""

    @property
    def is_grid(self) -> bool:
        """Whether this is the paper's model: one level, with a configured grid and width."""
        return bool(self.grid and self.width and (self.levels or 1) == 1)

    def check_size(self, basis_count: float, required_bytes: float) -> None:
        """Raise `Refusal` if `basis_count` or an agent's `required_bytes` exceeds its limit."""
        hint = "Set a larger basis.width or a smaller basis.grid."
        if basis_count > MAX_BASIS_COUNT:
            raise Refusal(
                f"This map needs about {basis_count:,.0f} bases, and the limit is {MAX_BASIS_COUNT:,}. {hint}"
            )
        if self.memory_bytes and required_bytes > self.memory_bytes:
            raise Refusal(
                f"This map of about {basis_count:,.0f} bases needs {required_bytes / 1e9:,.2f} GB in each "
                f"agent, and the machine has {self.memory_bytes / 1e9:,.2f} GB for each. "
                f"Use fewer agents, or --in-memory. Or: {hint.lower()}"
            )


def round_significant(value: float) -> float:
    """Round `value` to four digits: short enough to paste, and equal on all processors."""
    return float(f"{value:.4g}")
