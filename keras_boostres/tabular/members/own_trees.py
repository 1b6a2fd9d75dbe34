"""A user's `init_model` as a member: trees of raw columns, rewritten to read encoded ones."""

from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_boostres.tabular.budget import Budget
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.members.imported import ImportedMember
from keras_boostres.tabular.task import Rows, Task
from keras_boostres.trees.fitted import Forest, Tree
from keras_boostres.trees.importing import read_forest

_LINK_NAMES = {"linear": "identity", "mean": "identity", "exponential": "exponential"}


class OwnTreesMember(ImportedMember):
    """Fitted already, on the raw columns `names`."""

    cost = 0.01
    has_seen_rows = True

    def __init__(self, task: Task, fitted: Any, encoder: ColumnEncoder, names: list[str]) -> None:
        super().__init__(task)
        forest, objective = read_forest(fitted), task.objective
        if forest.num_features != len(names):
            raise ValueError(
                f"`init_model` was fitted on {forest.num_features} columns, and X has {len(names)}."
            )
        link = _LINK_NAMES.get(forest.link)
        if not objective.num_classes and not (link and objective.has_link(link)):
            raise ValueError(
                f"`init_model` has a {forest.link} link, and {type(objective).__name__} does not."
            )
        self.layer = layer = self.as_layer(_reencode(forest, encoder, names))
        outputs = (objective.num_classes, objective.num_outputs)
        if (layer.num_classes, layer.num_classes or layer.num_outputs) != outputs:
            raise ValueError(
                f"`init_model` has {layer.num_classes or 'no'} classes and {layer.num_outputs} "
                f"scores a row, and this task has {outputs[0] or 'no'} classes and {outputs[1]}."
            )

    def train(self, rows: Rows, validation: Rows | None, budget: Budget) -> keras.Layer:
        return self.layer


def _reencode(forest: Forest, encoder: ColumnEncoder, names: list[str]) -> Forest:
    """`names` are the forest's columns. A category that the encoder dropped counts as unknown."""
    sources = encoder.sources
    features = {column.name: sources.index(column) for column in encoder.columns}
    for tree in forest.trees:
        splits = np.flatnonzero(tree.left >= 0)
        raw_features, tree.feature = tree.feature, np.zeros_like(tree.feature)
        tree.threshold = tree.threshold.astype(float)
        for raw in np.unique(raw_features[splits]).tolist():
            if names[raw] not in features:
                raise ValueError(
                    f"`init_model` splits on {names[raw]!r}, which identifies rows. "
                    "Fit it without that column."
                )
            nodes = splits[raw_features[splits] == raw]
            tree.feature[nodes] = features[names[raw]]
            column = sources[features[names[raw]]]
            _rewrite(tree, nodes, column, forest.category_labels.get(raw))
    known = {i: np.arange(c.num_codes) + 1 for i, c in enumerate(sources) if c.num_codes}
    return Forest(forest.trees, len(sources), forest.baseline, forest.link, None, known)


def _rewrite(tree: Tree, nodes: np.ndarray, column: Any, labels: list[object] | None) -> None:
    is_categorical = [node in tree.categorical for node in nodes.tolist()]
    if column.kind == "number" and not any(is_categorical):
        # Values round as thresholds do, so a tie stays a tie.
        tree.threshold[nodes] = np.clip(
            column.scaled(tree.threshold[nodes])[0], -1e30, 1e30
        ).astype("float32")
        return
    if column.kind != "category":
        raise ValueError(
            f"`init_model` reads {column.name!r} otherwise than as a {column.kind}. "
            "List it in `categorical_features`, or leave it out of both models."
        )
    # What the source saw for each of our categories.
    if labels is None:
        as_text = pd.Series(column.categories).replace({"true": "1", "false": "0"})
        seen = pd.to_numeric(as_text, errors="coerce").to_numpy(float)
        if np.isnan(seen).any():
            raise ValueError(f"`init_model` recorded no categories for {column.name!r}.")
    else:
        seen = pd.Index(column.names_in(pd.Series(labels))).get_indexer(column.categories)
    for node in nodes.tolist():
        listed, listed_left, unknown_left = tree.categorical.get(node, (None, True, False))
        if listed is None:
            left = (np.less_equal if tree.ties_left else np.less)(seen, tree.threshold[node])
        else:
            left = np.isin(seen, listed) == listed_left
        tree.categorical[node] = (np.flatnonzero(left) + 1, True, unknown_left)
