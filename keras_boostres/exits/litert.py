"""Converts the stages of a cascade to int8, and runs them in LiteRT's interpreter.

They take one row at a time, so no row affects another's rounding. An exported file is made of the
same stages by the same recipe, and so rounds as they do.
"""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import joblib
import keras
import numpy as np

from keras_boostres._backend import tf
from keras_boostres._typing import Tensor
from keras_boostres.exits.cascade import Cascade, Stage
from keras_boostres.exits.quantisation import for_int8, quantised
from keras_boostres.exits.rows import Arrays, State
from keras_boostres.exits.scheduler import CompiledStage, specs_of
from keras_boostres.serving.litert_forms import in_litert_forms

_ADVICE = (
    "Text inputs, recurrent layers and layers that are already quantised are the usual causes. "
    "Move any tokenizer or lookup out of the model, or serve a SavedModel in float32."
)


def convert_stages(layers: Sequence[keras.Layer], cascade: Cascade, rows: Arrays) -> bytes:
    """Return an int8 file with a signature for each stage.

    Args:
        layers: The model, and then any exits.
        cascade: Their stages.
        rows: Some inputs, which show the shapes.
    """
    functions = {}
    specs = specs_of(cascade.stages[0], rows, 1)
    for index, stage in enumerate(for_int8(cascade).stages):
        functions[f"stage_{index}"] = function = _as_signature(stage, specs)
        if index + 1 < len(cascade.stages):
            with in_litert_forms(layers[0]):
                outputs = function.get_concrete_function().structured_outputs
            specs = specs_of(cascade.stages[index + 1], _with_prefix("next_", outputs), 1)
    return quantised(converted(layers, functions))


def _as_signature(stage: Stage, specs: dict[str, Any]) -> Any:
    def run(state: State) -> dict[str, Tensor]:
        results, carried = stage(state)
        named = {f"result_{index}": x for index, x in enumerate(results)}
        return named | {f"next_{name}": x for name, x in carried.items()}

    return tf.function(run, input_signature=[specs], autograph=False)


def load_stages(content: bytes) -> list[CompiledStage]:
    """Return the stages of a file from `convert_stages`, on as many threads as TensorFlow has."""
    from keras_boostres.serving.litert import interpreter

    threads = tf.config.threading.get_intra_op_parallelism_threads()
    threads = threads or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or joblib.cpu_count()
    loaded = interpreter(content, num_threads=threads)
    lock = threading.Lock()  # An interpreter serves one call at a time.

    def run(signature: Any, row: Arrays) -> tuple[list[np.ndarray], Arrays]:
        with lock:
            outputs = signature(**{f"state_{name}": values for name, values in row.items()})
        return list(_with_prefix("result_", outputs).values()), _with_prefix("next_", outputs)

    names = [f"stage_{index}" for index in range(len(loaded.get_signature_list()))]
    return [functools.partial(run, loaded.get_signature_runner(name)) for name in names]


def _with_prefix(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {n.removeprefix(prefix): named[n] for n in sorted(named) if n.startswith(prefix)}


def converted(layers: Sequence[keras.Layer], functions: Mapping[str, Any]) -> bytes:
    """Return a float32 file with a signature for each `tf.function` of `layers`."""
    from keras_boostres.serving.litert import converter_of

    holder = keras.Layer()
    holder.parts = list(layers)
    holder.built = True
    with converter_of(holder, functions, _ADVICE) as converter:
        return converter.convert()
