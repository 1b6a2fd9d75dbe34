"""Makes the thresholds of imported trees trainable."""

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_boostres._checks import check_number
from keras_boostres.layers.soft_tree_ensemble import SoftTreeEnsemble
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees.encoding import encode_rows
from keras_boostres.trees.importing import ImportedTrees, ensemble_of

MAX_NODES = 200_000
_BYTES_A_NODE_AND_ROW = 40  # That is about ten float32 activations.
_WIDTHS_TO_CERTAINTY = 6  # sigmoid(6) = 0.998


def soften(model: keras.Model, x: ArrayLike, *, softness: float = 0.05) -> keras.Model:
    """Return a copy of an imported model with sigmoid splits, whose thresholds train too.

    Each threshold moves to the middle of its gap between values of `x`, and gets a width from
    the values around it, so a 0/1 column stays sharp. Categorical splits stay hard.

    Args:
        model: A model from `kb.from_trees`, with at most 200,000 nodes.
        x: Typical rows of features; a few thousand are enough.
        softness: The fraction of rows, on each side of a threshold, that is sent partly across.

    Example:
        >>> from sklearn.tree import DecisionTreeRegressor
        >>> x = np.array([[0.0], [1.0]])
        >>> soft = kb.trees.soften(kb.from_trees(DecisionTreeRegressor().fit(x, [3, 5])), x)
        >>> float(soft(np.array([[0.5]]))[0, 0])
        4.0
    """
    hard = ensemble_of(model)
    rows = np.asarray(encode_rows(hard, x), "float32")
    check_number("softness", softness, 0, 1)
    if isinstance(hard, SoftTreeEnsemble) or rows.shape[1:] != (hard.num_features,):
        raise ValueError(
            f"soften takes a model with hard splits and (rows, {hard.num_features}) features. "
            f"Received: a {type(hard).__name__} and shape {rows.shape}."
        )
    if hard.num_nodes > MAX_NODES:
        gigabytes = hard.num_nodes * 256 * _BYTES_A_NODE_AND_ROW / 1e9
        raise ValueError(
            f"These trees have {hard.num_nodes:,} nodes, and the limit is {MAX_NODES:,}: soft "
            f"routing sends every row through every node, about {gigabytes:.0f} GB for a batch of "
            "256. Train the leaves without softening, or fit fewer or shallower trees."
        )
    if hard.monotone and len(hard.leaf_ranges().breaks(np.array(hard.monotone))):
        raise ValueError(
            "Soft splits would break the monotone constraints of these trees. Train the leaves "
            "without softening or, for LightGBM, fit with monotone_constraints_method='basic'."
        )
    soft = SoftTreeEnsemble.from_hard(hard)
    thresholds, widths = _blurred_thresholds(hard, rows, softness)
    soft.thresholds.assign(thresholds)
    soft.widths.assign(widths)
    return ImportedTrees.of(soft)


def _blurred_thresholds(
    hard: TreeEnsemble, rows: np.ndarray, softness: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the thresholds, centred between the values around them, and the splits' widths."""
    thresholds = hard.thresholds.numpy().copy()
    columns = hard.columns.numpy()[: hard.num_nodes - hard.num_leaves]
    widths = np.zeros(len(columns), "float32")
    for column in np.unique(columns[columns < 2 * hard.num_features]):
        values = rows[:, column % hard.num_features].astype(float)
        values = np.sort(values[np.isfinite(values)])
        nodes = np.flatnonzero(columns == column)
        ranks = np.searchsorted(values, thresholds[nodes], side="right")
        inside = (ranks > 0) & (ranks < len(values))
        nodes, ranks, span = nodes[inside], ranks[inside], int(softness * len(values))
        middle = ((values[ranks - 1] + values[ranks]) / 2).astype("float32")
        has_gap = (values[ranks - 1] < middle) & (middle < values[ranks])
        nodes, ranks, middle = nodes[has_gap], ranks[has_gap], middle[has_gap]
        below = middle - values[np.maximum(ranks - 1 - span, 0)]
        above = values[np.minimum(ranks + span, len(values) - 1)] - middle
        thresholds[nodes], widths[nodes] = middle, np.minimum(below, above) / _WIDTHS_TO_CERTAINTY
    return thresholds, widths
