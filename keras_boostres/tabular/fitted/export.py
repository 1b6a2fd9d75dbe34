"""A fitted table's export: its signatures, and the predictions that they are checked against."""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from keras_boostres._backend.prediction import ROWS_AT_ONCE, in_chunks, served
from keras_boostres._typing import PathLike
from keras_boostres.graphs.equivalence import Reference, Rows, Runner, in_float32
from keras_boostres.serving.writers import (
    Signature,
    check_request,
    class_outputs,
    input_keys,
    label_table,
    write_export,
)
from keras_boostres.tabular.columns import Column
from keras_boostres.tabular.columns.encoder import LARGEST_FEATURE
from keras_boostres.tabular.columns.string_ops import TensorOps
from keras_boostres.tabular.columns.targets import TargetScale
from keras_boostres.tabular.fitted.calibration import error_distributions, predict_quantiles
from keras_boostres.tabular.fitted.examples import Examples
from keras_boostres.tabular.fitted.quantiles import DEFAULT_LEVELS
from keras_boostres.tabular.fitted.table import FittedTable

# Values of a column's first feature: codes of categories, or distances from a number's centre.
_FEATURES = np.array([1, 2, 0, 3, 0.37, -0.21, -0.83, 5, 0.62, -1.4, 8, 0.11])

Levels = Sequence[float] | None


def export_table(
    fitted: FittedTable, path: PathLike, format: str, levels: Levels = None
) -> Path | str:
    """Write an export that takes raw columns. With `levels`, each signature gives quantiles."""
    format = check_request(path, format)
    if format == "litert":
        raise ValueError(
            "LiteRT lacks the float64 and text ops with which an estimator reads its columns. "
            "Export a SavedModel, or ONNX if every column holds numbers."
        )
    original, fitted = fitted, dataclasses.replace(fitted, model=in_float32(fitted.model))
    columns = fitted.encoder.inputs
    keys = input_keys([column.name for column in columns])
    inputs = [
        tf.TensorSpec([None], column.served_dtype, key)
        for column, key in zip(columns, keys, strict=True)
    ]
    # The signatures share one trace of the encoders and the model, which is the slow part.
    forward = Signature(functools.partial(_run_model, fitted), inputs)

    def checked_signature(levels: Levels) -> tuple[Signature, Reference]:
        def serve(*values: tf.Tensor) -> dict[str, tf.Tensor]:
            run = forward.traced() if format == "saved_model" else forward.function
            return _answer(fitted, levels, **run(*values))

        return Signature(serve, inputs), _reference(original, fitted, inputs, levels)

    default, reference = checked_signature(levels)
    signatures = {
        "serving_default": (default, reference),
        "serving_examples": (
            _examples_signature(default, columns),
            dataclasses.replace(reference, as_request=_as_examples),
        ),
    }
    classes = fitted.targets.classes
    schema = {
        "inputs": [
            {"key": key, "column": column.name, "kind": column.kind}
            for key, column in zip(keys, columns, strict=True)
        ],
        "classes": None if classes is None else classes.tolist(),
    }
    if fitted.init_schema and format == "saved_model":
        signatures["serving_columns"] = _as_init_model(fitted, fitted.init_schema, forward)
        schema["serving_columns"] = [spec.name for spec in signatures["serving_columns"][0].inputs]
    holder = keras.Layer()  # of every weight that the signatures read
    holder.parts, holder.built = [fitted.model], True
    distributions = fitted.error_distributions
    if levels or (distributions and all(each.supports(DEFAULT_LEVELS) for each in distributions)):
        holder.parts += [each.trees for each in error_distributions(fitted)]
        schema["quantiles"] = list(levels or DEFAULT_LEVELS)
        signatures["serving_quantiles"] = (
            (default, reference) if levels else checked_signature(DEFAULT_LEVELS)
        )
    extras = {"columns.json": json.dumps(schema, indent=2, default=str)}
    return write_export(holder, signatures, path, format, extras=extras)


