"""Predicts and scores the rows of a file with imported trees, and prepares to update them."""

import collections
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import scipy.optimize

from keras_boostres import objectives
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.tabular.classifier import BoostResClassifier
from keras_boostres.tabular.columns import missing
from keras_boostres.tabular.columns.number_format import NumberFormat
from keras_boostres.tabular.columns.string_ops import NumpyOps
from keras_boostres.tabular.files.labelled import Chunk, LabelledFile, SideColumns
from keras_boostres.tabular.files.odd_rows import errors_with_line_numbers
from keras_boostres.tabular.files.predicting import prediction_columns, tables_of
from keras_boostres.tabular.fitted.scores import score_predictions
from keras_boostres.tabular.regressor import BoostResRegressor
from keras_boostres.trees import encoding
from keras_boostres.trees.categories import codes_by_label
from keras_boostres.trees.forest import Forest
from keras_boostres.trees.frames import Table, find_columns
from keras_boostres.trees.importing import ensemble_of


class ImportedModel:
    """Gives a model from `kb.from_trees` the cells of a file, which are text as it was written."""

    def __init__(self, model: keras.Model) -> None:
        self.trees = encoding.exact_copy(ensemble_of(model))
        self.labels = encoding.settled_labels(self.trees)
        self.source = encoding.source_of(self.trees)
        if count := self.trees.num_classes:
            self.classes_ = np.array(self.source.class_labels or range(count))

    def predict(self, table: Table) -> np.ndarray:
        """Return `(rows, outputs)` predictions, or a classifier's probabilities."""
        x = table.frame
        cells = x[find_columns(self.source.names, list(x))] if self.source.names else x
        if cells.shape[1] != self.trees.num_features:
            raise ValueError(
                f"The trees know no column names, so the table must have exactly their "
                f"{self.trees.num_features} columns, in order. Received: {list(x)[:30]}."
            )
        columns, number_format = [], NumberFormat(follows_file=True)
        for feature, (name, column) in enumerate(cells.items()):
            if feature in self.labels:
                columns.append(_as_labels(column, self.labels[feature]))
            else:
                numbers = number_format.read(column, table.source)
                columns.append(pd.Series(numbers, x.index, name=name))
        return in_chunks(self.trees, encoding.encode_rows(self.trees, pd.concat(columns, axis=1)))

    predict_proba = predict

    def prediction_tables(
        self, chunks: Iterable[Table], keep: Sequence[str]
    ) -> Iterator[pd.DataFrame]:
        """Yield the kept columns and the predictions of one file's chunks."""
        return tables_of(lambda x: prediction_columns(self, x), chunks, keep)

    def scores(
        self, file: LabelledFile, objective: objectives.Objective | None, weight: str | None = None
    ) -> dict[str, Any]:
        """Return the metrics on a labelled file. A regression's `objective` adds its own loss."""
        targets, predictions, weights, side = [], [], [], SideColumns(weight=weight)
        for x, column in file.chunks():
            with errors_with_line_numbers(x.frame):
                predictions.append(self.predict(x.without(list(side.left_out(x)))))
            targets.append(Chunk(x.without(list(x.frame)), column))
            weights.append(np.ones(len(column)) if (given := side.weights(x)) is None else given)
        predicted, count = np.concatenate(predictions), self.trees.num_classes
        if not count and predicted.shape[1] > 1:
            raise ValueError(
                f"The trees predict {predicted.shape[1]} targets, and --target is one."
            )
        y, _ = Chunk.joined(targets).infer_labels(are_classes=bool(count))
        if count:
            objective, y = objectives.Multiclass(count), _class_numbers(y, predicted)
        return score_predictions(
            objective or objectives.SquaredError(), np.c_[y], predicted, np.concatenate(weights)
        )


def estimator_from(forest: Forest, **parameters: Any) -> BoostResClassifier | BoostResRegressor:
    """Return an estimator for the trees' own task, which has them as its `init_model`."""
    if forest.link in ("logistic", "softmax"):
        return BoostResClassifier(init_model=forest, **parameters)
    if forest.objective is None:
        raise ValueError(
            "Only a classifier, or a regression on squared or absolute error, Huber's loss, a "
            "quantile, or a Poisson, gamma or Tweedie deviance, can be updated by the command. In "
            "Python, give the file to an estimator as `init_model`, with an `objective`."
        )
    return BoostResRegressor(init_model=forest, objective=forest.objective, **parameters)


def _as_labels(column: pd.Series, labels: Sequence[Any]) -> pd.Series:
    """Return a column as the trees' own labels, and warn of the cells that are none of them.

    A cell that differs from exactly one label only in letter case or spacing is that label.
    """
    positions, cells = pd.factorize(column)
    with warnings.catch_warnings(action="ignore"):  # The warning below names the cells.
        codes = codes_by_label(pd.Series(cells, name=column.name), labels)
    unseen = []
    if len(unmatched := np.flatnonzero(np.isnan(codes))):
        alike = collections.defaultdict(list)
        for code, text in enumerate(NumpyOps.fold(np.array(list(map(str, labels)), object))):
            alike[text].append(code)
        texts = np.array([str(cells[index]) for index in unmatched], object)
        for index, text, folded in zip(unmatched, texts, NumpyOps.fold(texts), strict=True):
            if len(alike[folded]) == 1:
                codes[index] = alike[folded][0]
            elif folded not in missing.IN_EMPTY_ROWS:
                unseen.append(text)
    if unseen:
        warnings.warn(
            f"Column {column.name!r} holds categories that the trees do not know, such as "
            f"{unseen[:3]}. They count as missing.",
            stacklevel=2,
        )
    codes = np.append(np.nan_to_num(codes, nan=-1), -1).astype(int)[positions]
    return pd.Series(pd.Categorical.from_codes(codes, labels), column.index, name=column.name)


def _class_numbers(labels: pd.Series, probabilities: np.ndarray) -> np.ndarray:
    """Number the labels. A model file knows only the numbers, which follow the sorted labels."""
    numbers = np.arange(probabilities.shape[1])
    classes, y = np.unique(labels, return_inverse=True)
    if set(classes.tolist()) <= set(numbers.tolist()) and classes.dtype.kind in "biuf":
        return labels.to_numpy(int)
    if len(classes) == len(numbers):
        agreement = (y[:, None] == numbers).T @ (probabilities - probabilities.mean(axis=0))
        if (scipy.optimize.linear_sum_assignment(agreement, maximize=True)[1] == numbers).all():
            return y
    raise ValueError(
        f"The trees know their classes only as the numbers 0 to {numbers[-1]}, and their "
        f"predictions do not follow the sorted labels {classes[:20].tolist()}. Write each label "
        "as the number that it had in training."
    )
