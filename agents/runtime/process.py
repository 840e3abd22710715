"""The lifecycle of one agent process, identical on one machine, in a container and on a robot."""

import math
import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NoReturn

import msgspec

from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import GaveUp, Refusal
from ...protocols.core.requests import Sense, Work
from ...protocols.endpoint.deadlock import AgentState
from ...protocols.endpoint.interface import EndpointInterface, create_endpoint
from ...protocols.endpoint.outcome import AgentExit, Outcome
from ...protocols.link.frame import Frame
from ...protocols.link.timing import LinkTiming
from ...protocols.plugins.registry import PROTOCOLS
from ...protocols.plugins.spec import PluginSpec
from .. import plugins
from ..learning.progress import forward_progress
from ..messaging.sockets import SocketFactory
from ..missions.registry import get_task_type
from ..missions.task import LocalData, Task
from . import control_messages as control
from . import system
from .control_client import ControlClient, ShutdownRequested
from .executor import WorkExecutor
from .options import AgentOptions, FinishedRun
from .orphan import OrphanMonitor
from .transport import Transport
from .watchdog import Watchdog

_MIN_PROGRESS_CHECK_INTERVAL_S = 0.5
"""An agent without progress between two checks reports its state to the coordinator."""
_SWITCHES_PER_CHECK = 100  # which gives Python's default of 5 ms for up to 50 agents
_DRAIN_TIMEOUT_S = 3
"""After the senders have stopped, links that are idle for this long are considered drained."""


def run_agent(options: AgentOptions) -> str:
    """Run one agent with `options` for one run. Return an error message, or an empty string on success."""
    sockets = SocketFactory(options.secret)
    try:
        agent = _Agent(options, sockets)
        with forward_progress(agent.solver_status.append):
            agent.run()
    except ShutdownRequested as shutdown:
        return str(shutdown)
    finally:
        sockets.close(linger_ms=500)


