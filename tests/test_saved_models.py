"""Files saved by another process, or an earlier release, open whole."""

import pickle
import pickletools

import families
import joblib
import numpy as np
import pyarrow
import pytest
import tensorflow as tf
from families import FIXTURES, MODELS, predictions

import keras_boostres as kb

# Most estimators differ only in their records, which no backend reads.
SAME_ON_EVERY_BACKEND = {*families.NON_ASCII, "classifier_2", "regressor", "regressor_2"}
SAME_ON_EVERY_BACKEND |= {"regressor_3", "regressor_4"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in SAME_ON_EVERY_BACKEND else pytest.mark.backends)
        for name in [*MODELS, *families.BUILT]
    ],
)
def test_fixture_predicts_as_when_it_was_saved_and_saves_again(name, tmp_path):
    kb.load(FIXTURES / f"{name}.keras").save(tmp_path / "again.keras")
    actual = predictions(name, kb.load(tmp_path / "again.keras"))
    np.testing.assert_allclose(actual, np.load(FIXTURES / f"{name}.npy"), rtol=0, atol=1e-4)


def test_class_names_are_saved():
    assert kb.load(FIXTURES / "resnet_named.keras").class_names == ("a", "b", "c")


def test_only_old_models_round_long_codes_beside_nulls_as_they_did():
    codes = pyarrow.table({"şehir": [2**60 + 1, None], "size": [0.0, 0.0]})
    for version, expected in [(1, 1), (3, 1), (4, 0)]:
        loaded = kb.load(FIXTURES / f"cities_{version}.keras")
        loaded.table_.encoder.columns[0].categories[0] = str(2**60)
        assert loaded.encode(codes)[0, 0] == expected


def test_an_export_of_format_1_lowers_letters_as_python_did():
    column, cells = (
        kb.load(FIXTURES / "cities_1.keras").table_.encoder.columns[0],
        families.RESPELT["şehir"],
    )
    assert "izmir" in column.categories
    served = column.encode_tensor(tf.constant(cells.tolist()))
    np.testing.assert_array_equal(served, column.encode(cells))


@pytest.mark.parametrize("name", MODELS)
def test_trains_under_xla_and_bfloat16(name, policy):
    policy("mixed_bfloat16")
    model, losses = families.trained(name, jit_compile=True)
    assert model.jit_compile
    assert np.isfinite(losses).all()
    assert {weight.dtype for weight in model.trainable_weights} == {"float32"}


@pytest.mark.parametrize("file", ["pickled_classifier.pkl", "dumped_regressor.joblib"])
def test_old_pickles_open_and_new_ones_name_no_inner_module(file):
    old = joblib.load(FIXTURES / file)
    content = pickle.dumps(old)
    texts = [text for _, text, _ in pickletools.genops(content) if isinstance(text, str)]
    assert {text for text in texts if "keras" in text} == {"keras_boostres.tabular"}
    for estimator in (old, pickle.loads(content)):
        expected = np.load((FIXTURES / file).with_suffix(".npy"))
        np.testing.assert_allclose(predictions(file, estimator), expected, atol=1e-5)
        assert repr(estimator.get_params()).count("Quantile") == ("regressor" in file)
        estimator.partial_fit(families.TABLE, estimator.predict(families.TABLE))
