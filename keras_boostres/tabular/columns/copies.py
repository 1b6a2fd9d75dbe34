"""Rows that are equal. Each one is data, and counts in training as any other row does."""

import numpy as np
import pandas as pd

from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rare_values import FEW_ROWS
from keras_boostres.tabular.columns.rows import Rows


def row_hashes(*parts: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of these matrices, set side by side."""
    table = pd.concat([pd.DataFrame(part) for part in parts], axis=1)
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def feature_hashes(encoder: ColumnEncoder, rows: Rows) -> np.ndarray:
    """Return a hash of the cells that the model reads in each row. Saved models depend on it."""
    numbers = np.c_[rows.x[:, list(encoder.first_features.values())], rows.exposure]
    cells = np.nan_to_num(numbers + 0.0, nan=np.inf).view("int64")  # -0.0 + 0.0 is 0.0
    slots = {column.name: slot for slot, column in encoder.key_slots.items()}
    for index, column in enumerate(encoder.columns):
        if column.num_codes is not None and column.num_keys:  # rare levels share a code
            cells[:, index] = rows.keys[:, slots[column.name]]
    return row_hashes(cells)


def copy_hashes(encoder: ColumnEncoder, rows: Rows) -> pd.Series:
    """Return a hash of each row's cells and target, which only its copies share."""
    return pd.Series(row_hashes(feature_hashes(encoder, rows), rows.y))


def counts_for_privacy(encoder: ColumnEncoder, rows: Rows) -> np.ndarray:
    """Return which rows count towards making a value common enough to be stored as it is.

    The copies of a row may all be one person's, so only one in ten of them does.
    """
    hashes = copy_hashes(encoder, rows)
    return hashes.groupby(hashes).cumcount().to_numpy() % FEW_ROWS == 0


def in_whole_queries(is_chosen: np.ndarray, rows: Rows) -> np.ndarray:
    """Return the mask, in which a ranker's row stays only if the whole of its query is chosen."""
    if rows.queries is None:
        return is_chosen
    return pd.Series(is_chosen).groupby(rows.queries).transform("all").to_numpy()
