"""Turns the stages of a cascade into int8 stages, which LiteRT's interpreter runs.

The recipe is dynamic: weights are stored in int8, and a layer's input is rounded by its own range,
so nothing is learnt from rows. Stages take one row at a time, so no row affects another. An
exported file is made of the same stages by the same recipe, and so rounds as they do.
"""

import contextlib
import dataclasses
import functools
import io
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import joblib
import keras
import numpy as np

from keras_boostres._backend import require, tf
from keras_boostres._backend.keras_internals import Call
from keras_boostres._typing import Tensor
from keras_boostres.exits.cascade import Cascade, Stage
from keras_boostres.exits.layers import Exit
from keras_boostres.exits.rows import Arrays, State, joined, selected
from keras_boostres.exits.scheduler import CompiledStage, specs_of
from keras_boostres.graphs.generated_rows import count_rows
from keras_boostres.graphs.replay import symbolic_tensors
from keras_boostres.graphs.residuals import count_kernels

_FLOAT32 = "kept_in_float32"
# LiteRT's other int8 operations, such as a depthwise convolution, are slower than in float32.
_QUANTISED_OPERATIONS = ("FULLY_CONNECTED", "CONV_2D", "BATCH_MATMUL")
# Its int8 convolution reads eight channels at once, so float32 is quicker on an image's colours.
_MOST_COLOURS = 4


def require_int8() -> None:
    """Raise an error that says what is missing, unless a model can be quantised here."""
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError('precision="int8" needs KERAS_BACKEND=tensorflow to convert the model.')
    for module in ("ai_edge_litert", "ai_edge_quantizer"):
        require(module, f"int8 needs {module.replace('_', '-')}", "'keras-boostres[litert]'")


def convert_stages(layers: Sequence[keras.Layer], cascade: Cascade, rows: Arrays) -> bytes:
    """Return an int8 file with a signature for each stage of `layers`. `rows` show the shapes."""
    functions = {}
    specs = specs_of(cascade.stages[0], rows, 1)
    for index, stage in enumerate(with_float32_parts(cascade).stages):
        functions[f"stage_{index}"] = function = _as_signature(stage, specs)
        if index + 1 < len(cascade.stages):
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

    def run(signature: Any, batch: Arrays) -> tuple[list[np.ndarray], Arrays]:
        named = {f"state_{name}": values for name, values in batch.items()}
        rows = (selected(named, slice(i, i + 1)) for i in range(count_rows(batch)))
        with lock:
            outputs = joined([signature(**row) for row in rows])
        return list(_with_prefix("result_", outputs).values()), _with_prefix("next_", outputs)

    names = [f"stage_{index}" for index in range(len(loaded.get_signature_list()))]
    return [functools.partial(run, loaded.get_signature_runner(name)) for name in names]


def _with_prefix(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {n.removeprefix(prefix): named[n] for n in sorted(named) if n.startswith(prefix)}


def in_float32(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function so that `quantised` leaves alone the operations that it makes."""
    with tf.name_scope(_FLOAT32):
        return function(*args, **kwargs)


def with_float32_parts(cascade: Cascade) -> Cascade:
    """Return the same stages, with the exits and the layers that read colours named as float32."""

    def marked(call: Call) -> Call:
        shapes = [x.shape for x in symbolic_tensors(call.arguments)]
        reads_colours = any(len(s) == 4 and 0 < (s[-1] or 0) <= _MOST_COLOURS for s in shapes)
        is_stem = reads_colours and count_kernels(call.operation) <= 1
        if is_stem or isinstance(call.operation, Exit):
            return call._replace(operation=functools.partial(in_float32, call.operation))
        return call

    return Cascade(
        [dataclasses.replace(s, calls=list(map(marked, s.calls))) for s in cascade.stages]
    )


def converted(layers: Sequence[keras.Layer], functions: Mapping[str, Any]) -> bytes:
    """Return a float32 file with a signature for each `tf.function` of `layers`."""
    from keras_boostres.serving.litert import converter_of

    holder = keras.Layer()
    holder.parts = list(layers)
    holder.built = True
    with converter_of(
        holder, functions, "Use float32 exits, and export a SavedModel."
    ) as converter:
        return converter.convert()


def quantised(content: bytes) -> bytes:
    """Return a file whose matrix products and convolutions are in int8."""
    require_int8()
    from ai_edge_quantizer import qtyping, quantizer

    recipe = quantizer.Quantizer(bytearray(content))
    for name in _QUANTISED_OPERATIONS:
        recipe.add_dynamic_config(f"^(?!.*{_FLOAT32})", qtyping.TFLOperationName(name), num_bits=8)
    with contextlib.redirect_stderr(io.StringIO()):  # One of its progress bars has no switch.
        result = recipe.quantize(enable_progress_report=False)
    return bytes(result.quantized_model)
