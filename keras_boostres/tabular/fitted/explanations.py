"""What each column does to the predictions: importances, and Shapley values for single rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from keras_boostres.tabular.columns.copies import row_hashes
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rare_values import blur_rare_values, is_common
from keras_boostres.tabular.columns.rows import Encoded
from keras_boostres.tabular.fitted.table import FittedTable

_IMPORTANCE_PREDICTIONS = 8000  # the importances of all the columns rest on about so many
_CELLS_AT_ONCE = 4_000_000  # bounds the memory of the walks
_BACKGROUND_ROWS, _CANDIDATES = 64, 1000  # the rows that are kept, of those that are made up
# The background resembles a sample of the rows. A larger sample tells which values are rare.
_SAMPLE_ROWS, _COUNTED_ROWS = 2000, 20_000
_OUTPUT_WEIGHT = 3  # the background's mean prediction is the baseline, so it matters most
_UNSEEN_KEY = 2  # stands for a level that the model has not met; a real key is a 60-bit hash


def permutation_importances(
    predict: Callable[[Encoded], np.ndarray],
    change: Callable[[np.ndarray, np.ndarray], float],
    rows: Encoded,
    donors: Encoded,
    encoder: ColumnEncoder | None,
) -> np.ndarray:
    """Return, for each column, how the rows' predictions change when it has the donors' cells.

    Args:
        change: Compares the predictions of the rows, before and after.
        encoder: Its `inputs` are the columns. Without one, each feature is a column.
    """

    def shuffled(column: int) -> Encoded:
        is_given = np.arange(columns) == column
        if encoder:
            return encoder.replace_cells(rows, donors, is_given)
        return dataclasses.replace(rows, x=np.where(is_given, donors.x, rows.x))

    columns = len(encoder.inputs) if encoder else rows.x.shape[1]
    at_once = max(_CELLS_AT_ONCE // (rows.x.size + rows.keys.size), 1)
    before = predict(rows)
    changes = []
    for start in range(0, columns, at_once):
        variants = [shuffled(column) for column in range(columns)[start : start + at_once]]
        predictions = np.split(predict(Encoded.joined(variants)), len(variants))
        changes += [change(before, after) for after in predictions]
    return np.array(changes)


def column_importances(fitted: FittedTable, table: Encoded, rng: np.random.Generator) -> np.ndarray:
    """Return the mean change in prediction when each column is shuffled, scaled to sum to 1."""
    names = [column.name for column in fitted.encoder.inputs]
    count = int(np.clip(_IMPORTANCE_PREDICTIONS // len(names), 8, 256))
    rows, donors = (table[chosen] for chosen in rng.integers(len(table), size=(2, count)))
    # Each target counts relative to its own spread.
    spreads = fitted.model.score_scale.numpy() * np.array(fitted.targets.scale.unit)

    def shift(before: np.ndarray, after: np.ndarray) -> float:
        return np.mean(np.abs(after - before) / spreads)

    shifts = pd.Series(
        permutation_importances(fitted.predict, shift, rows, donors, fitted.encoder), names
    )
    return (shifts / (shifts.sum() or 1)).reindex(fitted.reader.names, fill_value=0.0).to_numpy()


def explain(fitted: FittedTable, x: Any, output: int | np.ndarray | None = None) -> pd.DataFrame:
    """Return a baseline and each column's contribution, which add up to each row's prediction.

    Args:
        output: Which of the model's outputs to explain: one, or one for each row. By default it
            is all of them, and several are told apart by a first level of the columns.
    """
    if fitted.background is None:
        raise ValueError("This model was saved without what `explain` needs. Fit it again.")
    rows = fitted.encode(x)
    shapley = _Shapley(fitted, fitted.background)
    # For each row, `outputs` lists the numbers of the outputs to explain.
    outputs = np.arange(len(shapley.baseline))[None] if output is None else np.c_[np.ravel(output)]
    outputs = np.broadcast_to(outputs, (len(rows), outputs.shape[1]))
    values = np.array([shapley.values(rows[i])[:, chosen] for i, chosen in enumerate(outputs)])

    names = [column.name for column in fitted.encoder.inputs]
    index, tables = x.index if isinstance(x, pd.DataFrame) else None, {}
    for number, chosen in enumerate(outputs.T):
        table = pd.DataFrame(values[..., number], index, names)
        tables[number] = table.reindex(columns=fitted.reader.names, fill_value=0.0)
        tables[number].insert(0, "baseline", shapley.baseline[chosen], allow_duplicates=True)
    if len(tables) == 1:
        return tables[0]
    keys: list[Any] = fitted.targets.columns or list(tables)
    return pd.concat(tables.values(), axis=1, keys=keys, names=["target", "column"])


class _Shapley:
    """Sampled Shapley values.

    A walk turns a background row, its donor, into the row that is explained, one column at a time.
    Its steps add up to the change in the prediction. Every background row walks in a random order
    and in the reverse of it, which is exact for the interactions of two columns. Every row takes
    the same walks. With only some of the donors, a row's top reasons would depend on which.

    Attributes:
        donors: The background row that each walk starts from.
        ranks: For each walk, the step at which each column changes.
        starts: The donors' predictions.
        baseline: Their mean, for each output.
    """

    def __init__(self, fitted: FittedTable, background: Encoded) -> None:
        self.fitted = fitted
        columns = len(fitted.encoder.inputs)
        in_order = np.tile(np.arange(columns), (len(background), 1))
        ranks = np.random.default_rng(0).permuted(in_order, axis=1)
        self.ranks = np.r_[ranks, columns - 1 - ranks]
        self.donors = Encoded.joined([background, background])
        self.starts = fitted.predict(self.donors)
        self.baseline = self.starts.mean(axis=0)

    def values(self, row: Encoded) -> np.ndarray:
        """Return one row's `(columns, outputs)` contributions."""
        walks, columns = self.ranks.shape
        at_once = max(_CELLS_AT_ONCE // (columns * (row.x.size + row.keys.size)), 1)
        parts = [slice(start, start + at_once) for start in range(0, walks, at_once)]
        return sum(self._walk(row, part).sum(axis=0) for part in parts) / walks

    def _walk(self, row: Encoded, walks: slice) -> np.ndarray:
        """Return the `(walks, columns, outputs)` changes that the columns make in these walks."""
        ranks = self.ranks[walks]
        # After step s of a walk, the columns of a later rank are still the donor's.
        is_given = ranks[:, None] > np.arange(ranks.shape[1])[:, None]
        points = self.fitted.encoder.replace_cells(row, self.donors[walks, None], is_given)
        steps = np.diff(self._predict_changed(points), axis=1, prepend=self.starts[walks, None])
        return np.take_along_axis(steps, ranks[..., None], 1)

    def _predict_changed(self, points: Encoded) -> np.ndarray:
        """Predict `(walks, steps)` points, skipping the steps that change no cell."""
        is_new = np.ones(points.exposure.shape, bool)
        x = points.x.view("int32")  # so that NaN equals NaN
        is_new[:, 1:] = np.diff(x, axis=1).any(-1) | np.diff(points.keys, axis=1).any(-1)
        is_new[:, 1:] |= np.diff(points.exposure) != 0
        return self.fitted.predict(points[is_new])[is_new.cumsum().reshape(is_new.shape) - 1]


def make_background(
    fitted: FittedTable, rows: Encoded, counted: Encoded, rng: np.random.Generator
) -> Encoded:
    """Make up a few rows that have about the quartiles and the mean prediction of `rows`.

    Each cell is drawn on its own from the values that several of the `counted` rows have, by a
    Gaussian copula, which keeps the columns' correlations.
    """
    encoder, predict = fitted.encoder, fitted.predict
    cells = _without_rare_cells(encoder, counted[rng.permutation(len(counted))[:_COUNTED_ROWS]])
    cells = cells[:_SAMPLE_ROWS]
    candidates = _recombined(encoder, cells, predict(cells)[:, -1], rng)

    # A draw may equal a rare real row by chance, and the model must not store that.
    real = row_hashes(counted.x)
    is_real = np.isin(row_hashes(candidates.x), real[~is_common(real)])
    if not is_real.all():
        candidates = candidates[~is_real]
    sample = rows[rng.permutation(len(rows))[:_SAMPLE_ROWS]]
    return candidates[_most_typical(candidates.x, predict(candidates), sample.x, predict(sample))]


def _without_rare_cells(encoder: ColumnEncoder, rows: Encoded) -> Encoded:
    """Blur rare numbers, and replace each level or word of a single row with an unseen one."""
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
    """Draw rows from a Gaussian copula, each feature of which comes from another row of `cells`.

    Args:
        outputs: The model's prediction for each row of `cells`.
    """
    values = np.nan_to_num(np.c_[cells.x, cells.exposure], nan=-np.inf)
    for feature, column in enumerate(encoder.feature_columns):
        if column.num_codes is not None:  # levels have no order, so their predictions give one
            values[:, feature] = pd.Series(outputs).groupby(values[:, feature]).transform("mean")
    scores = scipy.stats.norm.ppf(scipy.stats.rankdata(values, axis=0) / (len(values) + 1))
    # Random sums of the rows' normal scores have the columns' correlations. The rank of a draw then
    # picks the row of that rank as the donor of the cell.
    draws = rng.normal(size=(_CANDIDATES, len(values))) @ (scores - scores.mean(axis=0))
    places = draws.argsort(axis=0).argsort(axis=0) * len(values) // _CANDIDATES
    # Equal values are put in a random order, or their donors would be the same in every column.
    order = np.lexsort([rng.random(values.shape), values], axis=0)
    donors = np.take_along_axis(order, places, 0)

    # A level's key comes from the donor of its code, and each word from a random row.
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
    """Choose made-up rows greedily, so that they average to what the real rows do.

    The averages are of the predictions, and of whether each feature lies above each quartile.
    """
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
