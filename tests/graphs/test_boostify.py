import keras
import numpy as np
import pytest
from keras import layers

import keras_boostres as kb

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")


def shrinkages(model):
    return [layer for layer in model.layers if isinstance(layer, kb.layers.ShrinkageAdd)]


@pytest.mark.parametrize("project", [False, True])
@pytest.mark.parametrize(
    "add",
    [
        lambda skip, branch: layers.Add()([skip, branch]),
        lambda skip, branch: layers.Add()([branch, skip]),
        lambda skip, branch: branch + skip,
    ],
)
def test_theta_lands_on_the_skip(add, project):
    inputs = keras.Input((4,))
    skip = layers.Dense(4)(inputs) if project else inputs
    branch = layers.Dense(4)(layers.Dense(5, "relu")(inputs))
    boosted = kb.boostify(keras.Model(inputs, add(skip, branch)))
    shrinkages(boosted)[0].theta.assign(0.25)
    skip_value, branch_value = keras.Model(inputs, [skip * 1, branch])(X)
    np.testing.assert_allclose(boosted(X), 0.75 * skip_value + branch_value, atol=1e-6)


def test_resnet50_predicts_the_same_with_weights_of_its_own():
    model = keras.applications.ResNet50(weights=None, include_top=False, input_shape=(32, 32, 3))
    boosted = kb.boostify(model)
    images = np.random.uniform(size=(1, 32, 32, 3))
    assert len(shrinkages(boosted)) == 16
    np.testing.assert_allclose(boosted(images), model(images), atol=1e-6)
    assert not set(map(id, model.weights)) & set(map(id, boosted.weights))


def test_nested_backbone_with_one_shared_add_layer(tmp_path):
    inputs, add = keras.Input((4,)), layers.Add()
    hidden = add([inputs, layers.Dense(4)(inputs)])
    backbone = keras.Model(inputs, add([layers.Dense(4)(hidden), hidden]))
    model = keras.Sequential([keras.Input((4,)), backbone, layers.Dense(1)])
    boosted = kb.boostify(model)
    assert len(shrinkages(boosted.layers[0])) == 2
    boosted.save(tmp_path / "model.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))


def test_parallel_towers_are_not_residual():
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(4)(inputs) + layers.Dense(4)(inputs))
    with pytest.raises(ValueError, match="no residual addition"):
        kb.boostify(model)


def test_a_frozen_backbone_stays_frozen_and_a_lambda_is_kept():
    inputs = keras.Input((4,))
    halved = layers.Lambda(lambda x: x / 2)(inputs)
    backbone = keras.Model(inputs, halved + layers.Dense(4)(halved))
    backbone.trainable = False
    model = keras.Sequential([keras.Input((4,)), backbone, layers.Dense(1)])
    boosted = kb.boostify(model)
    assert [weight.shape for weight in boosted.trainable_weights] == [(4, 1), (1,)]
    np.testing.assert_allclose(boosted(X), model(X), atol=1e-6)
