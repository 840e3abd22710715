"""Randomized pacing of frames on a channel with contention.

Agents that transmit simultaneously lose most of their frames under any MAC. So each adds a random delay that
allows for one frame from every contender: its recently received neighbours and its hidden terminals.
"""

from collections import deque
from collections.abc import Sequence
from random import Random

from ..link.frame import Frame
from ..link.settings import Neighbourhood, RadioSettings

_SENSED_SPACING_FRAMES = 1.5
"""Frame times per contender that carrier sense detects. Less causes more collisions, more leaves the channel
idle.
"""
_UNSENSED_SPACING_FRAMES = 3
"""Frame times per contender without carrier sense. At that load half of ALOHA's frames arrive, near its peak
throughput.
"""
_CONTENDER_WINDOW_FRAMES = {"csma": 3, "aloha": 10}
"""A neighbour is a contender until this agent has sent this many frames without receiving from it. ALOHA
needs more: it loses more frames, and a missed contender speeds up all senders, which increases the loss.
"""
_OFF_TIME_JITTER_FRACTION = 0.1
"""The maximum jitter as a fraction of the duty cycle's off time. It desynchronizes agents that collided."""


class Pacer:
    """Samples one agent's delay before each frame."""

    def __init__(
        self, agent_id: int, neighbourhoods: Sequence[Neighbourhood], radio: RadioSettings, seed: int
    ) -> None:
        sensed_agents = {agent_id, *neighbourhoods[agent_id].in_neighbours}
        hidden_terminal_count = max(
            (
                len(set(neighbourhoods[peer].in_neighbours) - sensed_agents)
                for peer in neighbourhoods[agent_id].out_neighbours
            ),
            default=0,
        )
        # The receiver of a directed link also transmits, and is then a hidden terminal.
        hidden_terminal_count += not sensed_agents.issuperset(neighbourhoods[agent_id].out_neighbours)
        self._spacing_frames = _SENSED_SPACING_FRAMES if radio.access == "csma" else _UNSENSED_SPACING_FRAMES
        # Without carrier sense, an agent that never paused would detect no contender.
        self._min_spacing_frames = max(
            _UNSENSED_SPACING_FRAMES * hidden_terminal_count,
            _UNSENSED_SPACING_FRAMES / 2 * (radio.access == "aloha"),
        )
        self._neighbour_count = len(neighbourhoods[agent_id].in_neighbours)
        self.access_period_frames = (
            1 + self._min_spacing_frames + self._spacing_frames * self._neighbour_count
        )
        """The period between this agent's frames, in frame times, when all contenders are transmitting."""
        self._full_frame_s = radio.compute_airtime_s(radio.packet_bytes)
        self._random = Random(f"{seed} {agent_id} pace").random
        self._window_frames = _CONTENDER_WINDOW_FRAMES[radio.access]
        self._send_times = deque([-1.0] * self._window_frames, self._window_frames)
        self.last_receive_times: dict[int, float] = {}
        """The time of the last message frame received from each neighbour, for any recipient."""

    def record_send(self, now: float) -> None:
        self._send_times.append(now)

    def sample_attempt_time(
        self, frame: Frame, airtime_s: float, starts_burst: bool, now: float, off_time_end: float
    ) -> float:
        """Return a random time at which to attempt `frame`, no earlier than `now` and `off_time_end`.

        `starts_burst` is whether it is the first frame since the queue was empty.
        """
        contender_count: float
        if starts_burst:
            # The event that triggered this burst may have triggered all neighbours, unless it was a NACK.
            contender_count = 0 if frame.is_response else self._neighbour_count
        elif frame.is_still_needed:
            contender_count = self._full_frame_s / airtime_s  # allows for the response to its last NACK
        else:
            window_start = max(
                self._send_times[0],
                now - self._window_frames * self.access_period_frames * self._full_frame_s,
            )
            contender_count = sum(
                receive_time > window_start for receive_time in self.last_receive_times.values()
            )
        paced_time = now + 2 * self._random() * airtime_s * (
            self._min_spacing_frames + self._spacing_frames * contender_count
        )
        return max(
            paced_time,
            off_time_end
            + _OFF_TIME_JITTER_FRACTION * self._random() * max(off_time_end - self._send_times[-1], 0),
        )
