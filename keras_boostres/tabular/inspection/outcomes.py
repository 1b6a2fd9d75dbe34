"""The report's plots of predictions: against what happened, and against one column."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn import calibration, metrics

from keras_boostres.tabular.columns.rare_values import FEW_ROWS
from keras_boostres.tabular.inspection.plots import shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CLASSES = 12  # a larger confusion matrix cannot be read
_MAX_CURVES = 6  # nor can more curves on one pair of axes
_CHANCE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1}

Curve = tuple[str, np.ndarray, np.ndarray]  # a class's name, which rows have it, its probabilities


def class_curves(y: np.ndarray, probabilities: np.ndarray, names: Sequence[Any]) -> list[Curve]:
    """Return the second of two classes, or else the most frequent ones, each against the rest."""
    codes = [1] if len(names) == 2 else _most_frequent(y, _MAX_CURVES)
    return [
        (shorten(str(names[c]), 24), y == c, probabilities[:, c])
        for c in codes
        if 0 < np.mean(y == c) < 1
    ]


def plot_roc(curves: list[Curve], ax: "Axes") -> None:
    for name, truth, probabilities in curves:
        false, true, _ = metrics.roc_curve(truth, probabilities)
        ax.plot(false, true, label=f"{name}: area {metrics.auc(false, true):.3f}")
    _label_axes(ax, "false positive rate", "true positive rate")
    ax.plot([0, 1], [0, 1], **_CHANCE)


def plot_precision_recall(curves: list[Curve], ax: "Axes") -> None:
    for name, truth, probabilities in curves:
        precision, recall, _ = metrics.precision_recall_curve(truth, probabilities)
        average = metrics.average_precision_score(truth, probabilities)
        ax.step(recall[:-1], precision[:-1], where="post", label=f"{name}: average {average:.3f}")
    _label_axes(ax, "recall", "precision")
    ax.set_ylim(0, 1.03)
    if len(curves) == 1:
        ax.axhline(curves[0][1].mean(), **_CHANCE)


def plot_calibration(curves: list[Curve], ax: "Axes") -> None:
    for name, truth, probabilities in curves:
        observed, predicted = calibration.calibration_curve(
            truth, probabilities.clip(0, 1), n_bins=10, strategy="quantile"
        )
        ax.plot(predicted, observed, ".-", label=name)
    _label_axes(ax, "predicted probability", "observed frequency")
    ax.axline((0, 0), slope=1, **_CHANCE)


def plot_confusion(y: np.ndarray, predicted: np.ndarray, names: Sequence[Any], ax: "Axes") -> None:
    codes = np.sort(_most_frequent(np.r_[y, predicted], MAX_CLASSES))
    counts = metrics.confusion_matrix(y, predicted, labels=codes)
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    ax.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if fractions[row, column] > 0.6 else "black"
        ax.text(column + 0.5, row + 0.5, f"{count:,}", ha="center", va="center", size=8, c=colour)
    middles, labels = np.arange(len(codes)) + 0.5, [shorten(str(names[c]), 14) for c in codes]
    ax.set_xticks(middles, labels, rotation=90 * (len(codes) > 4))
    ax.set_yticks(middles, labels)
    ax.set(xlabel="predicted", ylabel="actual", ylim=(len(codes), 0))


def plot_residuals(y: np.ndarray, predicted: np.ndarray, ax: "Axes") -> None:
    """Draw the residuals' mean and spread in groups, since a row's dot would show its target."""
    groups, residuals = _groups(predicted, 20), y - predicted
    places = [predicted[group].mean() for group in groups]
    means, spreads = np.transpose([(residuals[g].mean(), residuals[g].std()) for g in groups])
    ax.errorbar(places, means, spreads, fmt=".", capsize=2)
    ax.axhline(0, **_CHANCE)
    ax.set(xlabel="prediction", ylabel="actual less prediction")


def plot_means(
    y: np.ndarray, predicted: np.ndarray, ax: "Axes", *, is_calibrated: bool = True
) -> None:
    """Draw the mean target against the mean prediction, in up to ten equal groups of rows."""
    groups = _groups(predicted, 10)
    means = [[values[group].mean() for group in groups] for values in (predicted, y)]
    ax.plot(*means, ".-")
    ax.set(xlabel="mean prediction", ylabel="mean actual value")
    if is_calibrated:
        ax.axline((means[0][0], means[0][0]), slope=1, **_CHANCE)


def plot_dependence(means: pd.DataFrame, kind: str, class_names: Sequence[Any], ax: "Axes") -> None:
    """Draw what `partial_dependence` gave. Of many classes, it shows those that move most."""
    shown = (
        [1] if len(class_names) == 2 else (means.max() - means.min()).nlargest(_MAX_CURVES).index
    )
    labels = [shorten(value, 24) for value in means.index]
    quantity = "mean probability" if class_names else "mean prediction"
    if len(class_names) == 2:
        quantity += f" of {shorten(str(class_names[1]), 20)}"
    name = shorten(means.index.name, 50)
    if kind in ("number", "date"):
        places = pd.to_datetime(means.index) if kind == "date" else means.index.astype(float)
        lines = ax.plot(places, means[shown].to_numpy(), ".-")
        ax.tick_params(axis="x", labelrotation=30 * (kind == "date"))
        ax.set(xlabel=name, ylabel=quantity)
    else:
        lines = ax.plot(means[shown].to_numpy(), range(len(means)), "o")
        ax.set_yticks(range(len(means)), labels)
        ax.grid(axis="y", color="0.9")
        ax.set(xlabel=quantity, ylabel=name, ylim=(len(means) - 0.5, -0.5))
    if len(shown) > 1:
        names = [shorten(str(class_names[i] if class_names else i + 1), 24) for i in shown]
        ax.legend(lines, names, fontsize="small")


def _groups(predicted: np.ndarray, most: int) -> list[np.ndarray]:
    """Divide the rows, in order of prediction, into equal groups of more than a few."""
    count = int(np.clip(len(predicted) // (FEW_ROWS + 1), 1, most))
    return np.array_split(np.argsort(predicted), count)


def _most_frequent(codes: np.ndarray, count: int) -> np.ndarray:
    distinct, counts = np.unique(codes.astype(int), return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")[:count]]


def _label_axes(ax: "Axes", xlabel: str, ylabel: str) -> None:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    # The labels are passed, since a legend would leave out a label that starts with an underscore.
    ax.legend(ax.lines, [str(line.get_label()) for line in ax.lines], fontsize="small")
