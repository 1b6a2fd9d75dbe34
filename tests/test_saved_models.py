"""Files saved by another process, or an earlier release, open whole."""

import families
import keras
import numpy as np
import pytest
from families import FIXTURES, MODELS, inputs_of, predictions

import keras_boostres as kb


@pytest.mark.backends
@pytest.mark.parametrize("name", [*MODELS, *families.ESTIMATORS])
def test_fixture_predicts_as_when_it_was_saved_and_saves_again(name, tmp_path):
    kb.load(FIXTURES / f"{name}.keras").save(tmp_path / "again.keras")
    actual = predictions(name, kb.load(tmp_path / "again.keras"))
    np.testing.assert_allclose(actual, np.load(FIXTURES / f"{name}.npy"), atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_trains_under_xla_and_bfloat16(name, policy):
    policy("mixed_bfloat16")
    model, losses = families.trained(name, jit_compile=True)
    assert model.jit_compile
    assert np.isfinite(losses).all()
    assert {weight.dtype for weight in model.trainable_weights} == {"float32"}


@pytest.mark.parametrize("name", [name for name in MODELS if name != "softened"])
def test_stages_end_at_the_prediction_and_truncate_to_a_smaller_model(name, tmp_path):
    model, x = kb.load(FIXTURES / f"{name}.keras"), inputs_of(name)
    staged = kb.staged_predict(model, x, batch_size=40)
    np.testing.assert_allclose(staged[-1], model(x), atol=1e-6)
    kb.truncate(model, 1).save(tmp_path / "first.keras")
    first = keras.saving.load_model(tmp_path / "first.keras")
    np.testing.assert_allclose(first(x), staged[0], atol=1e-6)
    assert first.count_params() < model.count_params()
    with pytest.raises(ValueError, match=f"from 1 to {len(staged)}"):
        kb.truncate(model, 9)
