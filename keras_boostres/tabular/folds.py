"""Which rows are held out: to weigh and calibrate members, and to cross-fit target encodings."""

import collections
import itertools
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, check_cv

from keras_boostres.tabular.columns.rows import Rows

Split = tuple[np.ndarray, np.ndarray]  # masks of training rows, and of held-out ones

MIN_ROWS = 20  # a table of fewer rows cannot spare any for validation
_INNER_FOLDS = 10
# A row's role in a split of the user's `cv`. _PAST stands for _TRAINS if every split holds out
# only rows that come after those it trains on.
_UNUSED, _HELD_OUT, _TRAINS, _PAST = range(4)


def group_numbers(groups: Any, rows: int) -> np.ndarray | None:
    """Return a number for each row's group, or raise ValueError if some row has none."""
    if groups is None:
        return None
    values = np.asarray(groups)
    if values.shape not in [(rows,), (rows, 1)] or pd.isna(values).any():
        raise ValueError(
            f"`groups` needs one value, not missing, for each of the {rows} rows. "
            f"Received shape {values.shape}, with {pd.isna(values).sum()} missing."
        )
    return pd.factorize(values.ravel())[0]


def roles_in(cv: Any, x: Any, y: Any, groups: Any, is_classifier: bool) -> np.ndarray:
    """Return each row's role in the last ten of a splitter's splits, as `(rows, splits)`.

    More than ten that divide the rows among them, as leave-one-out does, are merged into ten.
    """
    if isinstance(cv, str):
        raise ValueError(f"`cv` must be a splitter; this one was not saved. Received: cv={cv}.")
    if isinstance(cv, int | np.integer) and groups is not None:
        cv = GroupKFold(cv)
    columns = collections.deque[np.ndarray](maxlen=_INNER_FOLDS)
    fold_of, count, is_partition = np.full(len(y), -1), 0, True
    for train, held_out in check_cv(cv, y, classifier=is_classifier).split(x, y, groups):
        roles = np.full(len(y), _UNUSED, "int8")
        roles[train] = _TRAINS
        if roles[held_out].any():
            raise ValueError("`cv` gave a split that trains on rows which it holds out.")
        roles[held_out] = _HELD_OUT
        is_partition = is_partition and bool(roles.all() and (fold_of[held_out] < 0).all())
        fold_of[held_out], count = count % _INNER_FOLDS, count + 1
        columns.append(roles)
    if not count:
        raise ValueError(f"`cv` gave no split. Received: cv={cv!r}.")
    if is_partition and count > _INNER_FOLDS:
        return np.where(fold_of[:, None] == range(_INNER_FOLDS), _HELD_OUT, _TRAINS).astype("int8")
    roles = np.column_stack(columns)
    if not any(train[held_out.argmax() :].any() for train, held_out in _given_splits(roles)):
        roles[roles == _TRAINS] = _PAST
    return roles


def splits_in_time(times: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Hold out each later fifth of sorted times, and train on all earlier times."""
    cuts = np.unique(np.searchsorted(times, times[np.arange(1, 5) * len(times) // 5]))
    cuts = cuts[cuts > 0] if cuts.any() else np.searchsorted(times, times[-1:])
    if not cuts.any():
        raise ValueError("Validating by time needs at least two different times.")
    return [(np.arange(a), np.arange(a, b)) for a, b in itertools.pairwise([*cuts, len(times)])]


def validation_splits(
    rows: Rows, by_class: bool, rng: np.random.Generator, folds: int
) -> list[Split]:
    """Return the splits of the user's `cv`, the last one first, or else of so many folds."""
    if rows.roles is not None:
        if not (splits := _given_splits(rows.roles)[::-1]):
            raise ValueError("No split of `cv` has both training and held-out rows of any weight.")
        return splits
    if len(rows) < MIN_ROWS:
        return []
    splits = _splits_of_folds(_fold_numbers(rows, by_class, rng, folds))
    if not splits and rows.groups is not None:
        raise ValueError("`groups` needs at least two groups, so that one can be held out.")
    return splits


def group_splits(rows: Rows, rng: np.random.Generator, folds: int) -> list[Split]:
    """Return splits that hold each row out once, with its group. A single group gives none."""
    return _splits_of_folds(_fold_numbers(rows, False, rng, folds))


def cross_fitting_splits(rows: Rows, rng: np.random.Generator) -> list[Split]:
    """Return splits for target encoding.

    They follow the user's `cv`, and rows that it never holds out are split among themselves.
    """
    if rows.roles is None:
        return group_splits(rows, rng, _INNER_FOLDS)
    splits, is_left = _given_splits(rows.roles), np.ones(len(rows), bool)
    for _, held_out in splits:
        held_out &= is_left
        is_left &= ~held_out
    left = np.flatnonzero(is_left)
    if rows.groups is None and (rows.roles == _PAST).any():
        parts = np.array_split(left, _INNER_FOLDS)
        inner = [(np.concatenate(parts[:i]), parts[i]) for i in range(1, len(parts))]
    else:
        inner = [(left[a], left[b]) for a, b in group_splits(rows[left], rng, _INNER_FOLDS)]
    everyone = np.arange(len(rows))
    splits += [(np.isin(everyone, train), np.isin(everyone, held_out)) for train, held_out in inner]
    return _usable(splits)


def _fold_numbers(rows: Rows, by_class: bool, rng: np.random.Generator, folds: int) -> np.ndarray:
    """Return each row's fold, or -1 for a row that must never be held out."""
    if rows.groups is not None:
        _, groups, sizes = np.unique(rows.groups, return_inverse=True, return_counts=True)
        order = rng.permutation(len(sizes))
        # The largest groups are dealt first, so that the folds have about as many rows.
        return np.argsort(order[np.argsort(-sizes[order], kind="stable")])[groups] % folds
    order = rng.permutation(len(rows))
    if by_class:
        order = order[np.argsort(rows.y[order, 0], kind="stable")]
    fold_of = np.argsort(order) % folds
    if by_class:  # every class must stay among the training rows
        _, first_rows, counts = np.unique(rows.y, return_index=True, return_counts=True)
        fold_of[first_rows[counts == 1]] = -1
    return fold_of


def _splits_of_folds(fold_of: np.ndarray) -> list[Split]:
    """Return the splits of the first ten folds. A long table has hundreds, and needs one."""
    return _usable([(fold_of != fold, fold_of == fold) for fold in range(_INNER_FOLDS)])


def _given_splits(roles: np.ndarray) -> list[Split]:
    """Return the splits of the user's `cv`, from the `(rows, splits)` roles that it gave."""
    return _usable([(each >= _TRAINS, each == _HELD_OUT) for each in roles.T])


def _usable(splits: list[Split]) -> list[Split]:
    return [(train, held_out) for train, held_out in splits if train.any() and held_out.any()]
