"""Runs a plan on the in-memory network: the same frames and results as over sockets, in one process."""

import os
import time
from collections.abc import Callable

from ...agents.runtime import control_messages as control
from ...protocols.core.errors import GaveUp
from ...protocols.endpoint.outcome import Outcome
from ...protocols.simulation.network import MemoryNetwork
from ...scenarios.plan import RunPlan
from .run_record import AgentRecord, RunRecord, describe_agent_exit


def run_in_memory(plan: RunPlan, create_network: Callable[..., MemoryNetwork] = MemoryNetwork) -> RunRecord:
    """Run `plan` on the network from `create_network`, and return its record."""
    world = plan.world
    assert world.shares is not None
    missions = [world.task.start(local_data) for local_data in world.shares]
    settings, propagation = plan.build_endpoint_settings(), plan.build_propagation()
    run_record = record_network_run(
        create_network(settings, missions, world.read_sensor, os.urandom, propagation)
    )
    for agent_record, local_data in zip(run_record.agent_records, world.shares, strict=True):
        agent_record.ready = control.Ready(local_data.row_count, local_data.layout_description)
    return run_record


def record_network_run(network: MemoryNetwork) -> RunRecord:
    """Run `network`, and return the record that the socket driver would have collected."""
    agent_records = [AgentRecord() for _ in network.counters]
    run_record = RunRecord("memory", agent_records, time.monotonic())
    outcomes = {}
    try:
        for agent_id, outcome in network.run().items():
            # Round-trip through the codec, so that checks receive the same types from both drivers.
            report = control.decode_report(control.encode_message(outcome))
            assert isinstance(report, Outcome)
            outcomes[agent_id] = report
    except GaveUp as error:
        run_record.failure = control.Failure.from_exception(error)
    for agent_id, (agent_record, counters) in enumerate(zip(agent_records, network.counters, strict=True)):
        agent_record.final_counters = control.FinalCounters(counters)
        if agent_exit := network.exits.get(agent_id):
            agent_record.final_counters = control.FinalCounters(
                counters, planned_exit=agent_exit.planned, history=agent_exit.history
            )
            agent_record.loss = describe_agent_exit(agent_id, agent_record.final_counters)
    if network.channel:
        run_record.channel = network.channel.log.build_timeline(len(agent_records))
        for agent_id, counters in enumerate(network.counters):
            network.channel.stop_radio(agent_id, counters, network.now)
    if not run_record.failure:
        run_record.set_final_outcomes(outcomes)
    return run_record
