"""Plots of a model's stages, columns and trees. Each returns the axes that it has drawn on."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_boostres import _subjects as subjects
from keras_boostres._checks import check_choice, check_integer
from keras_boostres.inspection.diagnostics import learned_rates
from keras_boostres.inspection.losses import LabelledRows
from keras_boostres.inspection.tree_text import Node, Wording, trees_in
from keras_boostres.stages import count_stages
from keras_boostres.tabular.inspection.columns import permutation_importances

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_STAGES = 40  # each stage that is plotted costs a pass over the rows
_MAX_BARS = 20  # the names of more columns would overlap
AS_TEXT: dict[str, Any] = {"parse_math": False}  # or Matplotlib would read $ in a name as TeX


def plot_stages(
    model: Any, x: Any, y: Any, *, metric: str = "loss", ax: "Axes | None" = None
) -> "Axes":
    """Plot how good the model is when it stops after each stage.

    Of more than 40 stages, 40 evenly spread ones are plotted.

    Args:
        model: A boosted Keras model, or a fitted estimator.
        x: The model's inputs.
        y: Their labels.
        metric: "loss", or for a classifier "accuracy".
        ax: The axes to draw on. By default they are those of a new pyplot figure.

    Example:
        ```py
        ax = kb.inspection.plot_stages(model, x_test, y_test, metric="accuracy")
        ax.figure.savefig("stages.png")
        ```
    """
    return plot_metric_by_stage(LabelledRows(model, x, y), metric, ax)


def plot_metric_by_stage(rows: LabelledRows, metric: str, ax: "Axes | None") -> "Axes":
    """Do what `plot_stages` does, on rows that may already know their scores."""
    check_choice("metric", metric, ["loss", "accuracy"] if rows.objective.num_classes else ["loss"])
    stages = np.unique(np.linspace(1, count_stages(rows.model), _MAX_STAGES).round().astype(int))
    values = [
        rows.losses(score).mean()
        if metric == "loss"
        else np.mean(rows.predictions(score).argmax(axis=1) == rows.y[:, 0])
        for score in rows.scores(stages)
    ]
    return plot_by_stage({metric: values}, ax, stages)


def plot_rates(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot what `learned_rates` returns: each stage's theta or boost rate.

    Args:
        model: A boosted Keras model, or a fitted estimator.
        ax: The axes to draw on. By default they are those of a new pyplot figure.

    Example:
        ```py
        kb.inspection.plot_rates(model).figure.savefig("rates.png")
        ```
    """
    rates = learned_rates(model)
    if not rates:
        raise ValueError(f"{model!r} learns neither a theta nor a boost rate.")
    return plot_by_stage(rates, ax)


def plot_regret(regret: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the regret of an online learner against the rows that it has seen.

    Args:
        regret: What `regret_curve` returned.
        ax: The axes to draw on. By default they are those of a new pyplot figure.

    Example:
        ```py
        kb.inspection.plot_regret(kb.inspection.regret_curve(model, x, y))
        ```
    """
    ax = ax or _new_axes()
    ax.plot(np.arange(1, len(regret) + 1), regret)
    ax.set(xlabel="rows seen", ylabel="regret")
    return ax


def plot_importances(
    model: Any,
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
    return plot_loss_rises(*permutation_importances(model, x, y, feature_names, repeats), ax)


def plot_loss_rises(names: Sequence[str], rises: np.ndarray, ax: "Axes | None") -> "Axes":
    """Draw what `permutation_importances` returned, as bars with their standard deviations."""
    shown = np.argsort(rises.mean(axis=1))[-_MAX_BARS:]
    ax = ax or _new_axes()
    ax.barh(range(len(shown)), rises[shown].mean(axis=1), xerr=rises[shown].std(axis=1))
    ax.set_yticks(range(len(shown)), [shorten(names[i], 40) for i in shown], **AS_TEXT)
    ax.set_xlabel("rise in loss when shuffled")
    return ax


def plot_tree(
    model: Any,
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
    wording = Wording(feature_names, class_names)
    if fitted := subjects.fitted_table(model):
        names = fitted.encoder.feature_names
        names += fitted.target_encoder.names if fitted.target_encoder else []
        wording = Wording(names, getattr(model, "classes_", ()), fitted.encoder.format_cell)
    roots = list(itertools.islice(trees_in(subjects.keras_model(model), wording), index + 1))
    if len(roots) <= index:
        raise ValueError(f"{model!r} has {len(roots)} trees. Received: index={index}.")
    ax = ax or _new_axes(figsize=(1.4 * 2**max_depth, 1.2 * (max_depth + 1)))
    _draw_subtree(ax, roots[index], 0.5, 0, max_depth)
    ax.set(xlim=(0, 1), ylim=(max_depth + 0.5, -0.5))
    ax.set_axis_off()
    return ax


def plot_by_stage(
    curves: dict[str, Any], ax: "Axes | None", stages: np.ndarray | None = None
) -> "Axes":
    """Draw named curves that have a value for each of `stages`, which default to all."""
    ax = ax or _new_axes()
    for label, values in curves.items():
        ax.plot(range(1, len(values) + 1) if stages is None else stages, values, ".-", label=label)
    ax.set_xlabel("stage")
    ax.locator_params(axis="x", integer=True)
    if len(curves) > 1:
        ax.legend(fontsize="small")
    else:
        ax.set_ylabel(next(iter(curves)))
    return ax


def _draw_subtree(ax: "Axes", node: Node, x: float, depth: int, max_depth: int) -> None:
    text = "\n".join(shorten(line, 20) for line in node.text.splitlines())
    if node.children and depth == max_depth:
        text += "\n⋮"
    box = {"boxstyle": "round", "fc": "#e3eefa" if node.children else "#e5f5e0", "ec": "0.5"}
    ax.text(x, depth, text, ha="center", va="center", size=8, bbox=box, **AS_TEXT)
    if node.children and depth < max_depth:
        for child, side in zip(node.children(), (-1, 1), strict=True):
            child_x = x + side * 0.5 ** (depth + 2)
            ax.plot([x, child_x], [depth, depth + 1], color="0.6", linewidth=1)
            _draw_subtree(ax, child, child_x, depth + 1, max_depth)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _new_axes(**options: Any) -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained", **options)[1]
