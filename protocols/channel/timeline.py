"""Channel occupancy over time, binned for plotting."""

from array import array

import numpy as np
from msgspec import Struct

from ..link.frame import Frame

FRAME_KINDS = ("protocol", "repair", "beacon", "collided")
_BIN_COUNT = 160


class Timeline(Struct):
    """Channel occupancy in equal time bins from 0 to `seconds`."""

    seconds: float
    on_air: dict[str, list[float]]
    """For each of `FRAME_KINDS`, the mean number of such frames in transmission in each bin."""
    agents: list[str]
    """For each agent, one character per bin: the initial of the kind that it sent longest, or a space."""


class FrameLog:
    """The sender, kind, start time and end time of every transmitted frame."""

    def __init__(self) -> None:
        self._rows = array("d")

    def record_frame(
        self, sender: int, frame: Frame, collided: bool, start_time: float, end_time: float
    ) -> None:
        """Record that `sender` transmitted `frame` from `start_time` to `end_time`."""
        is_beacon = frame.purpose != "protocol" and not (frame.body or frame.is_still_needed)
        kind = "collided" if collided else "beacon" if is_beacon else frame.purpose
        self._rows.extend((sender, FRAME_KINDS.index(kind), start_time, end_time))

    def build_timeline(self, agent_count: int) -> Timeline | None:
        """Return the timeline of `agent_count` agents, or None if no frame was recorded."""
        if not self._rows:
            return None
        rows = np.array(self._rows).reshape(-1, 4)
        seconds, (senders, kinds) = rows[:, 3].max(), rows[:, :2].T.astype(int)
        # A difference array: +1 at each frame's start and −1 at its end, split between two adjacent bins.
        differences = np.zeros((agent_count, len(FRAME_KINDS), _BIN_COUNT + 2))
        for sign, times in ((1, rows[:, 2]), (-1, rows[:, 3])):
            fraction, bin_index = np.modf(times / seconds * _BIN_COUNT)
            np.add.at(differences, (senders, kinds, bin_index.astype(int)), sign * (1 - fraction))
            np.add.at(differences, (senders, kinds, bin_index.astype(int) + 1), sign * fraction)
        on_air = differences.cumsum(axis=2)[:, :, :_BIN_COUNT].clip(0)
        letters = np.array([kind[0] for kind in FRAME_KINDS])[on_air.argmax(axis=1)]
        letters[on_air.max(axis=1) < 1e-9] = " "
        totals = dict(zip(FRAME_KINDS, on_air.sum(axis=0).round(5).tolist(), strict=True))
        return Timeline(float(seconds), totals, ["".join(row) for row in letters])
