"""A warning for a column that has far more missing or unseen values than it had in training."""

import warnings

import numpy as np
from scipy.stats import betabinom

from keras_boostres.tabular.columns.column import Column

MIN_ROWS = 3  # one or two odd rows are not worth a warning
_MIN_RISE = 0.1  # a smaller rise, as a share of all rows, does little harm
_SIGNIFICANCE = 1e-4  # low, because every column of every batch is tested
_GAPS = ["missing or unreadable", "rare or unseen"]


def expected_gap_rates(column: Column, feature: np.ndarray) -> list[float]:
    """Return the rates of missing and of rare values that new rows should have.

    Args:
        column: The fitted column.
        feature: Its first feature, in the training rows.
    """
    counts = np.count_nonzero(np.isnan(feature)), column.count_rare_rows(feature)
    # A small table cannot show that a rate is 0, hence Laplace's rule of succession.
    return [(count + 1) / (len(feature) + 2) for count in counts]


def warn_of_drift(
    name: str, counts: list[int], rows: int, rates: list[float], training_rows: int
) -> None:
    """Warn if a batch has far more gaps than expected, and more than chance explains.

    Args:
        name: The column's name.
        counts: How many of the batch's values are missing, and how many are rare or unseen.
        rows: The batch's length.
        rates: What `expected_gap_rates` gave.
        training_rows: How many rows those rates were estimated on.
    """
    for gap, count, rate in zip(_GAPS, counts, rates, strict=True):
        # The rate must double or, where it is too high for that, get halfway to 1.
        if count < MIN_ROWS or count / rows <= max(rate + _MIN_RISE, min(2 * rate, (1 + rate) / 2)):
            continue
        # The beta-binomial distribution allows for the error of the training rate too.
        prior = rate * (training_rows + 2), (1 - rate) * (training_rows + 2)
        if betabinom.pmf(np.arange(count, rows + 1), rows, *prior).sum() < _SIGNIFICANCE:
            warnings.warn(
                f"{count / rows:.0%} of column {name!r} is {gap}, against {rate:.0%} expected "
                "from training. Check that it is written as it was then.",
                stacklevel=2,
            )