class _Agent:
    """Drives an endpoint with real sockets, threads and time, under the coordinator's control."""

    def __init__(self, options: AgentOptions, sockets: SocketFactory) -> None:
        self._options, self._sockets = options, sockets
        self._control = ControlClient(sockets, *options.coordinator, options.timeout_s, options.is_remote)
        self._transport = Transport(sockets, *options.listen)
        self._counters = TrafficCounters()
        self._executor = WorkExecutor()
        self._control.register_sockets(self._executor.wakeup_descriptor)
        self._pending_request: Work | Sense | None = None
        self._pending_commands: deque[control.Command] = deque()
        self._progress = 0
        self.solver_status = deque([""], maxlen=1)  # the solver's latest progress message
        self._outcome: Outcome | None = None

    def run(self) -> NoReturn:
        """Join the coordinator, run the assigned mission and report the counters.

        Raise `ShutdownRequested` at the end.
        """
        options = self._options
        host, port = options.advertise
        address = f"tcp://{host or options.listen[0]}:{port or self._transport.port}"
        has_data = options.read_local_data is not None
        hello = control.Hello(
            control.PACKAGE_VERSION,
            address,
            socket.gethostname(),
            os.getpid(),
            options.requested_id,
            has_data,
        )
        hello.code_checksum = control.compute_code_checksum() if options.is_remote else ""
        hello.saves_result = options.save_result is not None
        self._control.set_hello(hello)
        assignment = self._wait_for_command(control.Assignment)
        assert assignment
        self._control.heartbeat_interval_s = assignment.heartbeat_interval_s
        self._control.may_outlive_coordinator = hello.saves_result
        self._control.send_report(control.Heartbeat())
        try:
            task = msgspec.convert(assignment.task, get_task_type(assignment.kind))
            local_data, ready = self._prepare_run(assignment, task, address)
            self._wait_for_command(control.Start)
            settings = assignment.settings
            options.log_message(
                f"Running as agent {settings.agent_id} of {settings.agent_count}, at {address}."
            )
            timeout_s = LinkTiming(settings).link_timeout_s
            with closing(Watchdog(timeout_s, self._report_blocked_loop)) as watchdog:
                with watchdog:
                    mission, start_time = task.start(local_data), time.monotonic()
                    endpoint = create_endpoint(
                        settings, mission, self._counters, start_time, True, os.urandom
                    )
                try:
                    self._run_event_loop(endpoint, watchdog)
                finally:
                    if options.save_result and self._outcome and endpoint.get_state().finished:
                        final_counters = control.FinalCounters(self._counters, *system.read_memory_mb())
                        options.save_result(
                            FinishedRun(hello, assignment, ready, start_time, self._outcome, final_counters)
                        )
        except ShutdownRequested:
            raise
        except Exception as error:
            self._control.send_report(failure := control.Failure.from_exception(error))
            if not self._wait_for_command(control.Stop):
                raise ShutdownRequested(f"The run failed: {failure.reason}") from None
        self._report_final_counters()

    def _prepare_run(
        self, assignment: control.Assignment, task: Task[Any, Any], address: str
    ) -> tuple[LocalData, control.Ready]:
        """Check the plug-ins of `task`, load the local data, connect all links and report `Ready`.

        Return the data and the report. `address` is this agent's advertised address, for error messages.
        """
        settings, transport = assignment.settings, self._transport
        specs = [PluginSpec(PROTOCOLS, settings.protocol), *task.list_plugin_specs()]
        for spec in specs:
            if spec.name not in spec.registry:
                raise Refusal(
                    f"Agent {settings.agent_id} has no {spec}. Start it with --plugin FILE_OR_MODULE."
                )
        system.raise_descriptor_limit(len(settings.in_neighbours) + len(settings.out_neighbours) + 64)
        transport.connect_peers(settings, assignment.addresses)
        local_data = (
            self._read_local_data(assignment)
            if assignment.local_data is None
            else task.decode_data(assignment.local_data)
        )
        self._control.register_sockets(transport.publisher, transport.monitor)
        deadline = time.monotonic() + 2 * settings.radio.deadline_s + 20
        while pending_links := transport.poll_pending_links():
            if time.monotonic() > deadline:
                client_id, server_id = min(pending_links)
                server_address = {**assignment.addresses, settings.agent_id: address}.get(
                    server_id, "its address"
                )
                raise GaveUp(
                    f"Agent {client_id} has no link with agent {server_id} at {server_address}. "
                    "Is a port blocked?"
                )
            self._poll_control(deadline)
        self._control.unregister_sockets(transport.publisher, transport.monitor)
        transport.reset_counters()
        checksums = plugins.compute_checksums(specs)
        ready = control.Ready(0, local_data.layout_description, checksums)
        if not task.hides_readings:
            ready.reading_count, ready.input_summary = local_data.row_count, self._options.describe_input()
        if assignment.local_data is None:
            for warning in task.list_local_warnings(local_data):
                self._options.log_message(f"warning: {warning}")
        self._control.send_report(ready)
        return local_data, ready

    def _read_local_data(self, assignment: control.Assignment) -> LocalData:
        """Return the local data for `assignment`, read in a worker thread so that heartbeats continue."""
        assert self._options.read_local_data
        self._executor.submit_work(Work(partial(self._options.read_local_data, assignment.data_source)))
        while not self._executor.results:
            self._poll_control(math.inf)
        try:
            local_data: LocalData = self._executor.results.popleft()[1].result()
        except ValueError as error:
            raise Refusal(f"Agent {assignment.settings.agent_id}: {error}") from error
        return local_data

    def _run_event_loop(self, endpoint: EndpointInterface, watchdog: Watchdog) -> None:
        """Drive `endpoint` until the coordinator sends `Stop`, which it does once every agent has finished.

        If the coordinator is lost, `OrphanMonitor` decides when to return.
        """
        transport, get_time = self._transport, time.monotonic
        polled_sockets = transport.subscriber, transport.publisher, transport.monitor
        self._control.register_sockets(*polled_sockets)
        check_interval_s = max(_MIN_PROGRESS_CHECK_INTERVAL_S, self._control.heartbeat_interval_s)
        # The loop polls for the GIL while its worker waits for a core, which in a large swarm takes seconds.
        sys.setswitchinterval(check_interval_s / _SWITCHES_PER_CHECK)
        next_check_time = get_time() + check_interval_s
        next_byte_count_time = get_time()
        reported_progress = -1
        orphan_monitor: OrphanMonitor | None = None

        def call_endpoint(method: Callable[..., None], *args: object) -> None:
            with watchdog:
                method(*args, get_time())
            self._dispatch_events(endpoint)

        try:
            while True:
                exited_peers = transport.get_exited_peers()  # before their last frames are read
                for parts in transport.receive_frames(max_count=10_000):
                    call_endpoint(endpoint.receive_frame, parts)
                for peer in exited_peers:
                    transport.disconnect_peer(peer)
                    call_endpoint(endpoint.handle_peer_exit, peer)
                for request, get_result in self._collect_responses():
                    call_endpoint(endpoint.resume_mission, request, get_result)
                if any(isinstance(command, control.Stop) for command in self._pending_commands):
                    return
                if get_time() >= next_byte_count_time:
                    next_byte_count_time = get_time() + endpoint.timing.link_timeout_s / 4
                    for peer, byte_count in transport.read_link_bytes().items():
                        call_endpoint(endpoint.handle_link_bytes, peer, byte_count)
                call_endpoint(endpoint.handle_timers)
                if self._control.is_coordinator_lost:
                    if isinstance(self._pending_request, Sense):
                        raise GaveUp("The coordinator has gone, and with it this robot's simulated sensor.")
                    if orphan_monitor is None:
                        orphan_monitor = OrphanMonitor(endpoint, self._counters, get_time())
                        self._options.log_message("The coordinator has gone. Continuing without it.")
                    if orphan_monitor.may_exit(get_time()):
                        return
                if get_time() >= next_check_time:
                    if self._progress == endpoint.progress != reported_progress:
                        self._control.send_report(endpoint.get_state())
                        reported_progress = endpoint.progress
                    endpoint.progress += endpoint.is_sending
                    next_check_time = get_time() + check_interval_s
                    self._progress = endpoint.progress
                ready_sockets = self._poll_control(min(endpoint.next_deadline, next_check_time))
                if transport.monitor in ready_sockets:
                    transport.process_monitor_events()
                if transport.publisher in ready_sockets:
                    for subscriber_id in transport.poll_new_subscribers():
                        call_endpoint(endpoint.handle_reconnect, subscriber_id)
        finally:
            self._control.unregister_sockets(*polled_sockets)

    def _collect_responses(self) -> Iterator[tuple[Work | Sense, Callable[[], Any]]]:
        """Yield each completed request with a getter for its result. The endpoint ignores obsolete ones."""
        while self._executor.results:
            work, future = self._executor.results.popleft()
            self._pending_request = None if work is self._pending_request else self._pending_request
            yield work, future.result
        while self._pending_commands and isinstance(
            response := self._pending_commands[0], control.SensorResponse
        ):
            self._pending_commands.popleft()
            if self._pending_request and self._pending_request == Sense(
                response.request.index, response.request.position
            ):
                yield self._pending_request, partial(float, response.value)

    def _report_blocked_loop(self, plugin: str | None, stack: str) -> None:
        """Report, from the watchdog's thread, that the event loop is blocked.

        If `plugin` blocks it, the run fails with `stack`. Built-in code may only be slow, so it is left to
        the timeout.
        """
        if plugin:
            hint = "A long computation belongs in `work`."
            reason = f"The {plugin} has blocked its agent for longer than radio.deadline_s. {hint}\n{stack}"
            self._control.send_report(control.Failure(reason.rstrip()))
            if self._options.is_remote:  # no parent process would terminate it
                self._options.log_message(reason.rstrip())
                self._sockets.close(linger_ms=2000)
                os._exit(1)
        else:
            self._control.send_report(AgentState("has not returned to its event loop"))

    def _dispatch_events(self, endpoint: EndpointInterface) -> None:
        """Pass the pending events of `endpoint` to the transport, the executor or the coordinator."""
        while endpoint.events:
            match event := endpoint.events.popleft():
                case Frame():
                    self._transport.send_frame(event)
                case Work():
                    self._pending_request = event
                    # All agents wait for agent 0's results.
                    self._executor.submit_work(event, high_priority=endpoint.settings.agent_id == 0)
                case Sense():
                    self._pending_request = event
                    self._control.send_report(control.SensorRequest(event.index, event.position))
                case Outcome():
                    self._outcome = event
                    self._control.send_report(event)
                case AgentExit():
                    self._exit_process(event.planned, event.history)

    def _exit_process(self, planned: bool, history: object = None) -> NoReturn:
        """Report the final counters. Kill this process if `planned`, or else raise `ShutdownRequested`."""
        self._control.send_report(
            control.FinalCounters(self._counters, *system.read_memory_mb(), planned, history)
        )
        if planned:
            # Flush the frames already counted, so that a crash is reproducible for a given seed.
            self._sockets.close(linger_ms=2000)
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            os._exit(137)  # PID 1 in a container cannot kill itself
        raise ShutdownRequested("The other agents timed out on this one, and continued without it.")

    def _report_final_counters(self) -> NoReturn:
        """Report the traffic counters and the kernel's byte count, then wait for shutdown."""
        self._control.send_report(control.FinalCounters(self._counters, *system.read_memory_mb()))
        request, previous_bytes = self._wait_for_command(control.KernelCountRequest), None
        expected_bytes = request.expected_bytes if request else 0
        while (
            kernel_bytes := self._transport.read_kernel_bytes()
        ) is not None and kernel_bytes < expected_bytes:
            if kernel_bytes != previous_bytes:
                previous_bytes, deadline = kernel_bytes, time.monotonic() + _DRAIN_TIMEOUT_S
            elif time.monotonic() > deadline:
                break
            self._poll_control(time.monotonic() + 0.005)
            self._transport.process_monitor_events()
        self._control.send_report(control.KernelCount(kernel_bytes))
        while not self._control.is_coordinator_lost:
            self._poll_control(math.inf)
        raise ShutdownRequested

    def _wait_for_command[CommandT](self, command_type: type[CommandT]) -> CommandT | None:
        """Return the next command of `command_type`, discarding others; None if the coordinator is lost."""
        while not self._control.is_coordinator_lost:
            while self._pending_commands:
                if isinstance(command := self._pending_commands.popleft(), command_type):
                    return command
            self._poll_control(math.inf)
        return None

    def _poll_control(self, deadline: float) -> set[Any]:
        """Poll until at most `deadline`, queue the received commands, and return the readable sockets."""
        counters, is_working = self._counters, isinstance(self._pending_request, Work)
        heartbeat = control.Heartbeat(
            counters.rounds,
            counters.broadcast_bytes,
            is_working,
            self._progress,
            self.solver_status[0] * is_working,
        )
        ready_sockets = self._control.poll_sockets(deadline, heartbeat)
        if self._executor.wakeup_descriptor in ready_sockets:
            self._executor.clear_wakeup()
        for command in self._control.receive_commands():
            if isinstance(command, control.PeerLost):
                self._transport.lost_agents.add(command.agent)
            else:
                self._pending_commands.append(command)
        return ready_sockets
