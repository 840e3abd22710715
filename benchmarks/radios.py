"""Benchmark the shared channel: its MAC methods against references, and the cost of consensus over it.

For the comparison with ns-3, stations that all hear each other with equal power start within 2 ms, and each
broadcasts 100 frames of 114 bytes. TSCH's idle power is 56.4 mW × receive slots × 2.2 ms / (slots × 10 ms),
which omits the 0.06 mW of sleep.
"""

import math
import time
from itertools import product
from statistics import median, median_low

from measure import UNMASKED_SETTINGS, parse_arguments, print_header, print_row  # isort: skip
from access import NS3_DELIVERIES, NS3_RESULTS, simulate_aloha, simulate_csma

import swarmsbl
from swarmsbl.coordinator.formatting import format_bytes, format_joules, format_seconds


def generate_csma_rows():
    """Yield the header and rows of a table that compares unpaced CSMA with ns-3."""
    yield "stations", "given up", "overlapped", "alone", "seconds", "to a listener", "to a station"
    for station_count, outcomes in NS3_RESULTS.items():
        reference = (*outcomes, *NS3_DELIVERIES[station_count])
        yield (
            str(station_count),
            *(f"{a:.3f} ({b:.3f})" for a, b in zip(simulate_csma(station_count), reference, strict=True)),
        )


def generate_aloha_rows():
    """Yield the header and rows of a table that compares ALOHA's delivery rate with exp(-2G)."""
    yield "ALOHA's load", "arrived", "exp(-2G)"
    for load in (0.1, 0.5, 1):
        yield str(load), f"{simulate_aloha(load):.3f}", f"{math.exp(-2 * load):.3f}"


def run_sinc(agent_count, topology, seed, access=None):
    """Return the result of unmasked `sinc` in memory, over 802.15.4 with the MAC method `access` if set."""
    radio = {"radio.preset": "802.15.4", "radio.access": access} if access else {}
    swarm = {"seed": seed, "swarm.agents": agent_count, "swarm.topology": topology, "field.validation": 10}
    return swarmsbl.run("sinc", swarm | radio | UNMASKED_SETTINGS, in_memory=True)


def generate_consensus_rows(seed_count, access_methods):
    """Yield the header and rows of a table of the cost of consensus with each of `access_methods`.

    `time/air` divides the consensus time by the airtime of the same run with one channel per agent, which
    needs no retransmission.
    """
    yield (
        "agents",
        "topology",
        "access",
        "exact",
        "seconds",
        "time/air",
        "worst",
        "collided",
        "joules",
        "CPU s",
    )
    for agent_count in (10, 50):
        for topology in ("complete", "geometric"):
            metrics = {access: [] for access in access_methods}
            for seed in range(seed_count):
                ideal = run_sinc(agent_count, topology, seed, "separate")
                expected_weights = run_sinc(agent_count, topology, seed).arrays["weights"].tobytes()
                for access in access_methods:
                    start_time = time.process_time()
                    result = run_sinc(agent_count, topology, seed, access)
                    cpu_s = time.process_time() - start_time
                    load = result.load
                    seconds = result.seconds.consensus
                    is_ok = result.status == "ok" and not result.warnings and not result.check.disagreement
                    exact = is_ok and result.arrays["weights"].tobytes() == expected_weights
                    ratio = seconds / ideal.load.airtime_s
                    collided = load.collided_frames / load.frames
                    metrics[access].append((exact, seconds, ratio, collided, load.energy_j, cpu_s))
            for access, runs in metrics.items():
                exact, seconds, ratio, collided, joules, cpu_s = zip(*runs, strict=True)
                yield (
                    *(
                        str(agent_count),
                        topology,
                        access,
                        f"{sum(exact)}/{seed_count}",
                        f"{median(seconds):.1f}",
                    ),
                    *(f"{median(ratio):.2f}", f"{max(ratio):.2f}", f"{median(collided):.0%}"),
                    *(f"{median(joules):.3g}", f"{max(cpu_s):.2f}"),
                )


def generate_speed_rows():
    """Yield the header and rows of a table of the CPU time that the channel simulation adds."""
    yield "payload", "frames", "CPU s", "µs a frame"
    for payload in ("compact", "dense"):
        settings = UNMASKED_SETTINGS | {"swarm.topology": "complete", "consensus.payload": payload}
        cpu_times = []
        # The first run is a warm-up, and the second is the baseline without a radio.
        for radio in ({}, {}, {"radio.preset": "802.15.4"}):
            start_time = time.process_time()
            frame_count = swarmsbl.run("sinc", settings | radio, in_memory=True).load.frames
            cpu_times.append(time.process_time() - start_time)
        overhead_s = cpu_times[2] - cpu_times[1]
        yield payload, f"{frame_count:,}", f"{overhead_s:.2f}", f"{1e6 * overhead_s / frame_count:.0f}"


