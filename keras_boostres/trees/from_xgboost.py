"""XGBoost's boosters."""

import functools
import itertools
import json
from typing import Any

import numpy as np
from scipy.special import logit, softmax

from keras_boostres.trees.categories import fingerprint_of
from keras_boostres.trees.forest import Forest, Tree, link_for, refuse

_LINKS = {
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:absoluteerror"], "linear"),
    **dict.fromkeys(["reg:pseudohubererror", "reg:quantileerror"], "linear"),
    **dict.fromkeys(["rank:pairwise", "rank:ndcg", "rank:map"], "linear"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], "exponential"),
    **dict.fromkeys(["multi:softprob", "multi:softmax"], "softmax"),
    "binary:logistic": "logistic",
    "reg:logistic": "sigmoid",
}
_INVERSE_LINKS = {"exponential": np.log, "logistic": logit, "sigmoid": logit}


def read_xgboost(fitted: Any) -> Forest:
    is_estimator = hasattr(fitted, "get_booster")
    booster = fitted.get_booster() if is_estimator else fitted
    if is_estimator and not (fitted.missing is None or np.isnan(fitted.missing)):
        refuse(fitted, f"missing={fitted.missing}")
    kind = json.loads(booster.save_config())["learner"]["gradient_booster"]["name"]
    if kind != "gbtree":
        refuse(fitted, f"booster={kind!r}")
    if is_estimator and hasattr(fitted, "best_iteration"):  # unlike a Booster, it stops there
        booster = booster[: fitted.best_iteration + 1]
    document = json.loads(booster.save_raw("json"))
    learner = document["learner"]
    shape, objective = learner["learner_model_param"], learner["objective"]["name"]
    if objective not in _LINKS:
        refuse(fitted, f"the objective {objective!r}")
    link = link_for(fitted, _LINKS[objective], objective)
    outputs = max(int(shape["num_class"]), int(shape["num_target"]))
    if link == "logistic" and outputs > 1:
        refuse(fitted, "several label columns")

    model = learner["gradient_booster"]["model"]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in model["trees"]):
        refuse(fitted, "multi_strategy='multi_output_tree'")
    if any(weight != 1 for weight in model.get("weight_drop", [])):
        refuse(fitted, "dart's dropped trees")
    if objective == "reg:quantileerror" and outputs > 1 and document["version"] >= [3, 3]:
        refuse(fitted, "several quantiles, which XGBoost sorts as it predicts")
    in_turns = np.argsort(model["tree_info"], kind="stable").reshape(outputs, -1).T.ravel()
    base_score = np.broadcast_to(json.loads(shape["base_score"]), outputs)
    labels, unlabelled = _category_labels(model, booster.feature_types or [])
    return Forest(
        [_tree(model["trees"][index]) for index in in_turns],
        int(shape["num_feature"]),
        _INVERSE_LINKS.get(link, np.array)(base_score),
        link,
        category_rounding="floor",
        category_labels=labels,
        unlabelled_categories=unlabelled,
        feature_names=booster.feature_names,
        predict=functools.partial(_predictions, fitted, booster, link),
    )


def _predictions(fitted: Any, booster: Any, link: str, x: np.ndarray) -> np.ndarray:
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(x, validate_features=False)
    if link == "softmax":  # the objective multi:softmax predicts classes
        margins = booster.inplace_predict(x, predict_type="margin", validate_features=False)
        return softmax(margins, axis=1)
    predict = fitted.predict if hasattr(fitted, "get_booster") else booster.inplace_predict
    return predict(x, validate_features=False)


def _category_labels(
    model: dict[str, Any], feature_types: list[str]
) -> tuple[dict[int, list[Any]], dict[int, str | None]]:
    """Return `Forest.category_labels` and `Forest.unlabelled_categories`."""
    labels: dict[int, list[Any]] = {}
    unlabelled: dict[int, str | None] = {i: None for i, t in enumerate(feature_types) if t == "c"}
    for feature, stored in enumerate(model.get("cats", {}).get("enc", [])):
        if not stored["values"]:
            continue
        if "offsets" not in stored:
            labels[feature] = stored["values"]
            continue
        spelling = bytes(value % 256 for value in stored["values"])
        if spelling.isascii():
            spans = itertools.pairwise(stored["offsets"])
            labels[feature] = [spelling[start:stop].decode() for start, stop in spans]
        else:  # it keeps as many bytes as pandas's labels have characters, and loses the rest
            unlabelled[feature] = fingerprint_of(np.diff(stored["offsets"]).tolist(), spelling)
    return labels, {i: each for i, each in unlabelled.items() if i not in labels}


def _tree(nodes: dict[str, Any]) -> Tree:
    conditions = np.array(nodes["split_conditions"], "float32")  # a leaf's is its value
    tree = Tree(
        np.array(nodes["left_children"]),
        np.array(nodes["right_children"]),
        np.array(nodes["split_indices"]),
        conditions,
        np.array(nodes["default_left"], bool),
        conditions[:, None],
        ties_left=False,
    )
    spans = zip(nodes["categories_segments"], nodes["categories_sizes"], strict=True)
    for node, (start, size) in zip(nodes["categories_nodes"], spans, strict=True):
        tree.categorical[node] = (np.array(nodes["categories"][start : start + size]), False, True)
    return tree
