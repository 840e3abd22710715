"""Shares of a constant total are refused, and other dependent columns are not."""

import numpy as np
import pytest

from swarmsbl import Moments


def generate_shares(row_count=300, share_count=6):
    amounts = np.random.default_rng(share_count).lognormal(0, 0.4, (row_count, share_count))
    return 100 * amounts / amounts.sum(axis=1, keepdims=True), amounts


@pytest.mark.parametrize(("row_count", "share_count", "decimals"), [(300, 6, 0), (300, 3, 12), (20, 30, 2)])
def test_shares_are_refused(row_count, share_count, decimals):
    shares = generate_shares(row_count, share_count)[0].round(decimals)
    with pytest.raises(ValueError, match=r"sum to about (100|99\.9) in every row. They are compositional"):
        Moments.from_rows(shares, [1] * share_count).fit()


def test_only_shares_are_named_among_other_columns():
    shares, other_columns = generate_shares(share_count=3)[0], generate_shares()[1][:, :2]
    with pytest.raises(ValueError, match="columns 2, 3, 4 sum to"):
        Moments.from_rows(np.hstack([other_columns, shares.round(1)]), [1] * 5).fit()


def test_amounts_and_shares_within_one_node_give_no_edges():
    amounts = generate_shares()[1]
    assert not Moments.from_rows(amounts, [1] * 6).fit().edges
    rows = np.hstack([generate_shares(share_count=3)[0].round(), amounts[:, :2] / 1e4])
    assert not Moments.from_rows(rows, [3, 1, 1]).fit().edges
