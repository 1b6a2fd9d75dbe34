"""Plots of a model's columns and trees. Each returns the axes that it has drawn on."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_boostres._checks import check_integer
from keras_boostres.adapters import adapter_of
from keras_boostres.diagnostics.plots import new_axes
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.inspection.columns import loss_rises
from keras_boostres.tabular.inspection.tree_text import Node, Wording, trees_in

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_BARS = 20  # the names of more columns would overlap
_AS_TEXT: dict[str, Any] = {"parse_math": False}  # or Matplotlib would read $ in a name as TeX


def plot_importances(
    model: keras.Model | TableEstimator,
    x: Any,
    y: Any,
    *,
    feature_names: Sequence[str] | None = None,
    repeats: int = 3,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the permutation importance of the 20 columns whose shuffling raises the loss most.

    Args:
        model: A Keras model of `(rows, columns)` inputs, or a fitted estimator.
        x: The model's inputs.
        y: Their labels.
        feature_names: The names of a Keras model's columns. They default to those of `x`.
        repeats: How often each column is shuffled. Each time costs one prediction of `x`.
        ax: The axes to draw on. By default they are those of a new pyplot figure.

    Example:
        ```py
        kb.inspection.plot_importances(estimator, x_test, y_test)
        ```

    Reference:
        Breiman, "Random Forests" (2001), section 10.
    """
    return plot_loss_rises(*loss_rises(model, x, y, feature_names, repeats), ax)


def plot_loss_rises(names: Sequence[str], rises: np.ndarray, ax: "Axes | None") -> "Axes":
    """Draw what `loss_rises` returned, as bars with their standard deviations."""
    shown = np.argsort(rises.mean(axis=1))[-_MAX_BARS:]
    ax = ax or new_axes()
    ax.barh(range(len(shown)), rises[shown].mean(axis=1), xerr=rises[shown].std(axis=1))
    ax.set_yticks(range(len(shown)), [shorten(names[i], 40) for i in shown], **_AS_TEXT)
    ax.set_xlabel("rise in loss when shuffled")
    return ax


def plot_tree(
    model: keras.Model | TableEstimator,
    index: int = 0,
    *,
    max_depth: int = 3,
    feature_names: Sequence[str] = (),
    class_names: Sequence[Any] = (),
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the top of one neural or imported tree. Rows that pass a split's test go left.

    An oblique split shows its two largest terms. They are on the inputs as the tree gets them:
    scaled or, in a ResNet-DT, as the channels of the residual stream.

    Args:
        model: A model that has trees, or a fitted estimator.
        index: Which tree to draw. An estimator lists its imported trees first.
        max_depth: How many levels of splits to draw, from 1 to 6.
        feature_names: The names of a Keras model's inputs. An estimator knows its own.
        class_names: Likewise, the names of the classes.
        ax: The axes to draw on. By default they are those of a new pyplot figure.

    Example:
        ```py
        kb.inspection.plot_tree(kb.from_trees("model.txt"), 0, max_depth=2)
        ```
    """
    check_integer("index", index, 0)
    check_integer("max_depth", max_depth, 1, 6)
    inner = adapter_of(model).model
    wording = Wording(feature_names, class_names)
    if isinstance(model, TableEstimator):
        fitted = model.table_
        names = fitted.encoder.feature_names
        names += fitted.target_encoder.names if fitted.target_encoder else []
        wording = Wording(names, getattr(model, "classes_", ()), fitted.encoder.format_cell)
    roots = list(itertools.islice(trees_in(inner, wording), index + 1))
    if len(roots) <= index:
        raise ValueError(f"{model!r} has {len(roots)} trees. Received: index={index}.")
    ax = ax or new_axes(figsize=(1.4 * 2**max_depth, 1.2 * (max_depth + 1)))
    _draw_subtree(ax, roots[index], 0.5, 0, max_depth)
    ax.set(xlim=(0, 1), ylim=(max_depth + 0.5, -0.5))
    ax.set_axis_off()
    return ax


def _draw_subtree(ax: "Axes", node: Node, x: float, depth: int, max_depth: int) -> None:
    text = "\n".join(shorten(line, 20) for line in node.text.splitlines())
    if node.children and depth == max_depth:
        text += "\n⋮"
    box = {"boxstyle": "round", "fc": "#e3eefa" if node.children else "#e5f5e0", "ec": "0.5"}
    ax.text(x, depth, text, ha="center", va="center", size=8, bbox=box, **_AS_TEXT)
    if node.children and depth < max_depth:
        for child, side in zip(node.children(), (-1, 1), strict=True):
            child_x = x + side * 0.5 ** (depth + 2)
            ax.plot([x, child_x], [depth, depth + 1], color="0.6", linewidth=1)
            _draw_subtree(ax, child, child_x, depth + 1, max_depth)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
