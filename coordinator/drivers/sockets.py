"""Runs a plan over sockets: distributes addresses and data, starts the agents, and collects their reports."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from ...agents import plugins
from ...agents.messaging.local_secret import generate_local_secret
from ...agents.runtime import control_messages as control
from ...agents.runtime.system import raise_descriptor_limit
from ...protocols.core.requests import Sense
from ...protocols.endpoint.deadlock import AgentState
from ...protocols.endpoint.outcome import Outcome, select_final_outcomes
from ...protocols.link.timing import LinkTiming
from ...scenarios.config.validation import validate_importable_by_workers
from ...scenarios.errors import BadInput
from ...scenarios.plan import RunPlan
from ..progress import Progress
from ..results.figures import LostAgent
from .admission import Admission
from .agent_scenario import build_agent_scenario
from .control_server import ControlServer, UndecodableReport
from .launcher import LocalAgents, launch_local_agents
from .run_record import (
    DISCONNECT_CAUSE,
    TIMEOUT_CAUSE,
    AgentRecord,
    RunRecord,
    decode_input_reports,
    describe_agent_exit,
    describe_progress,
)
from .stalls import StallDetector

COUNTER_TIMEOUT_S = 120
"""The timeout for the agents' traffic counters, once their estimates have arrived."""
_GRACE_PERIOD_S = 3
"""Lets an agent's neighbours or its watchdog time out first, because their errors are more specific."""


@dataclass(frozen=True)
class RemoteAgents:
    """The address at which the coordinator waits for agents that are started elsewhere."""

    host: str
    port: int
    secret: bytes | None = None
    join_timeout_s: float = 120.0


def run_over_sockets(plan: RunPlan, progress: Progress, remote: RemoteAgents | None = None) -> RunRecord:
    """Run `plan` with one process per agent, and return its record. Without `remote`, start them here."""
    max_link_count = max(map(len, plan.topology.tells)) + max(map(len, plan.topology.hears))
    try:
        raise_descriptor_limit(max(plan.agent_count, max_link_count) + 128)
    except ValueError as error:
        raise BadInput(str(error)) from None
    run_secret = generate_local_secret()
    listener = remote or RemoteAgents(
        "127.0.0.1", 0, run_secret, join_timeout_s=plan.scenario.radio.deadline_s + 30 + plan.agent_count / 10
    )
    with ExitStack() as stack:
        server = stack.enter_context(closing(ControlServer(listener.host, listener.port, listener.secret)))
        local_agents = None
        if remote is None:
            validate_importable_by_workers(plan.get_agent_plugin_specs(), "run with in_memory=True")
            local_agents = stack.enter_context(
                launch_local_agents(server.port, run_secret, plan.world.task, plan.agent_count)
            )
        else:
            progress.log_message(f"Waiting for {plan.agent_count} agents on {remote.host}:{server.port}.")
        return _SocketRun(plan, server, local_agents, progress).run(listener.join_timeout_s)


