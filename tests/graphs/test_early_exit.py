import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from families import FIXTURES, IMAGES, X, Y, inputs_of
from keras import layers

import keras_boostres as kb


def by_hand(staged, confidence):
    is_sure = staged.max(axis=2) > confidence
    is_sure[-1] = True
    exits = is_sure.argmax(axis=0)
    return staged[exits, np.arange(len(exits))], exits + 1


def halfway(staged):
    """A threshold that half of the rows pass at the first stage."""
    return float(np.median(staged[0].max(axis=1)))


@pytest.mark.backends
@pytest.mark.parametrize("name", ["resnet_shared", "resnet_dt_shared"])
def test_each_row_gets_its_first_confident_stage_whatever_its_batch(name):
    model, x = kb.load(FIXTURES / f"{name}.keras"), inputs_of(name)[:8]
    staged = kb.staged_predict(model, x)
    quick, (expected, exits) = (
        kb.early_exit(model, halfway(staged)),
        by_hand(staged, halfway(staged)),
    )
    assert len(set(exits)) > 1
    np.testing.assert_array_equal(quick.exit_stages(x), exits)
    for size in (1, 8):
        np.testing.assert_allclose(quick.predict(x, size, verbose=0), expected, atol=1e-5)


class NormThenTanh(keras.layers.BatchNormalization):
    def call(self, inputs, training=None):
        return keras.ops.tanh(super().call(inputs, training=training))


@pytest.mark.backends
def test_folding_norms_into_convolutions_changes_no_answer(monkeypatch):
    conv, norm = functools.partial(layers.Conv2D, 2, 3, padding="same"), layers.BatchNormalization
    images, rng = keras.Input((4, 4, 1)), np.random.default_rng(0)
    x = norm(name="folded")(conv()(images))
    x = x + norm(center=False, scale=False, name="folded_too")(conv(use_bias=False)(x))
    x = x + norm()(conv(activation="relu")(x))
    x = x + norm(axis=1)(conv()(x))
    x = x + NormThenTanh()(conv()(x))
    read_twice = conv()(x)
    x = x + norm()(read_twice) * read_twice
    outputs = layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(x))
    model = kb.boostify(keras.Model(images, outputs), shared_head=True)
    quick = kb.early_exit(model, 1)
    model.set_weights([rng.uniform(0.05, 0.3, w.shape) for w in model.get_weights()])
    pixels = rng.normal(0, 0.1, (5, 4, 4, 1)).astype("float32")
    expected = model.predict_on_batch(pixels)
    for name in ("folded", "folded_too"):
        monkeypatch.setattr(model.get_layer(name), "call", None)
    np.testing.assert_allclose(quick.predict_on_batch(pixels), expected, rtol=1e-4)


def test_later_blocks_see_only_the_rows_that_are_left(monkeypatch):
    model, seen = kb.load(FIXTURES / "resnet_dt_shared.keras"), []
    quick, tree = (
        kb.early_exit(model, halfway(kb.staged_predict(model, X))),
        model.get_layer("tree2"),
    )
    monkeypatch.setattr(tree, "call", lambda x, call=tree.call: seen.append(len(x)) or call(x))
    quick(X)
    kb.early_exit(model, 0)(X)
    assert seen == [24]


def test_it_saves_and_exports(tmp_path):
    model = kb.load(FIXTURES / "resnet_shared.keras")
    staged = kb.staged_predict(model, IMAGES)
    kb.early_exit(model, halfway(staged)).save(tmp_path / "model.keras")
    served = tf.saved_model.load(kb.export(kb.load(tmp_path / "model.keras"), tmp_path))
    answer = served.signatures["serving_default"](images=tf.constant(IMAGES))
    np.testing.assert_allclose(
        answer["probabilities"], by_hand(staged, halfway(staged))[0], atol=1e-5
    )


def test_validation_rows_choose_the_lowest_threshold_within_the_loss():
    model = kb.zoo.resnet_dt_shared(4, 3, 3, 2, width=4, module_weights=[0, 0, 1])
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    model.fit(X, Y, epochs=30, verbose=0)
    staged = kb.staged_predict(model, X)
    chosen = kb.early_exit(model, validation_data=(X, Y), max_accuracy_loss=0.03).confidence
    full, kept, lower = (
        np.mean(by_hand(staged, c)[0].argmax(1) == Y) for c in (1, chosen, chosen - 0.005)
    )
    assert kept >= full - 0.03 > lower


def test_a_model_without_a_shared_head_is_refused():
    with pytest.raises(ValueError, match="shared_head=True"):
        kb.early_exit(kb.load(FIXTURES / "resnet_dt.keras"))
