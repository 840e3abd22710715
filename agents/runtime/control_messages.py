"""The control messages between an agent (left) and the coordinator (right), in order.

    Hello →                                   ← Assignment (or Shutdown)
    Ready →                                   ← Start
    Heartbeat, AgentState, SensorRequest →    ← SensorResponse, or PeerLost for a failed neighbour
    Outcome or Failure →                      ← Stop
    FinalCounters →                           ← KernelCountRequest
    KernelCount →                             ← Shutdown

No control message carries one agent's statistics to another agent.
"""

from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from math import isqrt
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...protocols.core.counters import TrafficCounters
from ...protocols.core.errors import GaveUp, Refusal
from ...protocols.endpoint.deadlock import AgentState
from ...protocols.endpoint.outcome import Outcome
from ...protocols.link.settings import EndpointSettings
from ..missions.task import MissionKind

PACKAGE_VERSION = version("swarmsbl")
MAX_COMMAND_BYTES = 2**32 - 1
_EXT_ARRAY, _EXT_SQUARE_MATRIX = 0, 1


@cache
def compute_code_checksum() -> str:
    """Return a checksum of the agent's source code, since two checkouts of one version can differ."""
    root = Path(__file__).parents[2]
    files = [*root.glob("agents/**/*.py"), *root.glob("protocols/**/*.py")]
    sources = sorted(file.read_text(encoding="utf-8") for file in files if not file.name.startswith("."))
    return blake2b("".join(sources).encode(), digest_size=8).hexdigest()


class _ControlMessage(msgspec.Struct, tag=True):
    pass


class Hello(_ControlMessage):
    """An agent introduces itself on each new connection."""

    version: str
    address: str = ""
    host: str = ""
    pid: int = 0
    requested_id: int | None = None
    has_data: bool = False
    code_checksum: str = ""
    """The result of `compute_code_checksum` for a remote agent; otherwise empty."""
    saves_result: bool = False
    """Whether the agent saves its result locally."""


class Assignment(_ControlMessage):
    """An agent's settings, neighbour addresses, task and data for one run."""

    settings: EndpointSettings
    addresses: dict[int, str]
    kind: MissionKind
    task: Any
    """`kind` determines its type, and that of `local_data`."""
    local_data: Any
    """None for an agent with a local data file, which it reads as `data_source` specifies."""
    data_source: dict[str, Any]
    heartbeat_interval_s: float
    scenario: Any = None
    """The scenario without any data file, for an agent that saves its result."""


class Ready(_ControlMessage):
    """An agent has loaded its data and connected its links."""

    reading_count: int
    data_schema: str | None
    """The `layout_description` of the agent's `LocalData`."""
    plugin_checksums: dict[str, str] = {}
    """The checksum of each plug-in that the agent will use."""
    input_summary: Any = None
    """A summary of how the agent parsed its local file, without any cell values."""


class PeerLost(_ControlMessage):
    """The coordinator considers `agent` failed."""

    agent: int


class Start(_ControlMessage):
    pass


class Heartbeat(_ControlMessage):
    """An agent's periodic liveness and progress report."""

    rounds: int = 0
    broadcast_bytes: int = 0
    is_working: bool = False
    progress: int = 0
    """A counter that changes whenever the agent makes progress."""
    stage: str = ""
    """The solver's latest progress message."""


class SensorRequest(_ControlMessage):
    """Requests the agent's sensor reading `index` at `position` from the simulated environment."""

    index: int
    position: tuple[float, ...]


class SensorResponse(_ControlMessage):
    request: SensorRequest
    value: float


class Failure(_ControlMessage):
    """An agent's run has failed for `reason`. `bad_input` is whether the user's input was the cause."""

    reason: str
    bad_input: bool = False

    @classmethod
    def from_exception(cls, error: Exception) -> Failure:
        """Return the report for `error`. An unexpected exception's type is included in the reason."""
        if isinstance(error, GaveUp):
            return cls(str(error), bad_input=isinstance(error, Refusal))
        return cls(f"{type(error).__name__}: {error}")


class Stop(_ControlMessage):
    pass


class FinalCounters(_ControlMessage):
    """An agent's final traffic counters and memory use."""

    counters: TrafficCounters
    peak_mb: float | None = None
    pss_mb: float | None = None
    planned_exit: bool | None = None
    """True if the agent exits by a planned crash, False if it was excluded, and None otherwise."""
    history: Any = None
    """The `AgentExit.history` of an agent that exits."""


class KernelCountRequest(_ControlMessage):
    """Requests the kernel's received-byte count, once `expected_bytes` have had time to arrive."""

    expected_bytes: int


class KernelCount(_ControlMessage):
    """The bytes that the kernel counted on the agent's incoming links; None if unavailable."""

    kernel_bytes: int | None


class Shutdown(_ControlMessage, tag="Dismissal"):
    """Tells an agent to exit. Its serialized form is fixed, since it also rejects other versions."""

    reason: str = msgspec.field(default="", name="complaint")


type Command = Assignment | PeerLost | Start | SensorResponse | Stop | KernelCountRequest | Shutdown
type Report = (
    Hello | Ready | Heartbeat | AgentState | SensorRequest | Outcome | Failure | FinalCounters | KernelCount
)


def _encode_numpy(value: Any) -> Any:
    """Return the NumPy scalar `value` as a Python scalar, or an array as a msgpack extension."""
    if isinstance(value, np.generic):
        return value.item()
    array = np.asarray(value, order="C")
    if array.dtype == "<f8" and array.ndim == 2 and array.shape[0] == array.shape[1] > 0:
        # A covariance can dominate an agent's memory. A format with no header avoids one more copy.
        return msgspec.msgpack.Ext(_EXT_SQUARE_MATRIX, array.reshape(-1).view(np.uint8).data)
    return msgspec.msgpack.Ext(
        _EXT_ARRAY, encode_message((array.dtype.str, array.shape, array.reshape(-1).data))
    )


def _decode_numpy(ext_type: int, packed: memoryview) -> Any:
    """Return the array in `packed`, a msgpack extension of `ext_type`."""
    if ext_type == _EXT_SQUARE_MATRIX:
        return np.frombuffer(packed, "<f8").reshape(isqrt(len(packed) // 8), -1).copy()
    dtype, shape, data = msgspec.msgpack.decode(packed, type=tuple[str, tuple[int, ...], memoryview])
    return np.frombuffer(data, dtype).reshape(shape).copy()


def encode_message(message: object) -> bytes:
    """Return `message` as msgpack, with any surrogates in its strings escaped."""
    try:
        return _encode(message)
    except UnicodeEncodeError:  # it contains a file name that is not valid UTF-8
        return _encode(escape_surrogates(msgspec.to_builtins(message, enc_hook=lambda array: array.tolist())))


def escape_surrogates(value: Any) -> Any:
    """Return `value` with the surrogates in its nested strings backslash-escaped, for UTF-8 encoding."""
    if isinstance(value, dict):
        return {escape_surrogates(key): escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_surrogates(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_numpy).encode
decode_command = msgspec.msgpack.Decoder(Command, ext_hook=_decode_numpy).decode
decode_report = msgspec.msgpack.Decoder(Report, ext_hook=_decode_numpy).decode
