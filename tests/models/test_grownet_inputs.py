"""GrowNet where any Keras model goes: in other models and loops, on any input."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

import keras_boostres as kb

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(256, 3)) * [1, 100, 1] + [0, 5000, 0]).astype("float32")
Y = (X[:, 1] > 5000).astype("int32")
SHOPS = 2**24 + RNG.integers(4, size=(256, 1))  # float32 cannot tell them apart
NAMED, Y_NAMED = {"size": X[:, :1], "shop": SHOPS}, (SHOPS[:, 0] % 2 == (X[:, 0] > 0)).astype(int)
SMALL = {"num_stages": 2, "hidden_units": 8}


def accuracy(model, x=X, y=Y):
    return np.mean(np.argmax(model(x), axis=1) == y)


def compiled(*arguments, metrics=None, eager=True, **options):
    """A few eager steps are over before a trace would be."""
    model = kb.zoo.grownet(*arguments, **SMALL | options)
    model.compile(metrics=metrics, run_eagerly=eager, steps_per_execution=1)
    return model


def named_stem():
    size, shop = keras.Input((1,), name="size"), keras.Input((1,), dtype="int32", name="shop")
    embedded = keras.layers.Flatten()(keras.layers.Embedding(4, 4, "normal")(shop % 4))
    features = keras.layers.Concatenate()(
        [size, keras.layers.BatchNormalization(momentum=0.5)(embedded)]
    )
    return keras.Model([size, shop], kb.layers.EnsembleDense(8, 2)(features))


@pytest.mark.jax
def test_a_fresh_one_learns_raw_features_inside_another_model():
    inner = kb.zoo.grownet(3, dropout=0.1, **SMALL)
    model = keras.Sequential([keras.Input((3,)), inner])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(X, Y, epochs=5, verbose=0)
    assert accuracy(model) > 0.9
    assert inner.count_stages() == 2


def test_fit_goes_on_from_where_train_on_batch_left_it():
    model = compiled(3)
    losses = [model.train_on_batch(X, Y) for _ in range(8)]
    assert losses[-1] < 0.7 * losses[0]
    assert model.fit(X, Y, 256, epochs=1, verbose=0).history["loss"][0] < losses[-1]
    assert model.count_stages() == 2


@pytest.mark.parametrize("training", [True, pytest.param(None, marks=pytest.mark.slow)])
def test_a_fresh_one_learns_in_a_loop_of_ones_own(training):
    model, optimizer = kb.zoo.grownet(3, **SMALL), keras.optimizers.Adam(0.05)
    x = (X - X.mean(0)) / X.std(0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(Y, model(x, training=training))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    optimizer.build(model.trainable_weights)
    for _ in range(20):
        step()
    assert accuracy(model, x) > 0.9


def test_binary_metrics_match_scikit_learns_for_numbers_and_one_hot_labels():
    noisy = Y ^ (np.arange(256) % 5 == 0)
    of_both = keras.metrics.F1Score("macro", name="f1")
    model = compiled(3)
    model.fit(X, np.eye(2)[noisy], 256, epochs=1, verbose=0)
    model.chain.output_kernels.assign(20 * model.chain.output_kernels)  # AUC's bins are coarse
    p = np.asarray(model(X))
    expected = {
        "loss": metrics.log_loss(noisy, p),
        "accuracy": metrics.accuracy_score(noisy, p.argmax(1)),
        "auc": metrics.roc_auc_score(noisy, p[:, 1]),
        "precision": metrics.precision_score(noisy, p.argmax(1)),
        "recall": metrics.recall_score(noisy, p.argmax(1)),
        "f1": metrics.f1_score(noisy, p.argmax(1), average="macro"),
    }
    for y in (noisy, np.eye(2)[noisy]):
        model.compile(metrics=["accuracy", "auc", "precision", "recall", of_both], run_eagerly=True)
        logs = model.evaluate(X, y, 256, verbose=0, return_dict=True)
        assert logs == pytest.approx(expected, abs=0.005)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.epochs = x, y, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"features": self.x[index::4]}, self.y[index::4]

    def on_epoch_end(self):
        self.epochs += 1


@pytest.mark.backends
def test_class_weights_with_text_keys_apply_to_a_py_dataset_of_one_hot_labels():
    model = compiled(3, "multiclass", num_classes=3, eager=keras.backend.backend() != "jax")
    batches = Batches(np.zeros((240, 3)), np.eye(3)[np.arange(240) % 3])
    model.fit(batches, class_weight={"0": 1, "2": 8}, epochs=1, verbose=0)
    np.testing.assert_allclose(model.predict(X[:1] * 0, verbose=0)[0], [0.1, 0.1, 0.8], atol=0.03)
    assert batches.epochs >= 2  # one for each pass
    for wrong in ({"cat": 2}, {3: 2}, {0: -1}):
        with pytest.raises(ValueError, match="class_weight"):
            model.fit(X, Y, epochs=1, class_weight=wrong)


def test_multilabel():
    y = np.c_[Y, X[:, 0] > 0, Y]
    model = compiled(3, "multilabel", num_outputs=3, metrics=["accuracy"])
    model.fit(X, y, 64, epochs=1, verbose=0)
    right = np.mean((np.asarray(model(X)) > 0.5) == y)
    assert model.evaluate(X, y, 256, verbose=0)[1] == pytest.approx(right)
    assert right > 0.75  # a constant gets half right


@pytest.mark.jax
def test_a_stem_of_named_inputs_trains_saves_and_truncates(tmp_path):
    stem = named_stem()
    model, first = compiled(stem=stem, members=2, dropout=0.1, eager=False), stem.get_weights()
    model.fit([X[:, :1], SHOPS], Y_NAMED, epochs=4, verbose=0)
    assert accuracy(model, NAMED, Y_NAMED) > 0.9
    pairs = zip(first, stem.weights, strict=True)
    assert [new.name for old, new in pairs if (old == new.numpy()).all()] == ["gains"]
    model.save(tmp_path / "model.keras")
    stages = kb.staged_predict(kb.load(tmp_path / "model.keras"), NAMED)
    np.testing.assert_allclose(stages[1], model(NAMED), atol=1e-5)
    assert np.abs(stages[0] - stages[1]).max() > 0.01


def test_a_stems_inputs_are_the_exports(tmp_path):
    model = compiled(stem=named_stem(), members=2)
    model.fit(NAMED, Y_NAMED, 256, epochs=1, validation_split=0.1, verbose=0)
    served = tf.saved_model.load(kb.export(model, tmp_path / "model"))
    answer = served.signatures["serving_default"](size=X[:, :1], shop=SHOPS.astype("int32"))
    np.testing.assert_allclose(answer["probabilities"], model(NAMED), atol=1e-5)


@pytest.mark.parametrize(("frozen", "correct_every"), [(True, 1), (False, None)])
def test_only_a_corrective_pass_moves_a_stem_and_never_a_frozen_one(frozen, correct_every):
    stem = keras.Sequential([keras.Input((3, 4)), keras.layers.Conv1D(4, 2)])
    stem.trainable = not frozen
    x, first = RNG.normal(size=(256, 3, 4)), stem.get_weights()
    model = kb.zoo.grownet(stem=stem, correct_every=correct_every, **SMALL)
    optimizer = keras.optimizers.AdamW(0.02, weight_decay=0.5)
    model.compile(optimizer, run_eagerly=True, steps_per_execution=1)
    batches = tf.data.Dataset.from_tensors(({stem.inputs[0].name: x}, x[:, 1, 0] > 0))
    losses = model.fit(batches, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    np.testing.assert_equal(stem.get_weights(), first)


def test_stems_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match=r"keras\.Input"):
        kb.zoo.grownet(stem=keras.Sequential([keras.layers.Dense(2)]))
    with pytest.raises(ValueError, match="members=3"):
        kb.zoo.grownet(stem=named_stem(), members=3)
    with pytest.raises(ValueError, match="`stem`"):
        compiled(3).fit(NAMED, Y)
