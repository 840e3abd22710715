"""The collective operations that estimation from partitioned rows needs.

Estimators are generators, written for one partition. In a mission the communicator wraps the agent's `Swarm`.
`run_locally` provides one with exact sums, so that a central fit takes the same steps as the agents.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .layout import Array

type Collective[T] = Generator[Any, Any, T]
type Integers = NDArray[np.int64]


class Communicator(Protocol):
    """All members call the same methods in the same order. A time series is split in their order.

    Only `sum` and `sum_integers` can be masked, so only they may be given values that depend on local rows.
    """

    @property
    def me(self) -> int: ...

    @property
    def members(self) -> tuple[int, ...]: ...

    def sum(self, parts: Sequence[ArrayLike]) -> Collective[list[Array]]:
        """Return each of `parts` summed over the members, accurate only to a tolerance in its own norm.

        So sums that could cancel to zero belong in one part with sums that cannot.
        """
        ...

    def sum_integers(self, table: Integers, lower: ArrayLike, upper: Integers) -> Collective[Integers]:
        """Return `table` summed over the members, identical at all of them.

        All partial sums lie between `lower` ≤ 0 and `upper`. An inexact protocol may miscount slightly.
        """
        ...

    def maximum(self, values: ArrayLike) -> Collective[Array]:
        """Return the elementwise maximum of `values`, which must depend only on global values.

        The members' copies of a `sum` may differ, and this makes a value derived from one bit-identical.
        """
        ...

    def allreduce_any(self, flags: ArrayLike) -> Collective[NDArray[np.bool_]]:
        """Return the elementwise OR of the members' `flags`. It decides every branch on a `sum`."""
        ...

    def run_local_task[T](self, task: Callable[[], T]) -> Collective[T]:
        """Return `task()`, a long-running computation on local data."""
        ...

    def run_shared_task[T](self, task: Callable[[], T]) -> Collective[T]:
        """Return `task()`, which depends only on global values. Members may share the result, read-only."""
        ...


@dataclass
class _LocalCommunicator:
    """An in-process communicator. It reduces each operand, which may be d × d, into `accumulator` at once."""

    me: int
    members: tuple[int, ...]
    accumulator: list[Any]

    def sum(self, parts: Sequence[ArrayLike]) -> Collective[list[Array]]:
        return self._reduce(parts, lambda total, operand: list(map(np.add, total, operand, strict=True)))

    def sum_integers(self, table: Integers, lower: ArrayLike, upper: Integers) -> Collective[Integers]:
        return self._reduce(table, np.add)

    def maximum(self, values: ArrayLike) -> Collective[Array]:
        return self._reduce(np.asarray(values, dtype=np.float64), np.maximum)

    def allreduce_any(self, flags: ArrayLike) -> Collective[NDArray[np.bool_]]:
        return self._reduce(np.asarray(flags, dtype=bool), np.logical_or)

    def run_local_task[T](self, task: Callable[[], T]) -> Collective[T]:
        yield from ()
        return task()

    def run_shared_task[T](self, task: Callable[[], T]) -> Collective[T]:
        return self._reduce(None if self.accumulator else task(), lambda first, _: first)

    def _reduce(self, value: object, combine: Callable[[Any, Any], object]) -> Collective[Any]:
        """Combine `value` into the accumulator, and return a coroutine that receives the final result."""
        self.accumulator.append(combine(self.accumulator.pop(), value) if self.accumulator else value)
        return _wait_for_result()


def _wait_for_result() -> Collective[Any]:
    """Yield once, and return the reduced value that `run_locally` sends."""
    return (yield)


def run_locally[Data, T](
    estimator: Callable[[Communicator, Data], Collective[T]], partitions: Sequence[Data]
) -> list[T]:
    """Run `estimator` on all `partitions` in lockstep, and return its result for each."""
    members = tuple(range(len(partitions)))
    accumulator: list[Any] = [None]
    coroutines = [
        estimator(_LocalCommunicator(rank, members, accumulator), partitions[rank]) for rank in members
    ]
    results: list[T] = []
    while not results:
        reduced_value = accumulator.pop()
        for coroutine in coroutines:
            try:
                coroutine.send(reduced_value)
            except StopIteration as stop:
                results.append(stop.value)
    return results
