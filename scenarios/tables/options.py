"""Table parsing options, which override auto-detection."""

from dataclasses import dataclass, replace

from ..errors import BadInput
from .row_report import InputReport
from .time_format import TimeFormat

_DELIMITERS_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class TableOptions:
    """The validated parsing options of a table. None selects auto-detection."""

    header_row: int | None = None  # the 1-based line number, or 0 for no header
    delimiter: str | None = None
    decimal: str | None = None
    missing: tuple[float | str, ...] | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.header_row is not None and self.header_row < 0:
            raise BadInput(
                f"--header-row must be a line number from 1, or 0 for no header, not {self.header_row}."
            )
        if self.delimiter_character is not None and (
            len(self.delimiter_character) != 1
            or self.delimiter_character in '"\r\n\0'
            or self.delimiter_character.isalnum()
        ):
            raise BadInput(
                f"--delimiter must be one character such as ';', or tab or space, not {self.delimiter!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise BadInput(f"--decimal must be '.' or ',', not {self.decimal!r}.")

    @property
    def delimiter_character(self) -> str | None:
        """The delimiter as a literal character, with names such as `tab` resolved."""
        return self.delimiter and _DELIMITERS_BY_NAME.get(self.delimiter.lower(), self.delimiter)

    @property
    def missing_words(self) -> frozenset[str]:
        """The non-numeric entries of `missing`, in lower case."""
        return frozenset(
            str(entry).strip().lower() for entry in self.missing or () if _parse_sentinel(entry) is None
        )

    @property
    def sentinels(self) -> list[float] | None:
        """The numeric entries of `missing`, or None to auto-detect sentinels.

        It is None if `missing` is unset, or has only words and none of them is `none`.
        """
        sentinels = [
            sentinel for sentinel in map(_parse_sentinel, self.missing or ()) if sentinel is not None
        ]
        return sentinels if sentinels or self.missing == () or "none" in self.missing_words else None


@dataclass(frozen=True)
class LogOptions:
    """The options for joining a robot log's readings with its positions. None selects auto-detection."""

    position_topic: str | None = None
    max_fix_gap_s: float | None = None


@dataclass(frozen=True)
class TimeOptions:
    """The options for reading a time column. None selects auto-detection."""

    column: str | None = None  # a name, a date's and a time's joined by a comma, or "none"
    unit: str | None = None
    day_first: bool | None = None
    is_required: bool = False  # if not, an unusable column gives a note instead of an error
    needs_durations: bool = False  # if so, times are required, and in true seconds
    survey_format: TimeFormat | None = None  # set for a table of test or prediction points

    @property
    def is_disabled(self) -> bool:
        return self.column is not None and self.column.strip().lower() == "none"

    def derive_for_points(self, survey_report: InputReport) -> TimeOptions:
        """Return the options of a table of points, whose times must be like those of `survey_report`."""
        if not survey_report.time_format:
            return NO_TIMES
        return replace(
            self,
            column=survey_report.columns.time,
            needs_durations=False,
            survey_format=survey_report.time_format,
        )


NO_TIMES = TimeOptions("none")


def _parse_sentinel(entry: float | str) -> float | None:
    """Return `entry` as a finite float, or None if it is not one."""
    try:
        sentinel = float(str(entry).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return sentinel if abs(sentinel) < float("inf") else None