def generate_duty_cycle_rows():
    """Yield the header and rows of a table of `sinc` over LoRa SF7 under each form of the duty cycle."""
    yield "duty cycle", "sums", "to agree", "energy", "most airtime of one agent"
    radio = {"swarm.topology": "complete", "radio.preset": "lora-sf7", "radio.access": "tdma"}
    for label, duty_cycle in (
        ("1% of any hour", {}),
        ("none", {"radio.duty_cycle": 1}),
        ("1%, pausing after every frame", {"radio.duty_cycle_window_s": 0}),
    ):
        for sums, privacy in (("masked", {}), ("unmasked", UNMASKED_SETTINGS)):
            result = swarmsbl.run("sinc", radio | duty_cycle | privacy, in_memory=True)
            yield (
                *(label, sums, format_seconds(result.seconds.consensus), format_joules(result.load.energy_j)),
                format_seconds(max(agent.load.airtime_s for agent in result.agents)),
            )


def generate_idle_power_rows():
    """Yield the header and rows of a table that compares a nearly idle TDMA swarm's power with TSCH's."""
    yield "topology", "agents", "receive slots", "mW per agent", "TSCH's formula", "always listening"
    # A long delay leaves the channel idle nearly all the time.
    radio = {
        "radio.preset": "802.15.4",
        "radio.access": "tdma",
        "radio.delay_ms": 6e5,
        "radio.deadline_s": 1e4,
    }
    for topology, agent_count, receive_slot_count, slot_count in (
        ("complete", 2, 1, 2),
        ("ring", 6, 2, 3),
        ("complete", 7, 6, 7),
    ):
        swarm = {"swarm.agents": agent_count, "swarm.topology": topology}
        result = swarmsbl.run("sinc", swarm | radio, in_memory=True)
        power_mw = 1000 * result.load.energy_j / result.seconds.consensus / agent_count
        expected_mw = 56.4 * receive_slot_count * 2.2 / (slot_count * 10)
        slots = f"{receive_slot_count} of {slot_count}"
        yield topology, str(agent_count), slots, f"{power_mw:.2f}", f"{expected_mw:.2f}", "56.4"


def generate_survey_rows(file, seed_count):
    """Yield the header and rows of a table of the median cost of mapping the survey `file` by radio."""
    yield "radio", "access", "payload", "ok", "broadcast", "frames", "collided", "to agree", "energy"
    payloads = {
        "masked cells": {"consensus.payload": "cells"},
        "plain cells": {"consensus.payload": "cells"} | UNMASKED_SETTINGS,
        "readings": {"consensus.payload": "readings"},
    }
    radios = ("lora-sf7", "aloha"), ("lora-sf7", "tdma"), ("802.15.4", "csma"), ("802.15.4", "tdma")
    for (preset, access), (label, payload) in product(radios, payloads.items()):
        settings = payload | {"radio.preset": preset, "radio.access": access}
        results = [
            swarmsbl.map_survey(file, overrides=settings | {"seed": seed}, in_memory=True)
            for seed in range(seed_count)
        ]
        byte_count, frame_count, collided_count, energy_j = (
            median_low(getattr(result.load, name) for result in results)
            for name in ("broadcast_bytes", "frames", "collided_frames", "energy_j")
        )
        yield (
            *(preset, access, label, f"{sum(result.status == 'ok' for result in results)}/{seed_count}"),
            *(format_bytes(byte_count), f"{frame_count:,}", f"{collided_count:,}"),
            format_seconds(median_low(result.seconds.consensus for result in results)),
            format_joules(energy_j),
        )


if __name__ == "__main__":
    access_option = {
        "nargs": "*",
        "default": ["tdma", "csma"],
        "help": "the MAC methods of the consensus table; an empty list skips it",
    }
    options = parse_arguments(__doc__, access=access_option)
    tables = {
        "CSMA, unpaced": generate_csma_rows(),
        "Pure ALOHA": generate_aloha_rows(),
        "`sinc` over LoRa SF7": generate_duty_cycle_rows(),
        "Idle power under TDMA": generate_idle_power_rows(),
        "The simulation's speed": generate_speed_rows(),
    }
    if options.data:
        tables["SIC97"] = generate_survey_rows(options.data / "sic97/train.csv", 1 if options.quick else 5)
    if options.access:
        tables["`sinc` over 802.15.4"] = generate_consensus_rows(3 if options.quick else 10, options.access)
    for title, rows in tables.items():
        print_header(title, *next(rows))
        for cells in rows:
            print_row(*cells)
