"""Made-up rows that resemble a training table, against which `explain` measures a row."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import scipy.stats

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.rare_values import blur_rare_values, is_common
from keras_boostres.tabular.repeats import row_hashes
from keras_boostres.tabular.rows import Encoded

_BACKGROUND_ROWS, _CANDIDATES = 64, 1000
_SAMPLE_ROWS, _COUNTED_ROWS = 2000, 20_000
_OUTPUT_WEIGHT = 3  # the mean prediction is the baseline, so it matters most
_UNSEEN_KEY = 2  # as good as any other: a key has 60 bits


def background_of(
    encoder: ColumnEncoder,
    rows: Encoded,
    predict: Callable[[Encoded], np.ndarray],
    rng: np.random.Generator,
) -> Encoded:
    """Make up a few rows that have about the quartiles and the mean prediction of `rows`.

    Each cell is drawn on its own from the values that several rows have, by a Gaussian copula,
    which keeps the columns' correlations.
    """
    counted = rows[rng.permutation(len(rows))[:_COUNTED_ROWS]]
    sample, cells = counted[:_SAMPLE_ROWS], _without_rare_cells(encoder, counted)[:_SAMPLE_ROWS]
    outputs = predict(sample)
    candidates = _recombined(encoder, cells, outputs[:, -1], rng)

    # A draw may equal a real row by chance.
    real = row_hashes(rows.x)
    is_real = np.isin(row_hashes(candidates.x), real[~is_common(real)])
    if not is_real.all():
        candidates = candidates[~is_real]
    return candidates[_most_typical(candidates.x, predict(candidates), sample.x, outputs)]


def _without_rare_cells(encoder: ColumnEncoder, rows: Encoded) -> Encoded:
    """Blur rare numbers, and replace the keys of one row, of which the model knows nothing."""
    x, keys = rows.x.copy(), rows.keys.copy()
    for feature, column in zip(x.T, encoder.feature_columns, strict=True):
        if column.num_codes is None:
            feature[:] = blur_rare_values(feature)
    for slot, column in encoder.key_slots.items() if keys.size else ():
        level = keys[:, slot : slot + 1]
        words = keys[:_SAMPLE_ROWS, slot + 1 : slot + column.num_keys]
        for part in (level, words):
            ordered = np.sort(part, axis=1)
            once_a_row = ordered[np.diff(ordered, axis=1, prepend=0) > 0]
            distinct, counts = np.unique(once_a_row, return_counts=True)
            part[np.isin(part, distinct[counts == 1])] = _UNSEEN_KEY
    return Encoded(x, keys, blur_rare_values(rows.exposure))


def _recombined(
    encoder: ColumnEncoder, cells: Encoded, outputs: np.ndarray, rng: np.random.Generator
) -> Encoded:
    """Draw rows whose every feature comes from another row of `cells`."""
    values = np.nan_to_num(np.c_[cells.x, cells.exposure], nan=-np.inf)
    for feature, column in enumerate(encoder.feature_columns):
        if column.num_codes is not None:  # levels have no order, so their predictions give one
            values[:, feature] = pd.Series(outputs).groupby(values[:, feature]).transform("mean")
    scores = scipy.stats.norm.ppf(scipy.stats.rankdata(values, axis=0) / (len(values) + 1))
    draws = rng.normal(size=(_CANDIDATES, len(values))) @ (scores - scores.mean(axis=0))
    places = draws.argsort(axis=0).argsort(axis=0) * len(values) // _CANDIDATES
    # Equal values are put in a random order, or their donors would be the same in every column.
    order = np.lexsort([rng.random(values.shape), values], axis=0)
    donors = np.take_along_axis(order, places, 0)

    key_donors = rng.integers(len(cells), size=(_CANDIDATES, cells.keys.shape[1]))
    first_features = encoder.first_features
    for slot, column in encoder.key_slots.items() if cells.keys.size else ():
        key_donors[:, slot] = donors[:, first_features[column.name]]
    return Encoded(
        np.take_along_axis(cells.x, donors[:, :-1], 0),
        np.take_along_axis(cells.keys, key_donors, 0),
        cells.exposure[donors[:, -1]],
    )


def _most_typical(
    x: np.ndarray, outputs: np.ndarray, real_x: np.ndarray, real_outputs: np.ndarray
) -> list[int]:
    """Choose rows greedily, so that even the first few average to what the real rows do."""
    made_up, real = (
        np.nan_to_num(np.hstack(parts), nan=-np.inf)
        for parts in [(x, outputs), (real_x, real_outputs)]
    )
    quartiles = np.quantile(real, [0.25, 0.5, 0.75], axis=0, method="nearest")
    is_above, real_is_above = (np.hstack([each > q for q in quartiles]) for each in (made_up, real))
    centred = np.c_[
        _standardised(is_above, real_is_above),
        _OUTPUT_WEIGHT * _standardised(outputs, real_outputs),
    ]
    chosen, total = list[int](), np.zeros(centred.shape[1])
    # Each row is the best of a few. A free choice would favour middling rows.
    for choices in np.array_split(np.arange(len(x)), min(_BACKGROUND_ROWS, len(x))):
        chosen.append(choices[np.linalg.norm(total + centred[choices], axis=1).argmin()])
        total += centred[chosen[-1]]
    return chosen


def _standardised(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    spread = reference.std(axis=0)
    return (values - reference.mean(axis=0)) / np.where(spread > 0, spread, 1)
