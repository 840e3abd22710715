"""The network settings that an agent receives before a run."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ..plugins.registry import Options
from .presets import CC2420, LORA_CODE_RATE, MIN_PACKET_BYTES

MAX_AGENTS = 2000

PowerMilliwatts = Annotated[float, Meta(ge=0, le=1e9)]


class Crash(Struct, frozen=True, forbid_unknown_fields=True):
    """A planned crash of `agent` at `round`."""

    agent: Annotated[int, Meta(ge=0)]
    round: Annotated[int, Meta(ge=0)]


class RadioSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[radio]` table of a scenario."""

    loss: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    burst: Annotated[float, Meta(ge=1, le=1e6)] = 1.0
    """A packet repeats the previous packet's outcome, lost or delivered, with probability 1 − 1/burst."""
    packet_bytes: Annotated[int, Meta(ge=MIN_PACKET_BYTES, le=2**24)] = 1400
    delay_ms: Annotated[float, Meta(ge=0)] = 0.0
    jitter_ms: Annotated[float, Meta(ge=0)] = 0.0
    bits_per_second: Annotated[float, Meta(ge=1)] = math.inf
    deadline_s: Annotated[float, Meta(ge=0.1, le=1e6)] = 60.0
    crash: tuple[Crash, ...] = ()
    capture: bool = True
    """Whether a frame can survive an overlap on a shared channel."""
    propagation: Literal["log-distance"] | None = None
    area_m: Annotated[float, Meta(ge=1e-3, le=1e8)] | None = None
    tx_power_dbm: Annotated[float, Meta(ge=-100, le=100)] | None = None
    path_loss_exponent: Annotated[float, Meta(ge=1, le=10)] | None = None
    shadowing_db: Annotated[float, Meta(ge=0, le=30)] | None = None
    preset: str | None = None
    """The preset's name. Its values are already applied to the other fields; see `resolve_preset`."""
    access: Literal["separate", "csma", "aloha", "tdma"] = "separate"
    duty_cycle: Annotated[float, Meta(ge=1e-6, le=1)] = 1.0
    duty_cycle_window_s: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    """The sliding window over which `duty_cycle` applies. With 0, an off time follows every frame."""
    overhead_bytes: Annotated[int, Meta(ge=0, le=2**16)] = 0
    """The bytes that the radio adds to each frame, beyond `packet_bytes`."""
    preamble_us: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    spreading_factor: Annotated[int, Meta(ge=7, le=12)] | None = None
    send_mw: PowerMilliwatts = CC2420.send_mw
    receive_mw: PowerMilliwatts = CC2420.receive_mw
    listen_mw: PowerMilliwatts = CC2420.listen_mw
    sleep_mw: PowerMilliwatts = CC2420.sleep_mw
    guard_us: Annotated[float, Meta(ge=0, le=1e9)] = CC2420.guard_us
    """Under TDMA, the time for which a receiver waits for a frame, to allow for clock error."""
    min_slot_us: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """The minimum duration of a TDMA slot."""

    @property
    def has_bit_rate(self) -> bool:
        """Whether the bit rate is finite, so that frames have an airtime and a maximum size."""
        return self.bits_per_second < math.inf

    @property
    def has_shared_channel(self) -> bool:
        return self.access != "separate"

    @property
    def has_contention(self) -> bool:
        return self.access in ("csma", "aloha")

    @property
    def has_channel_loss(self) -> bool:
        """Whether the shared channel can lose frames, to contention or to noise and distant interference."""
        return self.has_contention or (self.has_shared_channel and self.propagation is not None)

    @property
    def has_airtime_budget(self) -> bool:
        """Whether the duty cycle is a budget over a sliding window."""
        return self.duty_cycle < 1 and self.duty_cycle_window_s > 0

    @property
    def airtime_budget_s(self) -> float:
        """The maximum airtime in any window of `duty_cycle_window_s`."""
        return self.duty_cycle * self.duty_cycle_window_s

    def split_frame_size(self, byte_count: int) -> list[int]:
        """Return the sizes of the physical frames that carry `byte_count` bytes.

        A frame that fragmentation cannot make fit, as with a long header, takes several, which must all
        arrive.
        """
        full_count, remainder = divmod(byte_count, self.packet_bytes)
        return [self.packet_bytes] * full_count + [remainder] * bool(remainder)

    def compute_airtime_s(self, byte_count: int) -> float:
        """Return the time in seconds to transmit `byte_count` bytes; 0 without a bit rate."""
        if not self.has_bit_rate:
            return 0.0
        if byte_count > self.packet_bytes:
            return sum(map(self.compute_airtime_s, self.split_frame_size(byte_count)))
        bit_count: float = 8 * (byte_count + self.overhead_bytes)
        if spreading_factor := self.spreading_factor:
            # Semtech's formula, with a preamble of 8, a header and a CRC. SF11 and SF12 carry two bits less.
            block_count = math.ceil(
                (bit_count - 4 * spreading_factor + 44)
                / (4 * (spreading_factor - 2 * (spreading_factor >= 11)))
            )
            bit_count = (8 + 4.25 + 8 + 5 * max(block_count, 0)) * spreading_factor * LORA_CODE_RATE
        return self.preamble_us / 1e6 + bit_count / self.bits_per_second

    def compute_off_time_s(self, airtime_s: float) -> float:
        """Return the idle time that the duty cycle requires after a frame of `airtime_s`."""
        return 0.0 if self.has_airtime_budget else airtime_s * (1 / self.duty_cycle - 1)


