"""Presets for real radios, as values of the `[radio]` table. `docs/radios.md` gives each figure's source."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MIN_PACKET_BYTES = 32
LORA_BANDWIDTH_HZ = 125e3
LORA_CODE_RATE = 4 / 5


class RadioPreset(NamedTuple):
    """The `RadioSettings` fields that a preset sets."""

    bits_per_second: float
    packet_bytes: int
    overhead_bytes: int
    preamble_us: float
    access: str
    duty_cycle: float
    send_mw: float
    receive_mw: float
    listen_mw: float
    sleep_mw: float
    spreading_factor: int | None = None
    duty_cycle_window_s: float = 0
    guard_us: float = 2200
    """TSCH's default RxWait. It depends on the clocks, so all radios share it."""
    min_slot_us: float = 0


def _compute_power_mw(
    volts: float, send_ma: float, receive_ma: float, sleep_ma: float
) -> tuple[float, float, float, float]:
    """Return the transmit, receive, idle-listening and sleep power in mW, from `volts` and currents in mA.

    The data sheets give a single `receive_ma`, whether or not a frame is arriving.
    """
    receive_mw = round(volts * receive_ma, 2)
    return round(volts * send_ma, 2), receive_mw, receive_mw, round(volts * sleep_ma, 6)


def _build_lora_preset(spreading_factor: int, packet_bytes: int) -> RadioPreset:
    """Return the preset of an SX1276 at +13 dBm with `spreading_factor`.

    `packet_bytes` is the largest payload that LoRaWAN allows for it in Europe.
    """
    rate = spreading_factor * LORA_CODE_RATE * LORA_BANDWIDTH_HZ / 2**spreading_factor
    powers_mw = _compute_power_mw(3.3, 29, 9.9, 0.0002)
    return RadioPreset(
        rate, packet_bytes, 0, 0, "aloha", 0.01, *powers_mw, spreading_factor, duty_cycle_window_s=3600
    )


CC2420 = RadioPreset(
    250e3, 116, 11, 192, "csma", 1, *_compute_power_mw(3.0, 17.4, 18.8, 0.02), min_slot_us=10_000
)
PRESETS = {
    "802.15.4": CC2420,
    **{
        f"lora-sf{factor}": _build_lora_preset(factor, size)
        for factor, size in {7: 222, 8: 222, 9: 115, 10: 51, 11: 51, 12: 51}.items()
    },
    # 802.11b on an ESP32.
    "wifi": RadioPreset(1e6, 1500, 28, 192, "csma", 1, *_compute_power_mw(3.3, 233, 110, 0.8)),
}
MAX_FRAME_BYTES = {"802.15.4": 127, "wifi": 2304 + 28}
"""The standard's limit on `packet_bytes` plus `overhead_bytes`, by preset."""
MAX_LORA_FRAME_BYTES = 255


def resolve_preset(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `RadioSettings` fields of preset `name` with `overrides`, updating the dependent values.

    An override that is negative or not a number has no dependents, and is left to validation.
    """
    numbers = {key: value for key, value in overrides.items() if type(value) in (int, float) and value >= 0}
    if PRESETS[name].spreading_factor and f"lora-sf{numbers.get('spreading_factor')}" in PRESETS:
        name = f"lora-sf{numbers['spreading_factor']}"
    preset = PRESETS[name]
    values: dict[str, Any] = preset._asdict() | {"preset": name}
    if "receive_mw" in numbers:
        values["listen_mw"] = numbers["receive_mw"]
    capacity = MAX_FRAME_BYTES.get(name, MAX_LORA_FRAME_BYTES) - numbers.get("overhead_bytes", 0)
    if isinstance(capacity, int):
        values["packet_bytes"] = max(min(preset.packet_bytes, capacity), MIN_PACKET_BYTES)
    if name == "802.15.4":  # its preamble is sent at the data rate, unlike Wi-Fi's
        time_scale = preset.bits_per_second / max(numbers.get("bits_per_second", preset.bits_per_second), 1)
        values["preamble_us"] *= time_scale
        values["min_slot_us"] = min(values["min_slot_us"], preset.min_slot_us * time_scale)
    return values | dict(overrides)
