"""Tests that the collectives of a masked `graph` run reveal no single reading and no agent's statistics."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pytest

import swarmsbl
from swarmsbl.protocols.collectives import Swarm
from swarmsbl.protocols.consensus.tree import Tree
from swarmsbl.protocols.masking.residues import ResidueCodec
from swarmsbl.scenarios.planted import plant

COLUMN_COUNT = 6
SPLIT_INDICES = [70, 120, 181, 240, 300, 301, 360]
"""Eight agents. Only one has over 64 rows, and so the lowest frequency. Another has a single row."""


@dataclass
class Transcript:
    """The collectives of one run. Each list is in the order of the calls."""

    agreed: list = field(default_factory=list)
    """Every result, including those of broadcasts and all-gathers."""
    unmasked: dict = field(default_factory=lambda: defaultdict(list))
    """By agent, each value that it put into a convergecast without a mask."""
    summands: dict = field(default_factory=lambda: defaultdict(list))
    """By agent, each part that it put into a float sum."""
    treatment: dict = field(default_factory=dict)


@pytest.fixture
def record_run(monkeypatch, tmp_path):
    """Return a function that learns the graph of `rows` with `overrides`, and returns its `Transcript`."""
    transcripts = []
    run_collective, sum_parts, convergecast = Swarm._run_collective, Swarm.sum, Tree._convergecast

    def record_result(swarm, collective):
        result = yield from run_collective(swarm, collective)
        if swarm.me == 0:
            transcripts[-1].agreed += result if isinstance(result, list) else [result]
        return result

    def record_summands(swarm, parts, *args):
        transcripts[-1].summands[swarm.me] += parts
        return sum_parts(swarm, parts, *args)

    def record_unmasked(tree, value, combine, codec):
        if not isinstance(codec, ResidueCodec):
            transcripts[-1].unmasked[tree._context.me].append(np.asarray(value).tolist())
        return convergecast(tree, value, combine, codec)

    monkeypatch.setattr(Swarm, "_run_collective", record_result)
    monkeypatch.setattr(Swarm, "sum", record_summands)
    monkeypatch.setattr(Tree, "_convergecast", record_unmasked)

    def run(rows, overrides=None):
        files = [tmp_path / f"{agent}.csv" for agent in range(len(SPLIT_INDICES) + 1)]
        for file, local_rows in zip(files, np.split(rows, SPLIT_INDICES), strict=True):
            np.savetxt(file, local_rows, delimiter=",", header="p,q,r,s,u,v", comments="")
        transcripts.append(Transcript())
        result = swarmsbl.run({"samples": {"files": files}}, overrides or {}, in_memory=True)
        transcripts[-1].treatment = result.estimate.details["treatment"]
        return transcripts[-1]

    return run


def sample_clean_rows():
    return 20 + plant([1] * COLUMN_COUNT).sample(420)


def sample_imperfect_rows():
    """Return skewed and autocorrelated rows with missing values, an outlier row and an outlier cell."""
    rows = 20 + np.exp(plant([1] * COLUMN_COUNT).sample(420, autocorrelation=0.7) / 2)
    rows[np.random.default_rng(0).random(rows.shape) < 0.03] = np.nan
    rows[9], rows[200, 3] = -7.123 - np.arange(COLUMN_COUNT), 7654321.123
    return rows


@pytest.mark.parametrize(
    ("rows", "overrides"),
    [
        (sample_clean_rows(), {}),
        (sample_imperfect_rows(), {}),
        (sample_imperfect_rows(), {"samples.block_size": 2, "estimator.penalty": 0.05}),
    ],
    ids=["clean", "imperfect", "imperfect with options"],
)
def test_no_reading_or_local_statistic_is_agreed_or_unmasked(record_run, rows, overrides):
    transcript = record_run(rows, overrides)

    assert len(transcript.unmasked) == len(SPLIT_INDICES) + 1
    assert all(values == transcript.unmasked[0] for values in transcript.unmasked.values())
    private_values = [rows] + [
        statistic(local_rows, axis=0)
        for local_rows in np.split(rows, SPLIT_INDICES)
        if len(local_rows) > 1
        for statistic in (np.nanmean, np.nanmedian, np.nanstd, np.nansum)
    ]
    agreed, private = (np.abs(np.concatenate(x, axis=None)) for x in (transcript.agreed, private_values))
    assert not np.isclose(agreed[:, None], private, rtol=1e-10, atol=0).any()
    for summands in map(np.array, zip(*transcript.summands.values(), strict=True)):
        contributor_counts = np.count_nonzero(summands, axis=0)
        is_count = (summands == np.rint(summands)).all(axis=0)
        assert (is_count | (contributor_counts >= 3)).all()


def test_agreed_values_do_not_depend_on_exact_values_of_outliers(record_run):
    rows = sample_imperfect_rows()
    first = record_run(rows)
    rows[9] += 0.001
    rows[200, 3] += 1000
    second = record_run(rows)

    assert (first.treatment["wild_rows"], first.treatment["wild_cells"]) == (1, 1)
    assert first.treatment["scored_columns"]
    assert first.treatment["memory"] > 1.5
    np.testing.assert_equal(first.agreed, second.agreed)


@pytest.mark.parametrize(
    ("row", "key"), [([1.5, -1.5] * 3, "wild_rows"), ([0.3, 0.4, np.nan, 0.5, 0.4, 0.3], "empty_cells")]
)
def test_difference_of_repeated_sums_does_not_isolate_row(record_run, row, key):
    """Exact sums of products would differ by a matrix of rank 1 or 2, whose range contains the row."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((420, 1)) + 0.1 * rng.standard_normal((420, COLUMN_COUNT))
    rows[100] = row
    transcript = record_run(rows)

    assert transcript.treatment[key] == 1
    lower_mask = np.tri(COLUMN_COUNT, dtype=bool)
    product_sums = [total for total in transcript.agreed if np.shape(total) == (lower_mask.sum(),)]
    assert len(product_sums) > 1
    for first, second in combinations(product_sums, 2):
        difference = np.zeros(lower_mask.shape)
        difference[lower_mask] = first - second
        magnitudes = np.abs(np.linalg.eigvalsh(difference))
        assert np.count_nonzero(magnitudes > 1e-4 * magnitudes.max()) > 3


def test_sums_of_scores_and_of_readings_have_different_weights(record_run):
    """With equal weights, their Gaussian columns would differ only by the row with the missing value."""
    rows = sample_clean_rows()
    rows[:, -1], rows[100, 0] = np.exp(rows[:, -1] - 20), np.nan
    transcript = record_run(rows)

    assert transcript.treatment["scored_columns"] == [COLUMN_COUNT - 1]
    product_count = COLUMN_COUNT * (COLUMN_COUNT + 1) // 2
    gaussian_sums = [
        total[:-COLUMN_COUNT] for total in transcript.agreed if np.shape(total) == (product_count,)
    ]
    assert len(gaussian_sums) >= 4
    for first, second in combinations(gaussian_sums, 2):
        assert not np.isclose(first, second, rtol=1e-9).any()