class Neighbourhood(Struct, frozen=True):
    """One agent's ID and directed links, and the swarm's agent count."""

    agent_id: int
    agent_count: int
    in_neighbours: tuple[int, ...]
    out_neighbours: tuple[int, ...]


class EndpointSettings(Neighbourhood, frozen=True, kw_only=True):
    """The complete network configuration of one agent."""

    protocol: str = "tree"
    tolerance: float = 1e-9
    radio: RadioSettings = RadioSettings()
    seed: int = 0
    delivery_probabilities: dict[int, float] = {}
    """The probability that a packet from each sender arrives, before `radio.loss`."""
    min_delivery_probability: float = 1.0
    """The minimum delivery probability over all links of the swarm."""
    directed_links: tuple[tuple[int, ...], ...] | None = None
    """Every agent's out-neighbours, on a directed graph only, where agents could not discover the components
    after a failure.
    """
    run_id: int = 0
    """Distinguishes this run's frames from those of other runs."""
    encrypted: bool = False
    secure_aggregation: bool = False
    """Whether sums are masked. `protocol` must then be the built-in `tree`."""
    protocol_options: Options = {}
    max_rounds: int | None = None
    link_uptime: float = 1.0
    neighbours_by_round: tuple[tuple[int, ...], ...] = ()
    """This agent's neighbours in each graph of a sequence, if the topology is one."""
    records_iterates: bool = False
    """Whether the trace holds whole sums and weights, for the coordinator to score."""
    access_period_frames: float = 1.0
    """The period between an agent's frames on a saturated shared channel, in frame times. The channel sets
    it.
    """

    def get_arrival_probability(self, sender: int) -> float:
        """Return the probability that a packet from `sender` arrives, ignoring collisions."""
        return (1 - self.radio.loss) * self.delivery_probabilities.get(sender, 1.0)

    @property
    def is_lossy(self) -> bool:
        return self.radio.loss > 0 or self.min_delivery_probability < 1 or self.radio.has_channel_loss

    @property
    def min_arrival_probability(self) -> float:
        """The arrival probability on the swarm's worst link, ignoring collisions; at least 0.01."""
        return max((1 - self.radio.loss) * self.min_delivery_probability, 0.01)

    @property
    def is_packetized(self) -> bool:
        """Whether messages are split into packets of at most `radio.packet_bytes`."""
        return self.is_lossy or self.radio.has_bit_rate

    @property
    def infers_slot_loss(self) -> bool:
        """Whether lost datagrams must be inferred from later frames, since no clock synchronizes slots."""
        return self.is_lossy and (self.radio.access != "tdma" or self.radio.has_channel_loss)
