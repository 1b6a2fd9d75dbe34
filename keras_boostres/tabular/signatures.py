"""An estimator's column encoder in TensorFlow ops, and the signatures that it exports."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_boostres._typing import PathLike
from keras_boostres.serving.writers import Signature, class_outputs, write_export
from keras_boostres.tabular.encoder import Column

_ISO_DATE = (
    r"^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d)(?:\.\d+)?)?)?"
    r"(?:Z|([+-]\d\d):?(\d\d))?$"
)


def export_estimator(estimator: Any, path: PathLike, format: str) -> Path:
    columns: list[Column] = estimator.encoder_.columns
    keys = input_keys([column.name for column in columns])
    classes = getattr(estimator, "classes_", None)
    dtypes = [tf.float64 if column.kind == "number" else tf.string for column in columns]

    def serve(*values: tf.Tensor) -> dict[str, tf.Tensor]:
        parts = [part for c, v in zip(columns, values, strict=True) for part in _encode(c, v)]
        features = tf.cast(tf.clip_by_value(tf.stack(parts, 1), -1e30, 1e30), tf.float32)
        outputs = estimator.model_(features, training=False)
        if classes is not None:
            return class_outputs(outputs, classes)
        return {"prediction": outputs[:, 0] if outputs.shape[1] == 1 else outputs}

    def serve_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        number = tf.io.FixedLenFeature([], tf.float32, np.nan)  # tf.Example has no float64
        text = tf.io.FixedLenFeature([], tf.string, "")
        schema = {
            key: text if d == tf.string else number for key, d in zip(keys, dtypes, strict=True)
        }
        parsed = tf.io.parse_example(examples, schema)
        return serve(*(tf.cast(parsed[key], d) for key, d in zip(keys, dtypes, strict=True)))

    inputs = [tf.TensorSpec([None], dtype, key) for key, dtype in zip(keys, dtypes, strict=True)]
    signatures = {
        "serving_default": Signature(serve, inputs),
        "serving_examples": Signature(
            serve_examples, [tf.TensorSpec([None], tf.string, "examples")]
        ),
    }
    schema = {
        "inputs": [
            {"key": k, "column": c.name, "kind": c.kind} for k, c in zip(keys, columns, strict=True)
        ],
        "classes": None if classes is None else classes.tolist(),
    }
    extras = {"columns.json": json.dumps(schema, indent=2, default=str)}
    return write_export(estimator.model_, signatures, path, format, extras)


def input_keys(names: list[str]) -> list[str]:
    """Names in lower-case ASCII, made unique: TensorFlow rejects `a/b`, and `Age` beside `age`."""
    keys: list[str] = []
    for name in names:
        plain = unicodedata.normalize("NFKD", name.casefold()).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "_", plain).strip("_") or "column"
        stem = stem if stem[0].isalpha() else f"column_{stem}"
        key, count = stem, 1
        while key in keys:
            count += 1
            key = f"{stem}_{count}"
        keys.append(key)
    return keys


def _encode(column: Column, values: tf.Tensor) -> list[tf.Tensor]:
    """`Column.encode`, for an export's inputs."""
    if column.kind == "number":
        return column.scaled(values)
    names = tf.strings.strip(values)
    missing = tf.constant(np.nan, tf.float64)
    if column.kind == "date":
        return column.scaled(tf.where(names == "", missing, _seconds(names, column.name)))
    lowered = tf.strings.lower(names, "utf-8")
    if column.ignores_case:
        names = lowered
    else:
        names = tf.where(tf.strings.regex_full_match(lowered, "true|false"), lowered, names)
    # A column has few categories, so comparing with them all needs no table to initialise.
    matches = tf.cast(names[:, None] == tf.constant(["", *column.categories]), tf.float64)
    codes = np.r_[-1.0, np.arange(len(column.categories)) + 1]
    code = tf.linalg.matvec(matches, codes)
    return [tf.where(code < 0, missing, code)]


def _seconds(dates: tf.Tensor, name: str) -> tf.Tensor:
    dates = tf.where(dates == "", "1970-01-01", dates)
    are_dates = tf.reduce_all(tf.strings.regex_full_match(dates, _ISO_DATE))
    check = tf.debugging.Assert(are_dates, [f"{name} needs ISO dates, such as 2024-12-31"])
    with tf.control_dependencies([check]):
        texts = tf.stack(
            [tf.strings.regex_replace(dates, _ISO_DATE, rf"\{i}") for i in range(1, 9)]
        )
    fields = tf.strings.to_number(tf.where(texts == "", "0", texts), tf.float64)
    year, month, day, hour, minute, second, zone_hours, zone_minutes = tf.unstack(fields)
    # Counting years from March puts the leap day last.
    year -= tf.cast(month <= 2, tf.float64)
    days = 365 * year + year // 4 - year // 100 + year // 400 - 719_469
    days += (153 * ((month + 9) % 12) + 2) // 5 + day
    west = tf.strings.regex_full_match(texts[6], "-.*")
    zone = 60 * zone_hours + tf.where(west, -zone_minutes, zone_minutes)
    return ((days * 24 + hour) * 60 + minute - zone) * 60 + second
