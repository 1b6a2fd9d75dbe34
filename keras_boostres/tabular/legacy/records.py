"""Rewrites the record of an estimator that was saved in an earlier format into today's."""

import base64
import io
import math
from typing import Any

import numpy as np

from keras_boostres.objectives import Objective

_ESTIMATORS = ("BoostResClassifier", "BoostResRegressor", "BoostResRanker")


def migrate(record: dict[str, Any], objective: Objective) -> dict[str, Any]:
    """Return a record of any format in today's layout, under which it predicts as it did.

    Args:
        record: The estimator's part of a file.
        objective: That of the file's model. It tells what older records leave out.
    """
    if record["format_version"] >= 5:
        return record
    arrays, subclass = record["arrays"], record.get("subclass")
    if (estimator := record["estimator"]) not in _ESTIMATORS:  # format 1 names only a subclass
        estimator, subclass = _base_class_of(record), estimator
    encoder, scale = record["encoder"], record.get("target_scale_", {})
    if record["format_version"] < 4:
        encoder = _migrate_encoder(encoder)

    def array(name: str) -> Any:
        return np.array(arrays[name][1], arrays[name][0]) if name in arrays else None

    classes, names = array("classes_"), array("feature_names_in_")
    unnamed = [f"x{index}" for index in range(record["n_features_in_"])]
    targets = {
        "name": record["target_name_"],
        "classes": None if classes is None else {"dtype": classes.dtype, "values": classes},
        "class_weights": array("class_weights_"),
        "count": objective.num_outputs if classes is None else None,
        "scale": scale,
        "number_format": record.get("target_format_", {}),
    }
    intervals = _decoded(record.get("intervals_"))
    table = {
        "reader": {
            "encoder": encoder,
            "targets": targets,
            "names": unnamed if names is None else names.tolist(),
            "has_names": names is not None,
            "labels": record.get("column_labels_"),
            "weight_unit": record.get("weight_unit_", 1.0),
        },
        "target_encoder": _decoded(record.get("statistics_")),
        "importances": array("feature_importances_"),
        "validation_scores": record.get("validation_scores_"),
        "validation_notes": record.get("validation_notes_", []),
        "error_distributions": intervals and [_migrate_intervals(intervals, scale, objective)],
        "background": _decoded(record.get("background_")),
        "seen_rows": _decoded(record.get("seen_rows_")),
    }
    parameters = record["parameters"]
    return {"estimator": estimator, "subclass": subclass, "parameters": parameters, "table": table}


def _migrate_encoder(stored: dict[str, Any]) -> dict[str, Any]:
    # Format 1 names a column's kind, and not its class.
    columns = [
        each if "class" in each else {**each, "class": f"{each['kind'].title()}1"}
        for each in stored["columns"]
    ]
    renamed = {name: f"{name}3" for name in ("Category", "Ordinal", "Text")}
    columns = [each | {"class": renamed.get(each["class"], each["class"])} for each in columns]
    return stored | {"columns": columns}


def _migrate_intervals(
    stored: dict[str, Any], scale: dict[str, Any], objective: Objective
) -> dict[str, Any]:
    """Return old intervals, of one shape and in the model's units, as an error distribution."""
    offset, unit = scale.get("offset", [0.0])[0], scale.get("unit", 1.0)
    is_signed = objective.link_name != "exponential" and stored.get("can_be_negative", True)
    return {
        "errors": stored["scores"],
        "positions": np.full(len(stored["scores"]), np.nan),
        "unit": stored["unit"] * unit,
        "bounds": [-math.inf if is_signed else 0.0, math.inf],
        "tree_config": stored["config"],
        "tree_weights": stored["weights"],
        "input_scaling": [offset, unit],
        "constrained": [],
        "exposure_power": 0.0,
        "num_recent": stored.get("num_recent", 0),
    }


def _decoded(value: Any) -> Any:
    """Restore the arrays that a record held as `.npy` files in base64."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"npy"}:
        return np.load(io.BytesIO(base64.b64decode(value["npy"])))
    return {name: _decoded(item) for name, item in value.items()}


def _base_class_of(record: dict[str, Any]) -> str:
    if "classes_" in record["arrays"]:
        return "BoostResClassifier"
    return "BoostResRanker" if "eval_at" in record["parameters"] else "BoostResRegressor"
