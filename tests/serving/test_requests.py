"""What clients of TensorFlow Serving send, and the types that it can serve."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import FIXTURES, MODELS, inputs_of
from tensorflow.core.protobuf import saved_model_pb2

import keras_boostres as kb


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


def test_examples_hold_whole_numbers_as_int64_or_as_floats(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"Time": 1_700_000_000 + rng.integers(9, size=99), "shop": [7, 8, 9] * 33})
    table["member"] = rng.random(99) < 0.5
    options = {"max_steps": 1, "categorical_features": ["shop"]}
    estimator = kb.BoostResRegressor("dndf", **options).fit(table, rng.normal(size=99))
    served = tf.saved_model.load(estimator.export(tmp_path))
    call = served.signatures["serving_examples"]
    examples = [
        example(Time=[1_700_000_003], shop=[8], member=[1]),
        example(time=[1.7e9], shop=[9.0], member=[b"False"], other=[1, 2]),
        example(time=[], shop=[b"7"]),
        example(),
    ]
    rows = {"Time": [1_700_000_003, 1.7e9, None, None], "shop": [8, 9, 7, None]}
    expected = estimator.predict(pd.DataFrame(rows | {"member": [True, False, None, None]}))
    np.testing.assert_allclose(call(tf.constant(examples))["prediction"], expected, atol=1e-5)
    for bad, message in [(example(time=[1, 2]), "one value"), (example(time=[b"1"]), "a number")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call(tf.constant([bad]))


@pytest.mark.parametrize("name", ["resnet_shared", "grownet", "sequential"])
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


def test_imported_trees_have_no_product_for_tf32_to_round(tmp_path):
    folder = kb.export(kb.load(FIXTURES / "imported.keras"), tmp_path)
    names = {node.op for node in operations_in(folder)}
    assert names & {"GatherV2", "ResourceGather"}
    assert not [name for name in names if "MatMul" in name or "Einsum" in name]
