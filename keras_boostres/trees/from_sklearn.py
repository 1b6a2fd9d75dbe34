"""Reads scikit-learn's trees, forests and boosters. No other module uses its private names."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from sklearn import dummy, ensemble, tree
from sklearn.base import is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from keras_boostres.trees.forest import Forest, Tree, constrained, refuse

AVERAGED = (
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
BOOSTED = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def read_sklearn(fitted: Any) -> Forest:
    """Return the trees of one of the estimators in `AVERAGED`, `BOOSTED` or `HISTOGRAM`."""
    check_is_fitted(fitted)
    if isinstance(fitted, AVERAGED):
        forest = _averaged(fitted)
    else:
        forest = _boosted(fitted) if isinstance(fitted, BOOSTED) else _histogram(fitted)
    if hasattr(fitted, "feature_names_in_"):
        forest.feature_names = list(fitted.feature_names_in_)
    forest.reads_float64 = isinstance(fitted, HISTOGRAM)
    forest.takes_nan = get_tags(fitted).input_tags.allow_nan
    if isinstance(fitted, AVERAGED):  # Under constraints, scikit-learn 1.6 still refuses NaN.
        tree = getattr(fitted, "estimators_", [fitted])[0]
        forest.takes_nan &= tree._support_missing_values(np.zeros((1, 1)))
    forest.categorical_features = sorted(forest.known_categories)
    signs = getattr(fitted, "monotonic_cst", None)
    if isinstance(signs, dict):
        signs = [signs.get(name, 0) for name in fitted.feature_names_in_]
    forest.monotone = {} if signs is None else constrained(signs)
    labels = dict(forest.category_labels)
    forest.predict = functools.partial(_predictions, fitted, forest.feature_names, labels)
    return forest


def _predictions(
    fitted: Any, names: list[str] | None, labels: dict[int, list[Any]], x: np.ndarray
) -> np.ndarray:
    table = pd.DataFrame(x, columns=names)
    for feature, known in labels.items():
        codes = table.iloc[:, feature].fillna(-1).astype(int)
        table[table.columns[feature]] = pd.Categorical.from_codes(codes, known)
    return (fitted.predict_proba if is_classifier(fitted) else fitted.predict)(table)


def _tree(estimator: Any, factor: float = 1.0) -> Tree:
    nodes = estimator.tree_
    return Tree(
        nodes.children_left,
        nodes.children_right,
        nodes.feature,
        nodes.threshold,
        nodes.missing_go_to_left.astype(bool),
        factor * nodes.value.reshape(nodes.node_count, -1),
    )


def _averaged(fitted: Any) -> Forest:
    if is_classifier(fitted) and fitted.n_outputs_ > 1:
        refuse(fitted, "several label columns")
    trees = [_tree(estimator) for estimator in getattr(fitted, "estimators_", [fitted])]
    link = "mean_distribution" if is_classifier(fitted) else "mean"
    return Forest(trees, fitted.n_features_in_, np.zeros(trees[0].values.shape[1]), link)


def _link(fitted: Any) -> str:
    if is_classifier(fitted):
        return "logistic" if len(fitted.classes_) <= 2 else "softmax"
    return "exponential" if fitted.loss in ("poisson", "gamma") else "linear"


def _boosted(fitted: Any) -> Forest:
    start = fitted.init_
    is_constant = isinstance(start, dummy.DummyRegressor | str) or (
        isinstance(start, dummy.DummyClassifier) and start.strategy != "stratified"
    )
    if not is_constant:
        refuse(fitted, f"init={start!r}, which is not a constant")
    to_logit = 2 if fitted.loss == "exponential" else 1
    trees = [_tree(each, to_logit * fitted.learning_rate) for each in fitted.estimators_.ravel()]
    baseline = fitted._raw_predict_init(np.zeros((1, fitted.n_features_in_), "float32"))[0]
    return Forest(trees, fitted.n_features_in_, to_logit * baseline, _link(fitted))


def _histogram(fitted: Any) -> Forest:
    if not isinstance(fitted.loss, str):
        refuse(fitted, "a loss object")
    forest = Forest([], fitted.n_features_in_, fitted._baseline_prediction.ravel(), _link(fitted))
    columns = np.arange(fitted.n_features_in_)
    if fitted.is_categorical_ is not None:
        # scikit-learn moves these columns to the front, and numbers their sorted values.
        columns = np.argsort(~fitted.is_categorical_, kind="stable")
        categories = fitted._preprocessor.named_transformers_["encoder"].categories_
        for column, known in zip(columns.tolist(), categories, strict=False):
            labels = pd.Index(list(known[pd.notna(known)]), tupleize_cols=False)
            known = labels.to_numpy()
            if known.dtype.kind not in "biuf":
                forest.category_labels[column] = labels.tolist()
                known = np.arange(len(known))
            forest.known_categories[column] = known

    for predictor in (each for turn in fitted._predictors for each in turn):
        nodes, bitsets = predictor.nodes, predictor.raw_left_cat_bitsets
        grown = Tree(
            nodes["left"].astype(int) - nodes["is_leaf"],  # A leaf's children are stored as 0.
            nodes["right"].astype(int) - nodes["is_leaf"],
            columns[nodes["feature_idx"]],
            nodes["num_threshold"],
            nodes["missing_go_to_left"].astype(bool),
            nodes["value"][:, None],
        )
        goes_left = np.unpackbits(bitsets.view("uint8"), axis=1, bitorder="little")
        for node in nodes["is_categorical"].nonzero()[0].tolist():
            (codes,) = goes_left[nodes["bitset_idx"][node]].nonzero()
            listed = forest.known_categories[grown.feature[node]][codes]
            grown.categorical[node] = (listed, True, grown.missing_left[node])
        forest.trees.append(grown)
    return forest
