"""Random functional models answer the same after every conversion, and stay as they were.

The conversions check themselves, but on rows of their own choosing. These tests use other rows, and
look at what those checks cannot see: ties, freezing, penalties and saving.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_boostres as kb

WIDTH = 4
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(does not support masking|No exit|Skipping nested)"
)


class RandomModel:
    """Draws masks, shared layers, nesting, frozen parts, and several inputs and outputs."""

    def __init__(self, seed):
        self.rng, self.denses = np.random.default_rng(seed), []
        keras.utils.set_random_seed(seed)
        tokens = keras.Input((5,), dtype="int32", name="tokens")
        extra = keras.Input((WIDTH,), name="extra")
        x = layers.Embedding(9, WIDTH, keras.initializers.RandomNormal(0, 1), mask_zero=True)(
            tokens
        )
        for _ in range(2):
            x = self.nested()(x) if self.flip() else self.block(x)
        pooled = layers.GlobalAveragePooling1D()(self.block(x))
        head = layers.Dense(3, self.rng.choice(["softmax", "linear"]), kernel_regularizer="l2")
        inputs = {"tokens": tokens, "extra": extra} if self.flip() else [tokens, extra]
        output = head(layers.concatenate([pooled, self.dense()(extra)]))
        self.classifier = keras.Model(inputs, output)
        self.with_features = keras.Model(inputs, {"classes": output, "features": pooled})

    def flip(self):
        return self.rng.random() < 0.5

    def dense(self):
        if not self.denses or self.rng.random() < 0.7:
            self.denses.append(layers.Dense(WIDTH, "tanh", bias_initializer="normal"))
            self.denses[-1].build((None, WIDTH))
            self.denses[-1].bias.trainable = self.flip()
        return self.denses[self.rng.integers(len(self.denses)) if self.flip() else -1]

    def block(self, x):
        dense = self.dense()
        branch = layers.TimeDistributed(dense)(x) if self.rng.random() < 0.2 else dense(x)
        x = layers.Add()([branch, x]) if self.rng.random() < 0.7 else x + branch
        return layers.LayerNormalization()(x) if self.flip() else x

    def nested(self):
        inputs = keras.Input((5, WIDTH))
        model = keras.Model(inputs, self.block(inputs))
        if self.flip():
            model.trainable = False
        return keras.Sequential([model, layers.Dropout(0.5)]) if self.flip() else model

    def rows(self, count):
        is_real = np.arange(5) < self.rng.integers(1, 6, (count, 1))
        tokens = (self.rng.integers(1, 9, (count, 5)) * is_real).astype("int32")
        return {"tokens": tokens, "extra": self.rng.normal(size=(count, WIDTH)).astype("float32")}


def assert_same(actual, expected):
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected
    )


def own_weights(model):
    """Those that came from the original, as sorted `(first value, is trainable)` pairs."""
    weights = [w for w in model.weights if w.name != "theta" and "adapter" not in w.path]
    return sorted((float(np.ravel(w)[0]), w.trainable) for w in weights)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return kb.load(folder / "model.keras")


def keras_can_reload(model, folder):
    """It cannot where a layer is used both inside and outside a nested model."""
    try:
        return bool(reloaded(model, folder))
    except ValueError:
        return False


def served(model, folder, rows):
    loaded = tf.saved_model.load(kb.export(model, folder))
    return loaded.signatures["serving_default"](**{n: tf.constant(x) for n, x in rows.items()})


@pytest.mark.filterwarnings("ignore:No exit .* saves enough time")
@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
)
def test_every_conversion(seed, tmp_path):
    drawn = RandomModel(seed)
    model, x = drawn.classifier, drawn.rows(16)
    before, expected = own_weights(model), drawn.with_features(x)

    boosted = kb.boostify(drawn.with_features)
    shared = kb.boostify(model, shared_head=True)
    options = {"activation": "softmax", "verbose": 0}
    fast = kb.early_exit(model, data=drawn.rows(250), max_disagreement=0.05, **options)
    assert_same(boosted(x), expected)
    assert_same(kb.truncate(shared, 3)(x), expected["classes"])
    assert_same(kb.early_exit(shared, 1, **options)(x), expected["classes"])
    assert_same(kb.truncate(fast, 3)(x), expected["classes"])
    answers, is_late = fast(x).numpy(), fast.exit_stages(x) == 3
    assert_same(answers[is_late], expected["classes"].numpy()[is_late])
    for copy in (boosted, shared):
        assert own_weights(copy) == before
        assert not set(map(id, copy.weights)) & set(map(id, model.weights))
        assert_same(sum(copy.losses), sum(model.losses))

    # Saving and exporting are slow, so the results take turns.
    result = [boosted, shared, fast][seed % 3]
    loaded = reloaded(result, tmp_path) if keras_can_reload(model, tmp_path) else result
    outputs = served(loaded, tmp_path / "served", x)
    if result is not boosted:  # Known logits are served beside their probabilities.
        outputs = outputs["logits"] if "logits" in outputs else outputs.popitem()[1]
    assert_same(outputs, result(x))
    assert own_weights(model) == before
