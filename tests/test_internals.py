"""The private names of Keras and scikit-learn that we read; each test is named after one.

Those that copying needs are tested in test_copies.py.
"""

import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn import ensemble

import keras_boostres as kb
from keras_boostres._backend import keras_internals
from keras_boostres.trees import from_sklearn

X = np.c_[np.arange(60.0), np.arange(60) % 3 * 5]
Y = 10.0 * (X[:, 1] == 5) + 1


def test_a_name_that_keras_moves_disables_only_what_needs_it(monkeypatch):
    sources = Path(kb.__file__).parent.rglob("*.py")
    assert not [f for f in sources if re.search(r"^(from|import) keras\.src", f.read_text(), re.M)]
    assert all(map(keras_internals.private, keras_internals._PRIVATE_NAMES))
    monkeypatch.setitem(sys.modules, "keras.src.utils.tracking", None)
    keras_internals.private.cache_clear()
    model = kb.zoo.resnet(8, input_shape=(4, 4, 1))
    assert model(np.ones((2, 4, 4, 1))).shape == (2, 10)
    with pytest.raises(ImportError, match=r"Copying a model needs keras\.src\.utils\.tracking"):
        kb.boostify(model)


def test_layer_flatten_layers():
    inner = keras.layers.Dense(1)
    assert inner in keras_internals.layers_within(kb.layers.MaxNormResidual(inner))


def test_nodes_by_depth_and_keras_history():
    inputs = keras.Input((1,))
    model = keras.Model(inputs, keras.layers.ReLU(name="b")(keras.layers.ReLU(name="a")(inputs)))
    first, second = keras_internals.calls_of(model)
    assert (first.operation.name, first.arguments[0][0]) == ("a", inputs)
    assert keras_internals.producer_of(model.output) == second


def test_model_initial_epoch_is_where_backup_and_restore_resumes(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    backup.set_model(model)
    backup.on_epoch_end(2)
    backup.on_train_begin()
    assert [keras_internals.take_restored_epoch(model) for _ in range(2)] == [3, None]


def test_model_compile_metrics_and_their_flat_lists():
    model, ones = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), np.ones((2, 1))
    model.compile("sgd", "mse", metrics=["mae"], weighted_metrics=["mse"])
    (plain,), (weighted,) = keras_internals.compiled_metrics(model, ones, ones)
    assert (plain.name, weighted.name) == ("mae", "mse")
    assert keras_internals.loss_and_metrics(model)["metrics"] == ["mae"]


def test_muon_should_use_adamw_picks_the_update():
    gradient = np.random.normal(size=(2, 8, 8)).astype("float32")
    stack = keras.Variable(np.zeros_like(gradient))
    kb.models.StackedMuon(1.0, rms_rate=None).apply([keras.ops.array(gradient)], [stack])
    assert np.linalg.svd(stack.numpy(), compute_uv=False).max() < 1.3  # Adam's signs give over 3


def test_gradient_boosting_raw_predict_init():
    fitted = ensemble.GradientBoostingRegressor(n_estimators=1).fit(X, Y)
    assert fitted._raw_predict_init(X.astype("float32"))[0] == pytest.approx([Y.mean()])


@pytest.fixture(scope="module")
def histogram():
    return ensemble.HistGradientBoostingRegressor(max_iter=2, categorical_features=[1]).fit(X, Y)


def test_histogram_baseline_prediction(histogram):
    assert histogram._baseline_prediction.ravel() == pytest.approx([Y.mean()])


def test_histogram_preprocessor(histogram):
    encoder = histogram._preprocessor.named_transformers_["encoder"]
    assert encoder.categories_[0].tolist() == [0, 5, 10]


def test_histogram_predictors(histogram):
    (first,), _ = histogram._predictors
    nodes, bitsets = first.nodes, first.raw_left_cat_bitsets
    assert nodes["is_categorical"][0]
    assert bitsets[nodes["bitset_idx"][0], 0] in (0b010, 0b101)


def test_no_other_module_reads_them():
    modules = {Path(module.__file__) for module in (keras_internals, from_sklearn)}
    private = re.compile(r"(?<!keras_boostres)\.(_[a-z]\w+)")
    names = {name for file in modules for name in private.findall(file.read_text())}
    pattern = re.compile(rf"(?<!self)\.({'|'.join(names)})\b")
    others = set(Path(kb.__file__).parent.rglob("*.py")) - modules
    assert [file.name for file in others if pattern.search(file.read_text())] == []
