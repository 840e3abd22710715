"""The report of how outliers, missing values and non-Gaussian or autocorrelated data were handled."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

_MAX_LISTED_COLUMNS = 5


class PreprocessingReport(Struct, frozen=True, kw_only=True):
    """The counts and factors of each preprocessing step."""

    rows: int
    """The number of rows used."""
    wild_rows: int
    """The number of rows rejected as outliers."""
    wild_cells: int
    """The number of single outliers in the other rows. They were treated as missing."""
    empty_cells: int
    passes: int
    """The number of expectation maximisation iterations, or 1 if no value was imputed."""
    scored_columns: list[int]
    """The zero-based indices of the columns that were replaced by normal scores for edge selection."""
    memory: float
    """The mean factor by which autocorrelation inflates the variance of a null correlation."""
    tails: float
    """The corresponding factor for heavy tails."""

    def describe_steps(self, columns: Sequence[str]) -> Iterator[str]:
        """Yield one sentence for each step that was applied. `columns` are the column names."""
        if self.wild_rows:
            yield f"Outlier rows rejected: {self.wild_rows:,}, which leaves {self.rows:,}."
        if self.wild_cells:
            yield f"Single outliers treated as missing: {self.wild_cells:,}."
        if missing_count := self.empty_cells + self.wild_cells:
            yield (
                f"Missing values imputed from their rows: {missing_count:,}, in {self.passes} passes."
                if self.passes > 1
                else f"Missing values: {missing_count:,}. Each pair of columns used the rows that have both."
            )
        if names := [columns[index] for index in self.scored_columns]:
            suffix = f" and {len(names) - _MAX_LISTED_COLUMNS:,} more" * (len(names) > _MAX_LISTED_COLUMNS)
            column_list = ", ".join(names[:_MAX_LISTED_COLUMNS])
            yield f"Not Gaussian, so their edges were selected by rank: {column_list}{suffix}."
        for cause, factor in (("Autocorrelation", self.memory), ("Heavy tails", self.tails)):
            if round(factor, 1) > 1:
                yield f"{cause} raised the evidence that an edge needs {factor:,.1f} times."
