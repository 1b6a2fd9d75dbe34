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


@pytest.mark.slow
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


def residual(x):
    return x + layers.Dense(x.shape[-1], "relu")(x)


class Doubled(layers.Dense):
    def call(self, inputs):
        return super().call(2 * inputs)


@pytest.mark.filterwarnings("ignore:Layer .* does not have a `quantize` method")  # in Keras 3.13
@pytest.mark.parametrize("kind", ["penalised", "quantised", "subclassed"])
def test_a_shared_head_is_the_models_own_layer(kind, tmp_path):
    inputs, penalty = keras.Input((4,)), keras.regularizers.L2(0.5)
    head = (Doubled if kind == "subclassed" else layers.Dense)(
        3, "softmax", kernel_regularizer=penalty if kind == "penalised" else None
    )
    model = keras.Model(inputs, head(residual(residual(inputs))))
    if kind == "quantised":
        model.quantize("int8")
    kb.boostify(model, shared_head=True).save(tmp_path / "model.keras")
    boosted = keras.saving.load_model(tmp_path / "model.keras", {"Doubled": Doubled})
    np.testing.assert_allclose(boosted(X), model(X), atol=1e-6)
    assert float(sum(boosted.losses)) == pytest.approx(float(sum(model.losses)))


def test_a_vocabulary_and_a_thawed_layer_are_kept():
    inner, words = keras.Input((4,)), keras.Input((), dtype="string")
    backbone = keras.Model(inner, residual(residual(inner)))
    backbone.trainable = False
    backbone.layers[-1].trainable = True
    lookup = layers.StringLookup()
    lookup.adapt(["b", "b", "c"])
    model = keras.Model(words, backbone(layers.Embedding(3, 4, trainable=False)(lookup(words))))
    boosted, rows = kb.boostify(model), keras.ops.convert_to_tensor(["b", "c", "d"])
    np.testing.assert_array_equal(boosted(rows), model(rows))
    assert sorted(weight.name for weight in boosted.trainable_weights) == [
        "bias",
        "kernel",
        "theta",
    ]


def test_a_subclass_keeps_its_behaviour_and_is_never_saved_without_its_thetas(tmp_path):
    class Net(keras.Model):
        def __init__(self):
            super().__init__(inputs := keras.Input((4,)), residual(inputs))

    class Cooled(Net):
        def call(self, inputs):
            return super().call(inputs) / 2

    kb.boostify(Net()).save(tmp_path / "net.keras")
    assert len(shrinkages(kb.load(tmp_path / "net.keras"))) == 1
    boosted = kb.boostify(model := Cooled())
    for each in (boosted, kb.truncate(boosted, 1)):
        np.testing.assert_array_equal(each(X), model(X))
        with pytest.raises(NotImplementedError, match="save_weights"):
            each.save(tmp_path / "cooled.keras")


def test_a_copy_that_differs_is_refused():
    class Named(layers.Layer):
        def call(self, x):
            return x * (self is original)

    inputs, original = keras.Input((4,)), Named()
    with pytest.raises(ValueError, match="boosted copy differs from its source"):
        kb.boostify(keras.Model(inputs, original(residual(inputs))))


@pytest.mark.parametrize("add", [layers.add, lambda sides: sides[0] + sides[1]])
def test_no_adapter_pools_over_padding(add):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 4, "normal", mask_zero=True)(tokens)
    for _ in range(3):
        x = add([x, layers.Dense(4, bias_initializer="ones")(x)])
    model = keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    boosted = kb.boostify(model, shared_head=True)
    short, padded = np.array([[1, 2]]), np.array([[1, 2, 0, 0]])
    np.testing.assert_allclose(boosted(padded), model(padded), atol=1e-6)
    early = kb.staged_predict(boosted, short)[:2]
    np.testing.assert_allclose(kb.staged_predict(boosted, padded)[:2], early, atol=1e-6)


def test_a_model_that_ends_in_a_shared_head_gains_its_loss_and_stages():
    tokens = keras.Input((None,), dtype="int32")
    first = layers.Embedding(9, 4, "normal", mask_zero=True)(tokens)
    logits = kb.layers.SharedHead(3)([first, layers.Dense(4)(first)])
    model, padded = keras.Model(tokens, layers.Softmax()(logits)), np.array([[1, 2, 0], [3, 0, 0]])
    np.testing.assert_allclose(model(padded)[1], model(padded[1:, :1])[0], atol=1e-6)
    boosted = kb.boostify(model, shared_head=True, module_weights="equal")
    np.testing.assert_allclose(
        kb.staged_predict(boosted, padded), np.swapaxes(model(padded), 0, 1), atol=1e-6
    )
    boosted.compile("sgd", "sparse_categorical_crossentropy")
    expected = -np.log(model(padded)[..., 0]).mean()
    assert boosted.test_on_batch(padded, np.zeros(2)) == pytest.approx(expected, 1e-5)
