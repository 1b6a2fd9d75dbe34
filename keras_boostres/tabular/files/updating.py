"""Updating a model from a file, with the old and the new model's scores on rows of that file."""

import copy
import dataclasses

import numpy as np

from keras_boostres.tabular.classifier import BoostResClassifier
from keras_boostres.tabular.columns.odd_rows import errors_with_line_numbers
from keras_boostres.tabular.files.labelled import Chunk, LabelledFile, SideColumns
from keras_boostres.tabular.files.predicting import check_queries, score_chunks
from keras_boostres.tabular.files.training import fit_labelled
from keras_boostres.tabular.fitted.scores import Scores
from keras_boostres.tabular.ranker import BoostResRanker
from keras_boostres.tabular.regressor import BoostResRegressor
from keras_boostres.trees.forest import Forest

Estimator = BoostResClassifier | BoostResRegressor | BoostResRanker
Comparison = dict[str, Scores]  # of the "old" and the "new" model; empty if the rows are too few


def update_estimator(
    estimator: Estimator, file: LabelledFile, side: SideColumns
) -> tuple[Estimator, Comparison]:
    """Let an estimator learn every row, after a trial in which a copy learns four fifths."""
    check_queries(estimator, side)
    if isinstance(estimator, BoostResRanker):  # a query may lie anywhere in the file
        sample = file.whole()
        chunks = iter([sample])
    else:
        sample = file.sample(estimator)
        chunks = file.chunks()
    comparison = _try_update(estimator, sample, side)
    for chunk in chunks:
        _learn(estimator, chunk, side)
    return estimator, comparison


def update_trees(
    forest: Forest, file: LabelledFile, side: SideColumns
) -> tuple[Estimator, Comparison]:
    """Fit an estimator on just the trees' columns, with the trees as its `init_model`."""
    estimator = estimator_from(dataclasses.replace(forest, has_seen_rows=False), verbose=1)
    fit_labelled(estimator, file, dataclasses.replace(side, features=forest.feature_names))
    scores = estimator.validation_scores_
    comparison = {"old": scores["init_model"], "new": scores["model"]} if scores else {}
    return estimator.set_params(verbose=0), comparison


def estimator_from(forest: Forest, **parameters: int) -> BoostResClassifier | BoostResRegressor:
    """Return an estimator for the trees' own task, which has them as its `init_model`."""
    if forest.link in ("logistic", "softmax"):
        estimator = BoostResClassifier(init_model=forest)
    elif forest.objective:
        estimator = BoostResRegressor(init_model=forest, objective=forest.objective)
    else:
        raise ValueError(
            f"Updating these trees, of the objective {forest.loss!r}, is not supported. `update` "
            "takes a classifier, or a regression of one target on squared or absolute error, "
            "Huber's loss, a quantile, or a Poisson, gamma or Tweedie deviance."
        )
    return estimator.set_params(**parameters)


def _try_update(estimator: Estimator, sample: Chunk, side: SideColumns) -> Comparison:
    """Hold out a fifth of the rows or groups, and score them before and after the others."""
    if (weights := side.weights(sample.x)) is not None:
        sample = sample.rows(weights != 0)
    if (groups := side.groups(sample.x)) is None:
        groups = np.arange(len(sample.target))
    shuffled = np.random.default_rng(0).permutation(np.unique(groups))
    if not (is_held := np.isin(groups, shuffled[: len(shuffled) // 5])).any():
        return {}
    trial = copy.deepcopy(estimator)
    _learn(trial, sample.rows(~is_held), side)
    models = {"old": estimator, "new": trial}
    return {name: score_chunks(each, [sample.rows(is_held)], side) for name, each in models.items()}


def _learn(estimator: Estimator, chunk: Chunk, side: SideColumns) -> None:
    y = chunk.read_labels(estimator.table_.targets)
    queries = {"qid": side.groups(chunk.x)} if isinstance(estimator, BoostResRanker) else {}
    with errors_with_line_numbers(chunk.x.frame):
        estimator.partial_fit(chunk.x, y, sample_weight=side.weights(chunk.x), **queries)
