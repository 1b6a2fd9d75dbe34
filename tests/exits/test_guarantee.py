"""The guarantee counts each row once, and ends when the model changes."""

import itertools
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from families import FIXTURES
from keras import layers, ops
from small_classifiers import X, mlp, with_exits

import keras_boostres as kb


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return mlp(layers.Dense(3, "softmax"), blocks=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": np.tile(X[:150], (10, 1))}, "It has 150. Copies"),
        ({"data": tf.data.Dataset.from_tensor_slices(X[:150]).repeat(4).batch(200)}, "It has 150"),
        ({"data": X[:550], "validation_data": X[:500].astype(float)}, "It has 50"),
    ],
)
def test_a_row_counts_once_and_never_both_fits_and_calibrates(model, options, message):
    with pytest.raises(ValueError, match=message):
        kb.early_exit(model, **options, batch_size=500, verbose=0)


def test_endless_data_is_read_only_so_far(model, monkeypatch):
    monkeypatch.setattr("keras_boostres.exits.sampling.MAX_ROWS_READ", 1000)
    batches = ((np.random.default_rng(seed).normal(size=(250, 4)),) for seed in itertools.count())
    with pytest.warns(UserWarning, match="only its first 1,000 rows"):
        assert with_exits(model, batches).guarantee["rows"] == 400


def test_a_file_holds_no_number_of_any_row(model, tmp_path):
    with_exits(model, X[:300], batch_size=300).save(tmp_path / "fast.keras")
    with zipfile.ZipFile(tmp_path / "fast.keras") as file:
        probe = np.load(file.open("assets/probe.npz"))
        assert not np.isin(probe["input_0"], X).any()
    assert sum(exit.count_params() for exit in kb.load(tmp_path / "fast.keras").exits) == 5 * 3 + 3


def test_new_weights_end_the_guarantee_of_a_shared_head_and_its_file(tmp_path):
    model = kb.load(FIXTURES / "resnet_dt_shared.keras")
    quick = kb.early_exit(model, validation_data=X[:400], max_disagreement=0.02, verbose=0)
    quick.save(tmp_path / "before.keras")
    assert kb.load(tmp_path / "before.keras").guarantee == quick.guarantee
    assert quick.guarantee["rows"] == 300

    model.trainable_weights[0].assign_add(ops.ones_like(model.trainable_weights[0]))
    quick.save(tmp_path / "after.keras")
    assert quick.guarantee is kb.load(tmp_path / "after.keras").guarantee is None
    assert "Guarantee: none" in str(quick.report(X[:32], verbose=0))


@keras.saving.register_keras_serializable("tests")
class EditedBlock(layers.Layer):
    edit = None

    def build(self, shape):
        self.attention, self.dense = layers.MultiHeadAttention(1, 2), layers.Dense(2, "tanh")
        self.attention.build(shape, shape)
        self.dense.build(shape)

    def call(self, x):
        y = self.attention(x, x)
        x = x + (0.5 * y + 0.5 * y if self.edit == "before the exit" else y)
        y = self.dense(x)
        return x + {"after the exit": 0.25 * y + 0.25 * y, "in meaning": y}.get(self.edit, 0.5 * y)


@pytest.fixture(scope="module")
def saved_transformer(tmp_path_factory):
    keras.utils.set_random_seed(0)
    blocks = [EditedBlock() for _ in range(3)]
    ends = [layers.Flatten(), layers.Dense(2, "softmax")]
    fast = with_exits(
        keras.Sequential([keras.Input((2, 2)), *blocks, *ends]), SEQUENCES, batch_size=500
    )
    fast.save(file := tmp_path_factory.mktemp("edited") / "fast.keras")
    assert fast.exit_stages(SEQUENCES, 500).mean() < 2.5
    return file, fast.guarantee, fast.predict_on_batch(SEQUENCES)


SEQUENCES = X.reshape(-1, 2, 2)


@pytest.mark.parametrize("edit", ["before the exit", "after the exit"])
def test_code_that_was_only_rearranged_moves_no_exit(saved_transformer, edit, monkeypatch):
    file, guarantee, answers = saved_transformer
    monkeypatch.setattr(EditedBlock, "edit", edit)
    fast = kb.load(file)
    assert fast.guarantee == guarantee
    np.testing.assert_allclose(fast(SEQUENCES), answers, atol=1e-4)


def test_code_that_computes_otherwise_ends_the_guarantee_and_the_exits(
    saved_transformer, monkeypatch
):
    monkeypatch.setattr(EditedBlock, "edit", "in meaning")
    with pytest.warns(UserWarning, match="no longer compute what they did"):
        fast = kb.load(saved_transformer[0])
    assert fast.guarantee is None
    np.testing.assert_allclose(fast.predict_on_batch(SEQUENCES), fast.model(SEQUENCES), atol=1e-6)
