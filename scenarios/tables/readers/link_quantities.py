"""The meaning of a link's third value, from the name of its column or attribute."""

import re
from typing import NamedTuple

from ..column_names import split_words

_DELIVERY_WORDS = {"p", "prob", "probability", "delivery", "prr", "pdr", "psr", "success", "reliability"}
_LOSS_WORDS = {"loss", "losses", "lost", "per", "plr", "fer", "bler", "drop", "error", "failure", "outage"}
_OTHER_QUANTITY_WORDS = {
    *("distance", "dist", "length", "range", "km", "cost", "etx", "hops", "delay", "latency", "rtt"),
    *("rssi", "rss", "snr", "sinr", "lqi", "db", "dbm", "path", "ber", "bit", "bandwidth", "throughput"),
}
"""These overrule a word for a probability, as in `path_loss_db` and `bit_error_rate`."""
_PERCENT_WORDS = {"%", "percent", "percentage", "pct"}
_PREPOSITION_PATTERN = re.compile(r"(?i)(?<=[a-z])[\W_]+per(?=[\W_]+[a-z]{4})")  # `packets per second`


class LinkProbability(NamedTuple):
    """A probability of delivery or of loss, whose maximum is `scale`."""

    is_loss: bool = False
    scale: int = 1

    @classmethod
    def from_name(cls, name: str) -> LinkProbability | None:
        """Return the probability that `name` denotes, or None if it denotes none."""
        words = set(split_words(_PREPOSITION_PATTERN.sub("", name)))
        if is_other_quantity_name(name) or not words & (_LOSS_WORDS | _DELIVERY_WORDS):
            return None
        return cls(bool(words & _LOSS_WORDS), 100 if words & _PERCENT_WORDS else 1)

    def to_delivery(self, value: float) -> float:
        """Return the delivery probability of a link with `value`. Rounding keeps 1 − 0.8 at 0.2."""
        return round(1 - value / self.scale, 15) if self.is_loss else value / self.scale

    def describe_range(self) -> str:
        """Return text such as `a loss probability, from 0 to 100`."""
        return f"a {'loss' if self.is_loss else 'delivery'} probability, from 0 to {self.scale}"


def is_other_quantity_name(name: str) -> bool:
    """Return whether `name` is known to denote no probability, such as a distance or a signal strength."""
    return bool(_OTHER_QUANTITY_WORDS & set(split_words(name)))
