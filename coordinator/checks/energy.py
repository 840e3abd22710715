"""Radio energy by state. A radio is powered until it exits or the swarm agrees, excluding computation."""

from ...scenarios.plan import RunPlan
from ..drivers.run_record import RunRecord

type EnergyByState = dict[str, float]
"""Joules in each of the states send, receive, listen and sleep."""


def compute_energy_j(plan: RunPlan, run_record: RunRecord) -> list[EnergyByState | None]:
    """Return each agent's radio energy, or None without counters or a bit rate."""
    radio = plan.scenario.radio
    all_counters = [
        agent_record.final_counters.counters if agent_record.final_counters else None
        for agent_record in run_record.agent_records
    ]
    airtimes = [counters.airtime_s if counters else 0.0 for counters in all_counters]
    clock_speed = 1 if run_record.driver == "memory" else plan.world.task.clock_speed
    run_s = max([*airtimes, *(clock_speed * outcome.consensus_s for outcome in run_record.outcomes.values())])
    energies_j: list[EnergyByState | None] = [None] * len(all_counters)
    for agent_id, counters in enumerate(all_counters):
        if not (counters and radio.has_bit_rate):
            continue
        powered_s = run_s if counters.exit_s is None else min(counters.exit_s, run_s)
        receive_s = counters.receiving_s
        if receive_s is None:  # separate channels keep no times, so the frames are assumed to be uniform
            receive_s = sum(airtimes[peer] for peer in plan.topology.hears[agent_id])
            receive_s *= powered_s / run_s if run_s else 0
        non_transmit_s = max(powered_s - counters.airtime_s, 0)
        receive_s = min(receive_s, non_transmit_s)
        listen_s = idle_s = non_transmit_s - receive_s
        if counters.listen_fraction is not None:
            listen_s = min(counters.listen_fraction * powered_s, idle_s)
        energies_j[agent_id] = {
            "send": radio.send_mw * counters.airtime_s / 1000,
            "receive": radio.receive_mw * receive_s / 1000,
            "listen": radio.listen_mw * listen_s / 1000,
            "sleep": radio.sleep_mw * (idle_s - listen_s) / 1000,
        }
    return energies_j
