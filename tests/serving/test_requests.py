"""What clients of TensorFlow Serving send, and the types that it can serve."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from families import MODELS, inputs_of
from tensorflow.core.protobuf import saved_model_pb2

import keras_boostres as kb
from keras_boostres.tabular.fitted.examples import Examples


def operations_in(folder):
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    return [node for function in functions for node in function.node_def]


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        feature = message.features.feature[name]
        for value in values:
            kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(value)]
            getattr(feature, kind).value.append(value)
    return message.SerializeToString()


def test_examples_hold_numbers_and_categories_as_any_of_their_three_types():
    parsed = Examples(
        tf.constant(
            [
                example(Time=[1_700_000_003], shop=[8]),
                example(time=[1.7e9], shop=[9.0], other=[1, 2]),
                example(time=[], shop=[b"7"]),
                example(shop=[2.5]),
                example(),
            ]
        )
    )
    times = parsed.column(["time", "Time"], tf.float64)
    np.testing.assert_array_equal(times, [1_700_000_003, 1.7e9, np.nan, np.nan, np.nan])
    assert parsed.column(["shop"], tf.string).numpy().tolist() == [b"8", b"9", b"7", b"2.5", b""]
    for bad, message in [(example(time=[1, 2]), "one value"), (example(time=[b"1"]), "a number")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            Examples(tf.constant([bad])).column(["time"], tf.float64)


@pytest.mark.parametrize(
    "name",
    [
        "sequential",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("resnet_shared", "grownet")),
    ],
)
def test_a_float16_model_exports_float32(name, policy, tmp_path):
    policy("mixed_float16")
    if name in MODELS:
        model = MODELS[name]()
    else:
        model = keras.Sequential([keras.Input((4,), dtype="float16"), keras.layers.Dense(1)])
    folder = kb.export(model, tmp_path)
    assert not [node.name for node in operations_in(folder) if "DT_HALF" in str(node.attr)]
    served = tf.saved_model.load(folder)
    (actual,) = served.signatures["serving_default"](tf.constant(inputs_of(name))).values()
    assert actual.dtype == tf.float32
    np.testing.assert_allclose(actual, model(inputs_of(name)), atol=0.02)
