"""The hundred years that a column's two-digit years lie in."""

import numpy as np

USUAL_LAST_YEAR = 2068  # as in POSIX
_YEARS_IN_USE = 10  # how far a model's later dates may run past training's
_GENERATION = 25


def last_year(years: np.ndarray, is_short: np.ndarray, this_year: int) -> int:
    """Return the last of a hundred years around those of training.

    Args:
        years: The years of training's dates.
        is_short: Which of them had two digits, and so may be in the wrong century.
        this_year: What tells the past from the future.
    """
    # 1900 and 9999 stand for "always" and "never".
    full = years[~is_short & (years > 1900) & (years < 2200)]
    if is_short.any():
        # Without a full year to go by, the past is likelier than the future.
        anchor = np.median(full) if len(full) else this_year + _YEARS_IN_USE - 50
        full = _as_one_run(np.r_[years[is_short], full], anchor, this_year)
    if not len(full):
        return USUAL_LAST_YEAR
    first, latest = int(full.min()), int(full.max())
    last = (first + latest) // 2 + 50 if latest - first < 100 else latest + _YEARS_IN_USE
    if latest <= this_year and first < this_year - _GENERATION:  # as births are
        last = min(last, this_year + _YEARS_IN_USE)
    return min(last, USUAL_LAST_YEAR) if latest <= USUAL_LAST_YEAR - _GENERATION else last


def _as_one_run(years: np.ndarray, anchor: float, this_year: int) -> np.ndarray:
    """Return the first and last year of the shortest run with these digits, near `anchor`."""
    digits = np.unique(years % 100)
    gaps = np.diff(digits, append=digits[0] + 100)
    if gaps.max() <= _YEARS_IN_USE:  # they go all round the century
        return np.array([this_year - 99, this_year])
    run = digits[gaps.argmax()] - np.array([100 - gaps.max(), 0])
    return run + 100 * np.round((anchor - run.mean()) / 100)
