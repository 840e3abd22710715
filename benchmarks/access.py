"""Simulations of the MAC methods without pacing or retransmission, as in their references.

`radios.py` prints the results. The reference for CSMA is ns-3 3.37's `lr-wpan` with the standard's defaults,
as means of 10 seeds. `ns3_csma.cc` measures its deliveries.
"""

import heapq
from collections import Counter
from random import Random
from statistics import mean

from msgspec.structs import replace

from swarmsbl.protocols.channel.collisions import CollisionModel
from swarmsbl.protocols.channel.mac import Aloha, Csma
from swarmsbl.protocols.link.presets import resolve_preset
from swarmsbl.protocols.link.settings import RadioSettings

NS3_RESULTS = {
    1: (0, 0, 1, 0.624),
    2: (0.080, 0.117, 0.803, 1.008),
    5: (0.308, 0.226, 0.466, 1.494),
    10: (0.504, 0.266, 0.230, 1.708),
    20: (0.644, 0.273, 0.082, 1.825),
}
"""By station count: the fractions of frames dropped, overlapped and sent alone, and the seconds taken."""
NS3_DELIVERIES = {1: (1, 0), 2: (0.870, 0.828), 5: (0.547, 0.525), 10: (0.313, 0.304), 20: (0.145, 0.142)}
"""By station count: the fractions of frames that a listener receives, and that another station receives."""
RADIO = RadioSettings(**resolve_preset("802.15.4", {}))
FRAME_AIRTIME_S = RADIO.compute_airtime_s(114)


def simulate_unpaced(mac_class, arrival_times, seed, capture):
    """Simulate `mac_class` on a complete graph, and return the columns of `NS3_RESULTS` and `NS3_DELIVERIES`.

    Station i queues one frame at each time in `arrival_times[i]`, and sends its frames in order.
    """
    listener_id = station_count = len(arrival_times)
    channel = CollisionModel(station_count + 1, replace(RADIO, capture=capture), seed)
    mac = mac_class(channel, RADIO, seed)
    outcome_counts, delivery_counts = Counter(), Counter()

    def run_station(station_id):
        for wake_time in arrival_times[station_id]:
            yield max(wake_time, channel.now)
            if not (yield from mac.acquire_channel(station_id)):
                outcome_counts["dropped"] += 1
                continue
            receivers = set(range(station_count + 1)) - {station_id}
            frame = channel.begin_frame(station_id, receivers, FRAME_AIRTIME_S)
            yield channel.now + FRAME_AIRTIME_S
            outcome_counts["overlapped" if frame.overlaps else "alone"] += 1
            delivery_counts.update(receivers - channel.end_frame(frame))
            yield channel.now + mac.interframe_gap_s

    event_queue = [(0.0, station_id, run_station(station_id)) for station_id in range(len(arrival_times))]
    while event_queue:
        channel.now, station_id, coroutine = heapq.heappop(event_queue)
        if (wake_time := next(coroutine, None)) is not None:
            heapq.heappush(event_queue, (wake_time, station_id, coroutine))
    frame_count, listener_count = outcome_counts.total(), delivery_counts.pop(listener_id, 0)
    return (
        *(outcome_counts[outcome] / frame_count for outcome in ("dropped", "overlapped", "alone")),
        channel.now,
        listener_count / frame_count,
        delivery_counts.total() / frame_count / max(station_count - 1, 1),
    )


def simulate_csma(station_count, seed_count=10):
    """Return the mean of `simulate_unpaced` for CSMA over `seed_count` seeds.

    Each of the `station_count` stations starts within 2 ms and broadcasts 100 frames.
    """
    rng = Random(station_count)
    runs = [
        simulate_unpaced(Csma, [[rng.uniform(0, 0.002)] * 100 for _ in range(station_count)], seed, True)
        for seed in range(seed_count)
    ]
    return tuple(map(mean, zip(*runs, strict=True)))


def simulate_aloha(load, frame_count=10_000, station_count=100):
    """Return the fraction of frames that pure ALOHA delivers without capture at the offered `load`."""
    rng = Random(0)
    duration_s = frame_count * FRAME_AIRTIME_S / load
    arrival_times = [
        sorted(rng.uniform(0, duration_s) for _ in range(frame_count // station_count))
        for _ in range(station_count)
    ]
    return simulate_unpaced(Aloha, arrival_times, 0, False)[4]
