"""What the members of a blend learn from: target-encoded rows, and their validation splits."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.objectives import Objective, SquaredError
from keras_boostres.tabular.columns.copies import counts_for_privacy
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rare_values import blur_rare_values
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import BinsConfig
from keras_boostres.tabular.folds import Split
from keras_boostres.tabular.target_encoding import TargetEncoder, TargetEncodingConfig
from keras_boostres.tabular.task.monotone import feature_signs


class Fold(NamedTuple):
    """Rows to train on, and rows to validate on. The target encoding knows only the former."""

    train: Rows
    held_out: Rows


@dataclasses.dataclass(frozen=True)
class Task:
    """A table to learn.

    Attributes:
        rows: All the training rows.
        folds: The validation splits, of which there is at least one. With an `eval_set`, or too few
            rows to spare any, the one fold trains on `rows`. In the second case it holds none out.
        baseline: The constant scores of the least loss, one for each output.
        scale: The size of a typical score. A member of a regression gives scores in this unit,
            about `baseline`.
        expansion: The layer that makes the networks' inputs from a row's features.
        categorical: The features that are codes of categories.
        many_levelled: The categorical features that are target-encoded too.
        target_encodings: The features that the target encoder added.
        level_encodings: The target encodings that are levels' means and counts.
        monotonic: For each feature, 1 or -1 for the direction that its effect must have, or 0.
        rng: The source of every random choice.
    """

    objective: Objective
    rows: Rows
    folds: list[Fold]
    baseline: np.ndarray
    scale: np.ndarray
    expansion: FeatureExpansion
    categorical: list[int]
    many_levelled: list[int]
    target_encodings: range
    level_encodings: range
    monotonic: np.ndarray
    rng: np.random.Generator

    @property
    def has_unused_rows(self) -> bool:
        """Whether validation holds out training rows, which members should learn afterwards."""
        return self.folds[0].train is not self.rows

    def sample(self, rows: Rows, count: int) -> Rows:
        """Return the rows, or so many of them at random if there are more."""
        if len(rows) <= count:
            return rows
        return rows[self.rng.choice(len(rows), count, replace=False)]


def pointwise(objective: Objective) -> Objective:
    """Return the objective of members that score rows one by one. A ranker's regress the grades."""
    return SquaredError() if objective.listwise else objective


def encode_targets(
    encoder: ColumnEncoder,
    rows: Rows,
    splits: list[Split],
    num_classes: int | None,
    config: TargetEncodingConfig,
    rng: np.random.Generator,
) -> tuple[TargetEncoder | None, Rows, list[Fold]]:
    """Return the target encoder, the rows with its features, and a fold for each of the splits.

    Each fold has an encoder of its own, so that no held-out target reaches its features.
    """
    folds = [Fold(rows[train], rows[held_out]) for train, held_out in splits]
    never_held_out = ~np.any([np.zeros(len(rows), bool), *(mask for _, mask in splits)], axis=0)
    unfitted = TargetEncoder.plan(encoder, rows, never_held_out, num_classes, config)
    if unfitted is None:
        return None, rows, folds
    for index, (train, held_out) in enumerate(folds):
        fitted, train = unfitted.fit_transform(train, rng, config)
        folds[index] = Fold(train, fitted.transform(held_out))
    return *unfitted.fit_transform(rows, rng, config), folds


def make_task(
    objective: Objective,
    encoder: ColumnEncoder,
    target_encoder: TargetEncoder | None,
    rows: Rows,
    folds: list[Fold],
    monotonic: Mapping[str, int],
    config: BinsConfig,
    rng: np.random.Generator,
) -> Task:
    """Describe the features of target-encoded rows, and fit the networks' expansion of them.

    Without `folds`, the members train on all the rows and are validated on none.
    """
    columns, width = encoder.feature_columns, rows.x.shape[1]
    categories = {f: c.num_codes for f, c in enumerate(columns) if c.num_codes is not None}
    num_means = target_encoder.means.num_features if target_encoder else 0
    level_encodings = range(len(columns), len(columns) + num_means)

    # A bin's edge is a value of the table, so rare values are blurred, or it would store a row's.
    x = rows.x[counts_for_privacy(encoder, rows)]
    for feature in set(range(width)) - set(categories):
        x[:, feature] = blur_rare_values(x[:, feature])
    # Flags get no bins, so they must not use up the others' share.
    numbers = [f for f in range(width) if f not in categories and len(np.unique(x[:, f])) > 3]
    shared = config.max_bins_in_all // max(len(numbers), 1)
    count = min(config.max_bins, shared, len(rows) // config.rows_a_bin)
    bins = {
        f: min(count, config.max_encoding_bins) if f in level_encodings else count for f in numbers
    }

    return Task(
        objective,
        rows,
        folds or [Fold(rows, rows[:0])],
        pointwise(objective).baseline(rows.y, rows.weights),
        pointwise(objective).scale(rows.y, rows.weights),
        FeatureExpansion.fit(x, bins, categories, encoder.spare_categories),
        categorical=list(categories),
        many_levelled=[feature for feature in categories if columns[feature].has_many_levels],
        target_encodings=range(len(columns), width),
        level_encodings=level_encodings,
        monotonic=feature_signs(encoder, monotonic, width),
        rng=rng,
    )
