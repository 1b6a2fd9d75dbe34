import keras
import numpy as np
import pytest
import tensorflow as tf
from families import FIXTURES, IMAGES, X, Y, inputs_of
from keras import layers
from scipy import stats

import keras_boostres as kb
from keras_boostres.graphs.folding import with_norms_folded


def expected_exits(staged, confidence):
    is_sure = staged.max(axis=2) > confidence
    is_sure[-1] = True
    exits = is_sure.argmax(axis=0)
    return staged[exits, np.arange(len(exits))], exits + 1


def halfway(staged):
    """A threshold that half of the rows pass at the first stage."""
    return float(np.median(staged[0].max(axis=1)))


@pytest.mark.backends
@pytest.mark.parametrize(
    "name", [pytest.param("resnet_shared", marks=pytest.mark.slow), "resnet_dt_shared"]
)
def test_each_row_gets_its_first_confident_stage_whatever_its_batch(name):
    model, x = kb.load(FIXTURES / f"{name}.keras"), inputs_of(name)[:8]
    staged = kb.staged_predict(model, x)
    quick, (expected, exits) = (
        kb.early_exit(model, halfway(staged)),
        expected_exits(staged, halfway(staged)),
    )
    assert len(set(exits)) > 1
    np.testing.assert_array_equal(quick.exit_stages(x), exits)
    for size in (1, 8):
        np.testing.assert_allclose(quick.predict(x, size, verbose=0), expected, atol=1e-5)
    quick.compile(loss="sparse_categorical_crossentropy")
    loss = -np.log(expected[np.arange(8), Y[:8]]).mean() + keras.ops.convert_to_numpy(
        sum(model.losses)
    )
    assert quick.evaluate(x, Y[:8], verbose=0) == pytest.approx(loss, 1e-4)


@pytest.mark.backends
def test_folded_norms_follow_the_models_training(monkeypatch):
    images, rng = keras.Input((4, 4, 1)), np.random.default_rng(0)
    x = layers.BatchNormalization(name="folded")(layers.Conv2D(2, 3)(images))
    x = x + layers.Conv2D(2, 1)(x)
    outputs = layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(x))
    model = kb.boostify(keras.Model(images, outputs), shared_head=True)
    quick, pixels = kb.early_exit(model, 1), rng.normal(size=(5, 4, 4, 1)).astype("float32")
    quick.predict_on_batch(pixels)
    model.set_weights([rng.uniform(0.05, 0.3, w.shape) for w in model.get_weights()])
    expected = model.predict_on_batch(pixels)
    monkeypatch.setattr(model.get_layer("folded"), "call", None)
    np.testing.assert_allclose(quick.predict_on_batch(pixels), expected, rtol=1e-4)


def test_an_image_goes_on_alone_only_if_it_came_alone(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    model, seen = kb.load(FIXTURES / "resnet_shared.keras"), []
    staged = kb.staged_predict(model, IMAGES[:4])
    confidence = np.sort(staged[0].max(axis=1))[:2].mean()
    quick, last = kb.early_exit(model, confidence), model.get_layer("stack2_block1_relu")
    expected = expected_exits(staged, confidence)[0]
    np.testing.assert_allclose(quick.predict_on_batch(IMAGES[:4]), expected, atol=1e-5)
    monkeypatch.setattr(last, "call", lambda x, call=last.call: seen.append(len(x)) or call(x))
    np.testing.assert_allclose(quick(IMAGES[:4]), expected, atol=1e-5)
    quick(IMAGES[staged[0].max(axis=1).argmin(keepdims=True)])
    assert seen == [2, 1]


def test_a_global_policy_does_not_round_a_float32_models_kernels(policy):
    model = kb.load(FIXTURES / "resnet_shared.keras")
    expected = model(IMAGES[:2])
    policy("mixed_float16")
    for folded in (with_norms_folded(model), kb.early_exit(model, 1)):
        np.testing.assert_allclose(folded(IMAGES[:2]), expected, atol=1e-6)


def test_later_blocks_see_only_the_rows_that_are_left(monkeypatch):
    model, seen = kb.load(FIXTURES / "resnet_dt_shared.keras"), []
    quick, tree = (
        kb.early_exit(model, halfway(kb.staged_predict(model, X))),
        model.get_layer("tree2"),
    )
    at_once = kb.early_exit(model, 0)
    monkeypatch.setattr(tree, "call", lambda x, call=tree.call: seen.append(len(x)) or call(x))
    quick(X)
    at_once(X)
    assert seen == [24]


def test_it_saves_and_exports_with_its_class_names(tmp_path, layouts):
    inputs = keras.Input((4,), name="features")
    first = layers.Dense(4)(inputs)
    logits = kb.layers.SharedHead(3)([first, layers.Dense(4)(first)])
    model = kb.boostify(keras.Model(inputs, layers.Softmax()(logits)), shared_head=True)
    staged = kb.staged_predict(model, X)
    kb.early_exit(model, halfway(staged)).save(tmp_path / "model.keras")
    layouts.reset_mock()
    loaded = kb.load(tmp_path / "model.keras")
    loaded.model.class_names = ["a", "b", "c"]
    served = tf.saved_model.load(kb.export(loaded, tmp_path))
    assert layouts.call_count == 2  # once to load it, and once with constant weights to export it
    answer = served.signatures["serving_default"](features=tf.constant(X))
    expected = expected_exits(staged, halfway(staged))[0]
    np.testing.assert_allclose(answer["probabilities"], expected, atol=1e-5)
    assert b"".join(answer["label"].numpy()).decode() == "".join(
        "abc"[i] for i in expected.argmax(1)
    )


def test_labelled_rows_choose_the_lowest_threshold_whose_loss_is_bounded(monkeypatch):
    model, x = kb.load(FIXTURES / "resnet_dt_shared.keras"), np.random.normal(size=(600, 4))
    staged = kb.staged_predict(model, x)
    y = np.where(np.arange(600) % 4, staged[-1].argmax(1), 0)
    monkeypatch.setattr("keras_boostres.exits.planning.MIN_SPEEDUP", 0)
    quick = kb.early_exit(model, validation_data=(x, y), max_accuracy_loss=0.01, verbose=0)

    def bound(confidence):
        lost = (expected_exits(staged, confidence)[0].argmax(1) != y) & (staged[-1].argmax(1) == y)
        return stats.binomtest(lost.sum(), 600, alternative="less").proportion_ci(0.95).high

    threshold = quick.record.plan.threshold
    assert bound(threshold) <= 0.01 < bound(threshold - 0.005)
    with pytest.raises(ValueError, match="needs at least 598 rows"):
        kb.early_exit(model, validation_data=(x[:120], y[:120]))


def test_a_model_without_a_shared_head_is_refused():
    with pytest.raises(ValueError, match="shared_head=True"):
        kb.early_exit(kb.load(FIXTURES / "resnet_dt.keras"))
