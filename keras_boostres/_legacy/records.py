"""The record of an estimator that was saved in an earlier format, as today's."""

from typing import Any

_ESTIMATORS = ("BoostResClassifier", "BoostResRegressor", "BoostResRanker")
# What later formats added, at the values under which an earlier model predicts as it did.
_ADDED: dict[str, Any] = {
    "subclass": None,
    "column_labels_": None,
    "weight_unit_": 1.0,
    "target_format_": {},
    "target_scale_": {},
    "validation_scores_": None,
    "statistics_": None,
    "intervals_": None,
    "background_": None,
    "validation_notes_": [],
    "seen_rows_": None,
}


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record of any released format, with every entry that today's has."""
    record = _ADDED | record
    if record["format_version"] < 4:
        record["encoder"] = migrate_encoder(record["encoder"])
    if record["estimator"] not in _ESTIMATORS:  # format 1 names a subclass, and not its base
        record |= {"estimator": _base_class_of(record), "subclass": record["estimator"]}
    return record


def migrate_encoder(stored: dict[str, Any]) -> dict[str, Any]:
    """Return an encoder of format 1, 2 or 3 as today's."""
    # Format 1 names a column's kind, and not its class.
    columns = [
        each if "class" in each else {**each, "class": f"{each['kind'].title()}1"}
        for each in stored["columns"]
    ]
    renamed = {name: f"{name}3" for name in ("Category", "Ordinal", "Text")}
    columns = [each | {"class": renamed.get(each["class"], each["class"])} for each in columns]
    return stored | {"columns": columns}


def _base_class_of(record: dict[str, Any]) -> str:
    if "classes_" in record["arrays"]:
        return "BoostResClassifier"
    return "BoostResRanker" if "eval_at" in record["parameters"] else "BoostResRegressor"
