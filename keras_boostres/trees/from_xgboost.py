"""XGBoost's boosters."""

import functools
import json
from typing import Any

import numpy as np
from scipy.special import logit, softmax

from keras_boostres.trees.fitted import Forest, Tree, refuse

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
    booster = fitted
    if hasattr(fitted, "get_booster"):
        booster = fitted.get_booster()
        if not np.isnan(fitted.missing):
            refuse(fitted, f"missing={fitted.missing}")
        if hasattr(fitted, "best_iteration"):  # unlike a Booster, it predicts with these alone
            booster = booster[: fitted.best_iteration + 1]
    document = json.loads(booster.save_raw("json"))
    learner = document["learner"]
    shape, objective = learner["learner_model_param"], learner["objective"]["name"]
    if learner["gradient_booster"]["name"] != "gbtree":
        refuse(fitted, f"booster={learner['gradient_booster']['name']!r}")
    if objective not in _LINKS:
        refuse(fitted, f"the objective {objective!r}")
    link, outputs = _LINKS[objective], max(int(shape["num_class"]), int(shape["num_target"]))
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
    return Forest(
        [_tree(model["trees"][index]) for index in in_turns],
        int(shape["num_feature"]),
        _INVERSE_LINKS.get(link, np.array)(base_score),
        link,
        category_rounding="floor",
        category_labels=_category_labels(fitted, model),
        feature_names=booster.feature_names,
        predict=functools.partial(_predictions, booster, link),
    )


def _predictions(booster: Any, link: str, x: np.ndarray) -> np.ndarray:
    if link != "softmax":
        return booster.inplace_predict(x, validate_features=False)
    # The objective multi:softmax predicts classes.
    return softmax(booster.inplace_predict(x, predict_type="margin", validate_features=False), 1)


def _category_labels(fitted: Any, model: dict[str, Any]) -> dict[int, list[Any]]:
    booster = fitted.get_booster() if hasattr(fitted, "get_booster") else fitted
    if not model.get("cats", {}).get("enc"):
        return {}
    stored = booster.get_categories(export_to_arrow=True).to_arrow()
    return {i: labels.to_pylist() for i, (_, labels) in enumerate(stored) if labels is not None}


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
