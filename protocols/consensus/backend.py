"""The base class of consensus protocols, as `Swarm` calls them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..core.context import Place
from ..core.requests import Array, Talk
from ..encoding.payloads import Encoding, Reduction, allgather_by_maximum
from ..plugins.spec import PluginSpec


class Backend(ABC):
    """The base class of consensus protocols. A subclass must implement `sum` and `maximum`.

    The other collectives are emulated with those two, unless the subclass has a cheaper override.
    """

    one_way = False
    """Whether the protocol works on directed links."""
    is_masked = False
    """Whether sums use secure aggregation."""
    plugin: PluginSpec | None = None
    """The plug-in that implements the protocol; None for a built-in."""

    def __init__(self, context: Place) -> None:
        self._context = context

    @abstractmethod
    def sum(self, share: Array, cuts: NDArray[np.intp]) -> Talk[Array]:
        """Return the total of the members' `share`, with each of `np.split(total, cuts)` within tolerance."""

    @abstractmethod
    def maximum(self, values: Array) -> Talk[Array]:
        """Return the exact elementwise maximum of the members' `values`."""

    def sum_bounded(self, share: Array, cuts: NDArray[np.intp], bounds: Array) -> Talk[Array]:
        """Like `sum`, given public `bounds` on each entry's magnitude. Only fixed-point sums use them."""
        return self.sum(share, cuts)

    def find_sum_bounds(self, values: Array) -> Talk[Array | None]:
        """Return upper bounds on the sums of the members' `values`, or None if sums need no bounds."""
        yield from ()
        return None

    def allreduce[T](self, value: T, reduction: Reduction[T]) -> Talk[T]:
        """Return the `reduction` of every member's `value`."""
        return reduction.emulate_allreduce(value, self, self._context)

    def broadcast[T](self, value: T, encoding: Encoding[T]) -> Talk[T]:
        """Return the first member's `value`."""
        floats = encoding.to_floats(value)
        if self._context.me != self._context.members[0]:
            floats = np.full_like(floats, -np.inf)
        return encoding.from_floats((yield from self.maximum(floats)), value)

    def broadcast_bytes(self, block: bytes) -> Talk[bytes]:
        """Return the first member's `block`, of a length that the others need not know."""
        first_member = self._context.members[0]
        return (yield from self.allgather(block if self._context.me == first_member else b""))[first_member]

    def allgather(self, block: bytes) -> Talk[dict[int, bytes]]:
        """Return every member's `block`, by member."""
        return allgather_by_maximum(block, self, self._context)

    @property
    def broadcast_count(self) -> int | None:
        """This agent's broadcasts in each sum after the first agreement; None if that depends on the data."""
        return None

    def use_links(self, links: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Use `links`, every agent's neighbour list, to skip topology discovery. The default does nothing."""