class _Cells:
    """A request's column. Text is slow to read, so each distinct cell is read once."""

    def __init__(self, values: tf.Tensor) -> None:
        self.values, self.indices = values, None
        if values.dtype == tf.string:
            self.values, self.indices = tf.unique(values)

    def read_by(self, read: Callable[[tf.Tensor], Any]) -> Any:
        found = read(self.values)
        if self.indices is None:
            return found
        return tf.nest.map_structure(lambda part: tf.gather(part, self.indices), found)


def _run_model(fitted: FittedTable, *values: tf.Tensor) -> dict[str, tf.Tensor]:
    """Return a request's features and exposures, and the model's outputs for them."""
    encoder, target_encoder = fitted.encoder, fitted.target_encoder
    pairs = list(zip(encoder.columns, map(_Cells, values), strict=False))
    parts = [part for column, cells in pairs for part in cells.read_by(column.encode_tensor)]
    features = tf.clip_by_value(tf.stack(parts, 1), -LARGEST_FEATURE, LARGEST_FEATURE)
    exposure, features = tf.ones_like(features[:, 0]), tf.cast(features, tf.float32)
    if target_encoder:
        no_key = tf.zeros_like(features[:, :1], tf.int64)
        keys = [
            cells.read_by(column.keys_tensor)
            if column.name in target_encoder.columns
            else tf.tile(no_key, [1, column.num_keys])
            for column, cells in pairs
        ]
        features = tf.concat([features, target_encoder.features(tf.concat(keys, 1))], 1)
    if encoder.exposure:
        encoder.check_exposure(TensorOps, exposure := values[-1])
    outputs = in_chunks(functools.partial(served, fitted.model), features, ROWS_AT_ONCE)
    return {"features": features, "exposure": exposure, "outputs": outputs}


def _answer(
    fitted: FittedTable,
    levels: Levels,
    *,
    features: tf.Tensor,
    exposure: tf.Tensor,
    outputs: tf.Tensor,
) -> dict[str, tf.Tensor]:
    """Return a signature's outputs, from the model's."""
    if fitted.targets.classes is not None:
        return class_outputs(outputs, list(fitted.targets.classes))
    totals = fitted.targets.totals(tf.cast(outputs, tf.float64), exposure)
    answer = {"prediction": totals}
    if levels:
        quantiles = [
            each.quantiles(features, exposure, totals[:, index], levels, tf.experimental.numpy)
            for index, each in enumerate(error_distributions(fitted))
        ]
        answer["quantiles"] = tf.stack(quantiles, 1)
    dtype = tf.float32 if fitted.targets.scale == TargetScale() else tf.float64
    return {
        name: tf.cast(values[:, 0] if totals.shape[1] == 1 else values, dtype)
        for name, values in answer.items()
    }


def _as_init_model(
    fitted: FittedTable, schema: dict[str, Any], forward: Signature
) -> tuple[Signature, Reference]:
    """Return a signature with the keys, the types and the labels of the `init_model`'s own."""
    keys = dict(zip(schema["names"], input_keys(list(schema["names"].values())), strict=True))
    inputs = [tf.TensorSpec([None], c.served_dtype, keys[c.name]) for c in fitted.encoder.inputs]
    classes = schema["classes"] and np.array(schema["classes"])
    targets = dataclasses.replace(fitted.targets, classes=classes)
    fitted = dataclasses.replace(fitted, reader=dataclasses.replace(fitted.reader, targets=targets))

    def serve(*values: tf.Tensor) -> dict[str, tf.Tensor]:
        answer = _answer(fitted, None, **forward.traced()(*values))
        if "prediction" in answer:
            answer["prediction"] = tf.cast(answer["prediction"], tf.float32)
        return answer

    return Signature(serve, inputs), _reference(fitted, fitted, inputs, None)


