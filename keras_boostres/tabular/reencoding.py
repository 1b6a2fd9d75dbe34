"""Trees that were fitted on raw columns, rewritten to read encoded ones."""

import numpy as np
import pandas as pd

from keras_boostres.tabular.encoder import Column, ColumnEncoder
from keras_boostres.trees.fitted import Forest, Tree


def reencode(forest: Forest, encoder: ColumnEncoder, names: list[str]) -> Forest:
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
    known = {i: np.arange(len(c.categories)) + 1 for i, c in enumerate(sources) if c.categories}
    return Forest(forest.trees, len(sources), forest.baseline, forest.link, None, known)


def _rewrite(tree: Tree, nodes: np.ndarray, column: Column, labels: list[object] | None) -> None:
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
