"""From encoded rows to what the members learn from."""

import numpy as np

from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.folds import Split
from keras_boostres.tabular.rare_values import blur_rare_values
from keras_boostres.tabular.rows import Rows
from keras_boostres.tabular.target_encoding import TargetEncoder
from keras_boostres.tabular.task import Task


def prepared_task(
    objective: Objective,
    encoder: ColumnEncoder,
    rows: Rows,
    masks: list[Split],
    most_ramps: int,
    max_steps: int | None,
    rng: np.random.Generator,
) -> tuple[Task, TargetEncoder | None]:
    """And the statistics of all the rows. Each of the `masks` gets statistics of its own."""
    unjudged = ~np.any([np.zeros(len(rows), bool), *(held_out for _, held_out in masks)], 0)
    splits = [(rows[train], rows[held_out]) for train, held_out in masks]
    statistics = None
    if plan := TargetEncoder.plan(encoder, rows, unjudged, objective.num_classes):
        for index, (train, held_out) in enumerate(splits):
            of_split, train = plan.fit_transform(train, rng)
            splits[index] = train, of_split.transform(held_out)
        statistics, rows = plan.fit_transform(rows, rng)
    coded = {f: c for f, c in enumerate(encoder.feature_columns) if c.num_codes is not None}
    counts = {feature: column.num_codes or 0 for feature, column in coded.items()}
    first = len(encoder.feature_columns)
    of_levels = range(first, first + (plan.means.num_features if plan else 0))
    # Bins end on values of the table, and the outermost would be one row's.
    binned = np.column_stack(
        [x if f in coded else blur_rare_values(x) for f, x in enumerate(rows.x.T)]
    )
    expansion = FeatureExpansion.fit(
        binned, counts, encoder.spare_categories, most_ramps, coarse=of_levels
    )
    wide = [feature for feature, column in coded.items() if column.has_many_levels]
    added = rows.x.shape[1] - first
    task = Task(
        objective, rows, expansion, list(coded), wide, added, of_levels, splits, max_steps, rng
    )
    return task, statistics
