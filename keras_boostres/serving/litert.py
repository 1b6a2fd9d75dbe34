"""A serving function as a LiteRT file, checked against the function itself."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

_CHECKED_ROWS, _CALIBRATION_ROWS = 64, 500
# The largest root mean square error, relative to that of the outputs themselves.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.25


def as_litert(
    write_saved_model: Callable[[Path], None],
    function: Any,
    inputs: list[tf.TensorSpec],
    sample: Any,
) -> bytes:
    """With `sample`, an array for each input, weights and activations are int8."""
    if any(spec.dtype == tf.string for spec in inputs):
        raise ValueError("LiteRT cannot take string inputs. Export a model of encoded ones.")
    rows = _random_rows(inputs) if sample is None else _sample_rows(inputs, sample)
    with tempfile.TemporaryDirectory() as folder:
        write_saved_model(Path(folder, "model"))
        converter = tf.lite.TFLiteConverter.from_saved_model(f"{folder}/model", ["serving_default"])
        if sample is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: (
                {name: values[row : row + 1] for name, values in rows.items()}
                for row in range(min(len(rows[inputs[0].name]), _CALIBRATION_ROWS))
            )
        checked = {name: values[:_CHECKED_ROWS] for name, values in rows.items()}
        try:
            content = converter.convert()
            with warnings.catch_warnings(action="ignore"):  # that it will move to another package
                actual = tf.lite.Interpreter(model_content=content).get_signature_runner()(
                    **checked
                )
        except Exception as error:  # the converter's errors share no base class
            reason = " ".join(str(error).split())[:500]
            raise ValueError(f"This model has no LiteRT form that runs: {reason}") from error

    for name, expected in function(*checked.values()).items():
        if expected.dtype.is_floating:
            error_size = np.linalg.norm(actual[name] - expected) / (np.linalg.norm(expected) or 1)
            if not error_size <= (_TOLERANCE if sample is None else _INT8_TOLERANCE):
                advice = "" if sample is None else " Export it without `sample_data`, in float32."
                raise ValueError(
                    f"In LiteRT, {name!r} is {error_size:.1%} off the model's.{advice}"
                )
    return content


def _random_rows(inputs: list[tf.TensorSpec]) -> dict[str, np.ndarray]:
    rng, rows = np.random.default_rng(0), {}
    for spec in inputs:
        values = rng.random([4, *(size or 32 for size in spec.shape[1:])])
        rows[spec.name] = (values * (255 if spec.shape.rank == 4 else 1)).astype(spec.dtype.name)
    return rows


def _sample_rows(inputs: list[tf.TensorSpec], sample: Any) -> dict[str, np.ndarray]:
    arrays = (
        [sample] if len(inputs) == 1 and not isinstance(sample, dict) else tf.nest.flatten(sample)
    )
    rows = {s.name: np.asarray(a, s.dtype.name) for s, a in zip(inputs, arrays, strict=True)}
    for spec in inputs:
        if not (spec.shape.is_compatible_with(rows[spec.name].shape) and len(rows[spec.name])):
            raise ValueError(
                f"`sample_data` for {spec.name!r} must have the shape {spec.shape}. "
                f"Received: {rows[spec.name].shape}."
            )
    return rows
