"""Plots. Each draws on `ax`, or on a new pyplot figure, and returns the axes."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_boostres import _subjects as subjects
from keras_boostres._checks import check_choice, check_integer
from keras_boostres.inspection.importances import permutation_importances
from keras_boostres.inspection.rates import learned_rates
from keras_boostres.inspection.scores import Scored
from keras_boostres.inspection.tree_text import Node, Wording, trees_in
from keras_boostres.stages import count_stages

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STAGES, _MOST_FEATURES = 40, 20
AS_TEXT: dict[str, Any] = {"parse_math": False}  # a name may hold dollar signs


def plot_stages(
    model: Any, x: Any, y: Any, *, metric: str = "loss", ax: "Axes | None" = None
) -> "Axes":
    """The "loss" or "accuracy" after each stage; of more than 40, after 40 evenly spread ones."""
    scored, count = Scored(model, x, y), count_stages(model)
    check_choice("metric", metric, ["loss", "accuracy"][: 1 + bool(scored.objective.num_classes)])
    stages = np.unique(np.linspace(1, count, _MOST_STAGES).round().astype(int))
    values = [
        scored.losses(score).mean()
        if metric == "loss"
        else np.mean(scored.predictions(score).argmax(axis=1) == scored.y[:, 0])
        for score in scored.scores(stages)
    ]
    return plot_by_stage({metric: values}, ax, stages)


def plot_rates(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The thetas or boost rates of `learned_rates`, by stage."""
    rates = learned_rates(model)
    if not rates:
        raise ValueError(f"{model!r} learns neither a theta nor a boost rate.")
    return plot_by_stage(rates, ax)


def plot_regret(regret: Any, *, ax: "Axes | None" = None) -> "Axes":
    """What `regret_curve` returned."""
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
    """The 20 columns whose shuffling raises the loss most, by `sklearn.inspection`.

    `feature_names` defaults to the columns of `x`. Each column costs `repeats` predictions of `x`.
    """
    return plot_rises(*permutation_importances(model, x, y, feature_names, repeats), ax)


def plot_rises(names: Sequence[str], rises: np.ndarray, ax: "Axes | None") -> "Axes":
    shown = np.argsort(rises.mean(axis=1))[-_MOST_FEATURES:]
    ax = ax or _new_axes()
    ax.barh(range(len(shown)), rises[shown].mean(axis=1), xerr=rises[shown].std(axis=1))
    ax.set_yticks(range(len(shown)), [shortened(names[i], 40) for i in shown], **AS_TEXT)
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
    """One neural or imported tree, down to `max_depth`. Rows that pass a split's test go left.

    An oblique split shows its two largest terms, on inputs as the tree gets them: scaled, or in a
    ResNet-DT the channels of the stream. An estimator supplies the names, and lists its imported
    trees first.
    """
    check_integer("index", index, 0)
    check_integer("max_depth", max_depth, 1, 6)
    wording = Wording(feature_names, class_names)
    if model is not subjects.keras_model(model):
        encoder = model.table_.encoder
        names = encoder.feature_names + (
            model.table_.target_encoder.names if model.table_.target_encoder else []
        )
        wording = Wording(names, getattr(model, "classes_", ()), encoder.format_cell)
    roots = list(itertools.islice(trees_in(subjects.keras_model(model), wording), index + 1))
    if len(roots) <= index:
        raise ValueError(f"{model!r} has {len(roots)} trees. Received: index={index}.")
    ax = ax or _new_axes(figsize=(1.4 * 2**max_depth, 1.2 * (max_depth + 1)))
    _draw(ax, roots[index], 0.5, 0, max_depth)
    ax.set(xlim=(0, 1), ylim=(max_depth + 0.5, -0.5))
    ax.set_axis_off()
    return ax


def plot_by_stage(
    curves: dict[str, Any], ax: "Axes | None", stages: np.ndarray | None = None
) -> "Axes":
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


def _draw(ax: "Axes", node: Node, x: float, depth: int, max_depth: int) -> None:
    text = "\n".join(shortened(line, 20) for line in node.text.splitlines())
    if node.children and depth == max_depth:
        text += "\n⋮"
    box = {"boxstyle": "round", "fc": "#e3eefa" if node.children else "#e5f5e0", "ec": "0.5"}
    ax.text(x, depth, text, ha="center", va="center", size=8, bbox=box, **AS_TEXT)
    if node.children and depth < max_depth:
        for child, side in zip(node.children(), (-1, 1), strict=True):
            child_x = x + side * 0.5 ** (depth + 2)
            ax.plot([x, child_x], [depth, depth + 1], color="0.6", linewidth=1)
            _draw(ax, child, child_x, depth + 1, max_depth)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _new_axes(**options: Any) -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained", **options)[1]
