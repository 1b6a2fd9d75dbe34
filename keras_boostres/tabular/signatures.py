"""The signatures that an estimator exports."""

import dataclasses
import functools
import json
import keyword
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_boostres._backend.ops import in_pieces
from keras_boostres._backend.prediction import ROWS_AT_ONCE, served
from keras_boostres._typing import PathLike
from keras_boostres.serving.examples import Examples
from keras_boostres.serving.references import in_float32
from keras_boostres.serving.writers import (
    Signature,
    check_request,
    class_outputs,
    write_export,
)
from keras_boostres.tabular.columns import Column
from keras_boostres.tabular.columns.encoder import LARGEST_FEATURE
from keras_boostres.tabular.columns.string_ops import TensorOps
from keras_boostres.tabular.export_references import as_examples, reference_of
from keras_boostres.tabular.target_scale import TargetScale


class _Cells:
    """A request's column. Text is slow to read, so each different one is read once."""

    def __init__(self, values: tf.Tensor) -> None:
        self.values, self.indices = values, None
        if values.dtype == tf.string:
            self.values, self.indices = tf.unique(values)

    def read_by(self, read: Callable[[tf.Tensor], Any]) -> Any:
        found = read(self.values)
        if self.indices is None:
            return found
        return tf.nest.map_structure(lambda part: tf.gather(part, self.indices), found)


def export_estimator(estimator: Any, path: PathLike, format: str) -> Path | str:
    check_request(path, format)
    if format == "litert":
        raise ValueError(
            "LiteRT lacks the float64 and text ops with which an estimator reads its columns. "
            "Export a SavedModel, or ONNX if every column holds numbers."
        )
    encoder, statistics = estimator.encoder_, estimator.statistics_
    columns: list[Column] = encoder.inputs
    keys = input_keys([column.name for column in columns])
    model, classes = in_float32(estimator.model_), getattr(estimator, "classes_", None)
    dtypes = [tf.as_dtype(column.served_dtype) for column in columns]

    def serve(*values: tf.Tensor) -> dict[str, tf.Tensor]:
        pairs = list(zip(encoder.columns, map(_Cells, values), strict=False))
        parts = [part for column, cells in pairs for part in cells.read_by(column.encode_tensor)]
        features = tf.cast(
            tf.clip_by_value(tf.stack(parts, 1), -LARGEST_FEATURE, LARGEST_FEATURE), tf.float32
        )
        if statistics:
            none = tf.zeros_like(features[:, :1], tf.int64)
            keys = [
                cells.read_by(c.keys_tensor)
                if c.name in statistics.columns
                else tf.tile(none, [1, c.num_keys])
                for c, cells in pairs
            ]
            features = tf.concat([features, statistics.features(tf.concat(keys, 1))], 1)
        outputs = in_pieces(functools.partial(served, model), features, ROWS_AT_ONCE)
        if classes is not None:
            return class_outputs(outputs, classes)
        if estimator.target_scale_ != TargetScale():
            outputs = estimator.target_scale_.from_model(tf.cast(outputs, tf.float64))
        if encoder.exposure:
            encoder.check_exposure(TensorOps, values[-1])
            outputs *= tf.cast(values[-1][:, None], outputs.dtype)
        return {"prediction": outputs[:, 0] if outputs.shape[1] == 1 else outputs}

    inputs = [tf.TensorSpec([None], dtype, key) for key, dtype in zip(keys, dtypes, strict=True)]
    default = Signature(serve, inputs)

    def serve_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed, values = Examples(examples), []
        for column, key, dtype in zip(columns, keys, dtypes, strict=True):
            # TFX keeps the column's own name, which serves unless it is another column's key.
            values.append(
                parsed.column([key] if column.name in keys else [key, column.name], dtype)
            )
        return default.traced()(*values)

    reference = reference_of(estimator, model, inputs)
    signatures = {
        "serving_default": (default, reference),
        "serving_examples": (
            Signature(serve_examples, [tf.TensorSpec([None], tf.string, "examples")]),
            dataclasses.replace(reference, as_request=as_examples),
        ),
    }
    schema = {
        "inputs": [
            {"key": k, "column": c.name, "kind": c.kind} for k, c in zip(keys, columns, strict=True)
        ],
        "classes": None if classes is None else classes.tolist(),
    }
    extras = {"columns.json": json.dumps(schema, indent=2, default=str)}
    return write_export(model, signatures, path, format, extras=extras)


def input_keys(names: list[str]) -> list[str]:
    """Unique lower-case identifiers: TensorFlow rejects `a/b`, `class`, and `Age` beside `age`."""
    keys: list[str] = []
    for name in names:
        plain = unicodedata.normalize("NFKD", name.casefold()).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "_", plain).strip("_") or "column"
        stem = stem if stem[0].isalpha() and not keyword.iskeyword(stem) else f"column_{stem}"
        key, count = stem, 1
        while key in keys:
            count += 1
            key = f"{stem}_{count}"
        keys.append(key)
    return keys