class _SocketRun:
    """The coordinator's state machine for one run over sockets."""

    def __init__(
        self, plan: RunPlan, server: ControlServer, local_agents: LocalAgents | None, progress: Progress
    ) -> None:
        self._plan, self._server, self._local_agents, self._progress = plan, server, local_agents, progress
        self._admission = Admission(plan)
        self._agent_records = [AgentRecord() for _ in range(plan.agent_count)]
        self._run_record = RunRecord("processes", self._agent_records, time.monotonic())
        self._routing_ids: dict[int, bytes] = {}
        self._agent_ids: dict[bytes, int] = {}
        self._active_agents: set[int] = set()
        """The agents that have an id and are not lost."""
        self._settings = plan.build_endpoint_settings(secrets.randbits(32), server.encrypted)
        self._timing = LinkTiming(self._settings[0])
        self._stall_detector: StallDetector | None = None
        """Set while the mission runs."""
        self._start_time = 0.0
        self._outcomes: dict[int, Outcome] = {}
        self._is_running = False
        self._next_check_time = 0.0
        self._logged_messages: set[str] = set()

    def run(self, join_timeout_s: float) -> RunRecord:
        """Run all phases, then shut every agent down. Agents must join within `join_timeout_s`."""
        run_record, shutdown_reason = self._run_record, "The coordinator was stopped."
        try:
            self._wait_for_agents(join_timeout_s)
            if not run_record.failure:
                self._send_assignments()
            if not run_record.failure:
                self._collect_results()
            shutdown_reason = f"The run failed: {run_record.failure.reason}" if run_record.failure else ""
        finally:
            for routing_id in self._admission.pending_agents:
                self._server.send(routing_id, control.Shutdown(shutdown_reason))
        for agent_id, routing_id in self._routing_ids.items():
            self._agent_records[agent_id].control_bytes = self._server.byte_counts[routing_id]
        return run_record

    def _wait_for_agents(self, join_timeout_s: float) -> None:
        """Poll until all agents have joined or `join_timeout_s` has passed, then assign their ids.

        It records a failure if no agent has joined, or if a remote agent is missing or unreachable.
        """
        pending_agents, agent_count, local_agents = (
            self._admission.pending_agents,
            self._plan.agent_count,
            self._local_agents,
        )

        def is_complete() -> bool:
            if local_agents is None:
                return len(pending_agents) == agent_count
            return (
                len({hello.pid for hello in pending_agents.values()}.union(local_agents.get_exited_pids()))
                == agent_count
                or local_agents.have_all_exited()
            )

        self._poll_until(is_complete, join_timeout_s)
        if not pending_agents or (local_agents is None and len(pending_agents) < agent_count):
            timeout_message = (
                f"Only {len(pending_agents)} of {agent_count} agents joined within {join_timeout_s:g} s."
            )
            timeout_message += self._admission.describe_missing_agents()
            self._record_failure(
                control.Failure("The agents' processes could not start." if local_agents else timeout_message)
            )
        if error_message := self._admission.describe_unreachable_agent():
            self._record_failure(control.Failure(error_message, bad_input=True))
        self._routing_ids = self._admission.assign_agent_ids()
        self._agent_ids = {routing_id: agent_id for agent_id, routing_id in self._routing_ids.items()}
        for agent_id, routing_id in self._routing_ids.items():
            self._agent_records[agent_id].hello = pending_agents[routing_id]
        self._run_record.warnings += self._admission.get_code_mismatch_warnings()

    def _send_assignments(self) -> None:
        """Send each agent its task, data and neighbours, wait until all are ready, and compare inputs."""
        plan, world = self._plan, self._plan.world
        self._active_agents, self._start_time = set(range(plan.agent_count)), self._server.clock
        addresses = {
            agent_id: agent_record.hello.address
            for agent_id, agent_record in enumerate(self._agent_records)
            if agent_record.hello
        }
        heartbeat_interval_s = min(plan.scenario.radio.deadline_s / 4, max(0.5, plan.agent_count / 100))
        for agent_id, routing_id in self._routing_ids.items():
            neighbour_addresses = {
                peer: addresses[peer] for peer in self._settings[agent_id].in_neighbours if peer in addresses
            }
            local_data = None if world.shares is None else world.shares[agent_id]
            source = world.get_source_settings() if local_data is None else {}
            task, hello = (world.task.kind, world.task), self._agent_records[agent_id].hello
            agent_scenario = build_agent_scenario(plan) if hello and hello.saves_result else None
            self._server.send(
                routing_id,
                control.Assignment(
                    self._settings[agent_id],
                    neighbour_addresses,
                    *task,
                    local_data,
                    source,
                    heartbeat_interval_s,
                    agent_scenario,
                ),
            )
        for agent_id in range(plan.agent_count):
            if agent_id not in addresses:
                self._record_lost_agent(LostAgent(agent_id, False, "ended before it could join"))
        self._poll_until(lambda: self._run_record.failure is not None or self._have_all_reported("ready"))

        schemas = {
            agent_id: agent_record.ready.data_schema
            for agent_id, agent_record in enumerate(self._agent_records)
            if agent_record.ready
        }
        first_agent = min(schemas, default=0)
        if mismatched_ids := [
            agent_id for agent_id, schema in schemas.items() if schema != schemas[first_agent]
        ]:
            difference = (
                f"agent {first_agent} has {schemas[first_agent]!s:.200}, "
                f"but agent {mismatched_ids[0]} has {schemas[mismatched_ids[0]]!s:.200}"
            )
            self._record_failure(
                control.Failure(f"The agents' files do not match: {difference}.", bad_input=True)
            )
        try:
            world.validate_agent_inputs(decode_input_reports(self._agent_records))
        except BadInput as error:
            self._record_failure(control.Failure(f"The agents' files do not match. {error}", bad_input=True))
        local_checksums = plugins.compute_checksums(plan.get_agent_plugin_specs())
        ready_reports = [agent_record.ready for agent_record in self._agent_records if agent_record.ready]
        self._run_record.warnings += [
            f"The code of the {name} is not the same on every host."
            for name, checksum in local_checksums.items()
            if any(ready.plugin_checksums.get(name) != checksum for ready in ready_reports)
        ]

    def _collect_results(self) -> None:
        """Start the mission, and collect the outcomes, the traffic counters and the kernel's byte counts."""
        run_record, agent_count = self._run_record, self._plan.agent_count
        self._is_running, run_record.start_time = True, time.monotonic()
        self._send_to_all(lambda _: control.Start())
        self._stall_detector = StallDetector(self._timing.stall_timeout_s, self._server.clock)

        def get_final_outcomes() -> dict[int, Outcome] | None:
            return select_final_outcomes(
                self._outcomes, agent_count, set(range(agent_count)) - self._active_agents
            )

        self._poll_until(lambda: run_record.failure is not None or get_final_outcomes() is not None)
        self._stall_detector = None
        if not run_record.failure:
            run_record.set_final_outcomes(get_final_outcomes() or {})
        self._send_to_all(lambda _: control.Stop())
        self._poll_until(
            lambda: self._have_all_reported("final_counters"),
            _GRACE_PERIOD_S if run_record.failure else COUNTER_TIMEOUT_S,
        )
        if run_record.failure:
            return  # the failed agent may have counted frames that it never sent
        expected_bytes: Counter[int] = Counter()
        for agent_record in self._agent_records:
            expected_bytes.update(
                agent_record.final_counters.counters.links if agent_record.final_counters else {}
            )
        # An agent waits until the kernel has counted the expected bytes, and reports the kernel's own figure.
        is_complete = len(self._active_agents) == agent_count and not any(
            outcome.failures for outcome in self._outcomes.values()
        )
        self._send_to_all(lambda agent_id: control.KernelCountRequest(expected_bytes[agent_id] * is_complete))
        self._poll_until(lambda: self._have_all_reported("kernel_count"), COUNTER_TIMEOUT_S)

    def _poll_until(self, is_done: Callable[[], bool], timeout_s: float = math.inf) -> None:
        """Handle reports until `is_done` returns true or `timeout_s` has passed."""
        deadline = self._server.clock + timeout_s
        while not is_done() and self._server.clock < deadline:
            for routing_id, report in self._server.poll_reports(0.1):
                if routing_id in self._agent_ids:
                    self._handle_report(self._agent_ids[routing_id], report)
                elif report is None:
                    self._admission.pending_agents.pop(routing_id, None)
                elif isinstance(report, UndecodableReport):
                    self._log_once("Ignored a caller whose message cannot be read: ", f"{report!s:.200}")
                elif isinstance(report, control.Hello) and routing_id not in self._admission.pending_agents:
                    self._handle_hello(routing_id, report)
            if self._server.failed_handshake_count:
                self._log_once("Refused a connection that did not have this swarm's secret.")
            if (now := self._server.clock) >= self._next_check_time:
                self._next_check_time = now + 0.1
                self._check_liveness(now)

    def _log_once(self, message: str, detail: str = "") -> None:
        """Log `message` with `detail`, unless that message was logged before."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            self._progress.log_message(message + detail)

    def _handle_hello(self, routing_id: bytes, hello: control.Hello) -> None:
        """Admit the agent that sent `hello`, or shut it down with the reason."""
        if rejection_reason := self._admission.admit_agent(routing_id, hello):
            self._server.send(routing_id, control.Shutdown(rejection_reason))
            self._progress.log_message(f"Turned away an agent from {hello.host!r:.80}. {rejection_reason}")
        elif self._local_agents is None:
            count_text = f"{len(self._admission.pending_agents)} of {self._plan.agent_count}"
            self._progress.log_message(f"An agent from {hello.host!r:.80} has joined: {count_text}.")

    def _check_liveness(self, now: float) -> None:
        """Drop agents that timed out, abort a stalled run, and update the status line."""
        # Agents enforce their own timeouts. This catches a silent agent that no neighbour waits for.
        server, cutoff_time = self._server, now - self._timing.link_timeout_s - _GRACE_PERIOD_S
        for agent_id in sorted(self._active_agents) if self._start_time < cutoff_time else ():
            if server.last_receive_times[self._routing_ids[agent_id]] < cutoff_time:
                server.send(self._routing_ids[agent_id], control.Shutdown(f"This agent {TIMEOUT_CAUSE}."))
                self._record_lost_agent(LostAgent(agent_id, False, TIMEOUT_CAUSE))
        if self._stall_detector:
            self._stall_detector.record_progress(server.last_fragment_time)
            if reason := self._stall_detector.get_abort_reason(self._active_agents, now):
                self._record_failure(control.Failure(reason))
        joined_count = len(self._admission.pending_agents)
        self._progress.set_status(
            describe_progress(self._agent_records, joined_count, len(self._outcomes), self._is_running)
        )

    def _handle_report(self, agent_id: int, report: control.Report | UndecodableReport | None) -> None:
        """Apply one `report` from `agent_id`. None means that the agent disconnected."""
        agent_record = self._agent_records[agent_id]
        match report:
            case None:
                self._record_lost_agent(LostAgent(agent_id, False, DISCONNECT_CAUSE))
            case UndecodableReport():
                self._record_failure(
                    control.Failure(f"A report of agent {agent_id} cannot be read: {report!s:.200}")
                )
            case AgentState() if self._stall_detector:
                self._stall_detector.record_state(agent_id, report)
            case control.Ready():
                agent_record.ready = report
            case control.Heartbeat():
                if self._stall_detector and (
                    report.is_working or report.progress != agent_record.heartbeat.progress
                ):
                    self._stall_detector.record_progress(self._server.clock)
                agent_record.heartbeat = report
            case control.SensorRequest(index, position):
                value = self._plan.world.read_sensor(agent_id, Sense(index, position))
                self._server.send(self._routing_ids[agent_id], control.SensorResponse(report, value))
            case Outcome():
                self._outcomes[agent_id] = report
            case control.Failure():
                self._record_failure(report)
            case control.KernelCount():
                agent_record.kernel_count = report
            case control.FinalCounters():
                agent_record.final_counters = report
                if report.planned_exit is not None:
                    agent_record.loss = describe_agent_exit(agent_id, report)
                    self._record_lost_agent(agent_record.loss)

    def _record_failure(self, failure: control.Failure) -> None:
        """Record `failure`, unless the run already has one."""
        self._run_record.failure = self._run_record.failure or failure

    def _record_lost_agent(self, loss: LostAgent) -> None:
        """Remove the agent in `loss` from the run, and notify its neighbours."""
        if loss.agent not in self._active_agents:
            return
        self._active_agents.remove(loss.agent)
        self._agent_records[loss.agent].loss = loss
        # Its neighbours cannot distinguish an exit from a broken connection, and would wait for the timeout.
        topology = self._plan.topology
        for peer in self._routing_ids.keys() & {*topology.hears[loss.agent], *topology.tells[loss.agent]}:
            self._server.send(self._routing_ids[peer], control.PeerLost(loss.agent))

    def _have_all_reported(self, field_name: str) -> bool:
        """Return whether the `AgentRecord` field `field_name` is set for every active agent."""
        return all(getattr(self._agent_records[agent_id], field_name) for agent_id in self._active_agents)

    def _send_to_all(self, build_command: Callable[[int], control.Command]) -> None:
        """Send `build_command(agent_id)` to every active agent."""
        for agent_id in self._active_agents:
            self._server.send(self._routing_ids[agent_id], build_command(agent_id))
