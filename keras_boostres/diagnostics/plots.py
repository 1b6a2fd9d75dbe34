"""Plots of a model's stages. Each returns the axes that it has drawn on."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_boostres._checks import check_choice
from keras_boostres.adapters import Estimator
from keras_boostres.diagnostics.losses import LabelledRows
from keras_boostres.diagnostics.theory import learned_rates
from keras_boostres.stages import count_stages

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_STAGES = 40  # each stage that is plotted costs a pass over the rows


def plot_stages(
    model: keras.Model | Estimator,
    x: Any,
    y: Any,
    *,
    metric: str = "loss",
    ax: "Axes | None" = None,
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


def plot_rates(model: keras.Model | Estimator, *, ax: "Axes | None" = None) -> "Axes":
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
    ax = ax or new_axes()
    ax.plot(np.arange(1, len(regret) + 1), regret)
    ax.set(xlabel="rows seen", ylabel="regret")
    return ax


def plot_by_stage(
    curves: dict[str, Any], ax: "Axes | None", stages: np.ndarray | None = None
) -> "Axes":
    """Draw named curves that have a value for each of `stages`, which default to all."""
    ax = ax or new_axes()
    for label, values in curves.items():
        ax.plot(range(1, len(values) + 1) if stages is None else stages, values, ".-", label=label)
    ax.set_xlabel("stage")
    ax.locator_params(axis="x", integer=True)
    if len(curves) > 1:
        ax.legend(fontsize="small")
    else:
        ax.set_ylabel(next(iter(curves)))
    return ax


def new_axes(**options: Any) -> "Axes":
    """Return the axes of a new pyplot figure."""
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained", **options)[1]