def _examples_signature(default: Signature, columns: Sequence[Column]) -> Signature:
    """Return a signature that reads serialised tf.Examples, and answers as `default` does."""
    keys = [spec.name for spec in default.inputs]

    def serve(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed, values = Examples(examples), []
        for column, spec in zip(columns, default.inputs, strict=True):
            # TFX keeps the column's own name, which serves unless it is another column's key.
            names = [spec.name] if column.name in keys else [spec.name, column.name]
            values.append(parsed.column(names, spec.dtype))
        return default.traced()(*values)

    return Signature(serve, [tf.TensorSpec([None], tf.string, "examples")])


def _reference(
    original: FittedTable, fitted: FittedTable, inputs: Sequence[tf.TensorSpec], levels: Levels
) -> Reference:
    """Return what an export of `fitted` must answer. That is `original`, or its float32 copy."""
    keys, classes = [spec.name for spec in inputs], fitted.targets.classes
    sample = _made_up_rows(fitted.encoder.inputs, keys)
    if fitted.encoder.exposure:  # the last column, which cannot be negative or missing
        sample[keys[-1]] = np.arange(len(sample[keys[-1]]))[::-1] / 8
    labels = {} if classes is None else {"label": label_table(list(classes)).numpy()}
    reference = Reference(_predictor(fitted, keys, levels), labels)
    reference = reference.with_batches(inputs, sample=sample)
    if fitted.model is not original.model:
        reference.check_widened_from(_predictor(original, keys, levels))
    return reference


def _predictor(fitted: FittedTable, keys: Sequence[str], levels: Levels) -> Runner:
    """Return a function that answers a request as Python does."""
    reader, names = fitted.reader, [column.name for column in fitted.encoder.inputs]

    def run(rows: Rows) -> Rows:
        cells = {name: rows[key] for name, key in zip(names, keys, strict=True)}
        x = pd.DataFrame(cells).reindex(columns=reader.names)
        with warnings.catch_warnings(action="ignore"):  # that the rows are unlike training's
            predicted = fitted.predict(fitted.encode(x))
            answer = {"quantiles": predict_quantiles(fitted, x, levels)} if levels else {}
        if (classes := fitted.targets.classes) is None:
            return answer | {
                "prediction": predicted[:, 0] if predicted.shape[1] == 1 else predicted
            }
        label = label_table(list(classes)).numpy()[predicted.argmax(axis=1)]
        return {"probabilities": predicted, "label": label}

    return run


def _as_examples(rows: Rows) -> Rows:
    """Serialise each row as a tf.Example, which leaves a missing number out."""
    examples = [tf.train.Example() for _ in next(iter(rows.values()))]
    for key, cells in rows.items():
        for example, cell in zip(examples, cells, strict=True):
            if isinstance(cell, str):
                example.features.feature[key].bytes_list.value.append(cell.encode())
            elif not np.isnan(cell):
                example.features.feature[key].float_list.value.append(cell)
    return {"examples": np.array([example.SerializeToString() for example in examples], object)}


def _made_up_rows(columns: Sequence[Column], keys: Sequence[str]) -> Rows:
    """Return a request with typical, extreme, unseen and missing cells in every column."""
    rng, rows = np.random.default_rng(0), {}
    for column, key in zip(columns, keys, strict=True):
        cells = [
            column.format_cell(0, value) for value in [_FEATURES[0], *rng.permutation(_FEATURES)]
        ]
        if column.served_dtype == "string":
            cells = [cell if _can_read(column, cell) else "" for cell in cells]
            rows[key] = np.array([*cells, cells[0].upper(), ""], object)
        else:
            numbers = pd.to_numeric(pd.Series(cells), errors="coerce").to_numpy(float)
            # They fit in float32, as those of a tf.Example must.
            numbers = np.r_[numbers, numbers[0].round(), np.nan].clip(-1e38, 1e38)
            rows[key] = numbers.astype("float32").astype(float)
    return rows


def _can_read(column: Column, cell: str) -> bool:
    """Return whether the column accepts this text."""
    with contextlib.suppress(ValueError):
        column.encode(pd.Series([cell], dtype=object, name=column.name))
        return True
    return False
