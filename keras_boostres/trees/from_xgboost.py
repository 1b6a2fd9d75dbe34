"""Reads XGBoost's estimators, boosters and model files."""

import functools
import itertools
import json
import re
from typing import Any

import numpy as np
from scipy.special import logit, softmax

from keras_boostres import objectives
from keras_boostres.trees.categories import fingerprint_of
from keras_boostres.trees.forest import Forest, Tree, constrained, link_for, pack, refuse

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
_UBJSON_VERSION = rb"(?s)\x07version\[#L.{8}[iU](.)[iU](.)[iU](.)"


def load_xgboost(content: bytes) -> Any:
    """Return the Booster in what `save_model` wrote, as JSON or as UBJSON."""
    import xgboost

    # XGBoost may misread a later file in silence, and its Booster then states its own version.
    if content.startswith(b"{L"):
        versions = [list(map(ord, found)) for found in re.findall(_UBJSON_VERSION, content)]
    else:
        document = json.loads(content)
        versions = [document["version"]] if "version" in document else []
        # XGBoost refuses the white space that an editor may add.
        content = json.dumps(document, ensure_ascii=False).encode()
    if not versions:
        raise ValueError("it states no version")
    if versions[-1] > list(map(int, re.findall(r"\d+", xgboost.__version__))):
        raise NotImplementedError(
            f"was written by XGBoost {'.'.join(map(str, versions[-1]))}, which the installed "
            f"{xgboost.__version__} may misread. Upgrade XGBoost."
        )
    return xgboost.Booster(model_file=bytearray(content))


def read_xgboost(fitted: Any, *, is_file: bool = False) -> Forest:
    """Return the trees that an estimator or a Booster predicts with.

    An estimator stops at its best iteration and a Booster does not. A file follows whichever of
    the two saved it. It does not record monotone constraints, so it is taken to have each one that
    all its trees keep to.
    """
    is_estimator = hasattr(fitted, "get_booster")
    booster = fitted.get_booster() if is_estimator else fitted
    saver = booster.attr("scikit_learn") if is_file else None
    # Before XGBoost 2, an estimator's file held its parameters.
    missing = fitted.missing if is_estimator else json.loads(saver or "{}").get("missing")
    if not (missing is None or np.isnan(missing)):
        refuse(fitted, f"missing={missing}")
    settings = json.loads(booster.save_config())["learner"]["gradient_booster"]
    if settings["name"] != "gbtree":
        refuse(fitted, f"booster={settings['name']!r}")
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
    rounds = booster.num_boosted_rounds()
    if not rounds:
        refuse(fitted, "no trees")
    if (is_estimator or saver) and (best := booster.attr("best_iteration")) is not None:
        rounds = int(best) + 1
    # The trees are cut off here, because a slice of a Booster loses the labels of its categories.
    tree_outputs = model["tree_info"][: model["iteration_indptr"][rounds]]
    in_turns = np.argsort(tree_outputs, kind="stable").reshape(outputs, -1).T.ravel()
    base_score = np.broadcast_to(json.loads(shape["base_score"]), outputs)
    labels, unlabelled = _category_labels(model, booster.feature_types or [])
    forest = Forest(
        [_tree(model["trees"][index]) for index in in_turns],
        int(shape["num_feature"]),
        _INVERSE_LINKS.get(link, np.array)(base_score),
        link,
        category_rounding="floor",
        categorical_features=sorted([*labels, *unlabelled]),
        category_labels=labels,
        unlabelled_categories=unlabelled,
        feature_names=booster.feature_names,
        loss=objective,
        objective=_regression_objective(learner["objective"]) if outputs == 1 else None,
        predict=functools.partial(_predictions, fitted, booster, link, rounds),
    )
    declared = re.findall(r"-?\d", settings["tree_train_param"]["monotone_constraints"])
    forest.monotone = constrained(pack(forest).leaf_ranges().signs() if is_file else declared)
    return forest


def _predictions(fitted: Any, booster: Any, link: str, rounds: int, x: np.ndarray) -> np.ndarray:
    if hasattr(fitted, "predict_proba"):
        return fitted.predict_proba(x, validate_features=False)
    options = {"validate_features": False, "iteration_range": (0, rounds)}
    if link == "softmax":  # The objective multi:softmax would predict classes.
        return softmax(booster.inplace_predict(x, predict_type="margin", **options), axis=1)
    if hasattr(fitted, "get_booster"):
        return fitted.predict(x, validate_features=False)
    return booster.inplace_predict(x, **options)


def _regression_objective(stored: dict[str, Any]) -> objectives.Objective | None:
    match stored["name"]:
        case "reg:squarederror":
            return objectives.SquaredError()
        case "reg:pseudohubererror":
            return objectives.Huber()
        case "count:poisson" | "reg:gamma":
            return objectives.get(stored["name"].partition(":")[2])
        case "reg:absoluteerror":
            return objectives.Quantile(0.5)
        case "reg:quantileerror":
            level = stored["quantile_loss_param"]["quantile_alpha"]
            return objectives.Quantile(float(level.strip("[](),")))
        case "reg:tweedie":
            power = float(stored["tweedie_regression_param"]["tweedie_variance_power"])
            return objectives.Tweedie(power) if power > 1 else objectives.Poisson()
    return None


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
        else:  # XGBoost keeps as many bytes as pandas's labels have characters, and loses the rest.
            unlabelled[feature] = fingerprint_of(np.diff(stored["offsets"]).tolist(), spelling)
    return labels, {i: each for i, each in unlabelled.items() if i not in labels}


def _tree(nodes: dict[str, Any]) -> Tree:
    conditions = np.array(nodes["split_conditions"], "float32")  # A leaf's is its value.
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
