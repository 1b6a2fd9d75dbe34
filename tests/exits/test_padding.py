"""Padding is cut only where the model is shown to ignore it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_boostres._outputs import OutputMeaning
from keras_boostres.exits.padding import (
    Padding,
    find_paddings,
    in_trimmed_batches,
    trimmed,
    trimmed_rows,
)
from keras_boostres.exits.preparation import ignored_paddings
from keras_boostres.exits.sampling import keys_of

LENGTHS = np.array([3, 1, 6, 4, 3, 2])
IS_REAL = np.arange(8) < LENGTHS[:, None]
TOKENS = np.random.default_rng(0).integers(2, 9, (6, 8)) * IS_REAL


def tokens():
    return keras.Input((None,), dtype="int32")


def embedded(x, **options):
    return layers.Embedding(9, 3, keras.initializers.RandomNormal(0, 1, seed=0), **options)(x)


def mean_of(x, **options):
    return layers.GlobalAveragePooling1D()(x, **options)


def paddings_of(inputs, outputs, *rows):
    model = keras.Model(inputs, outputs)

    def run(batch):
        return np.asarray(model(keras.tree.pack_sequence_as(inputs, list(batch.values()))))

    state = {f"{index}": each for index, each in enumerate(rows)}
    return find_paddings(run, keras.tree.flatten(inputs), state)


@pytest.mark.parametrize("is_on_the_left", [False, True])
def test_masked_zeros_are_padding_on_the_side_where_they_are(is_on_the_left):
    x = tokens()
    rows = TOKENS[:, ::-1] if is_on_the_left else TOKENS
    found = paddings_of(x, mean_of(embedded(x, mask_zero=True)), rows)
    assert found == (Padding("0", 0, is_on_the_left, ("0",)),)
    np.testing.assert_array_equal(found[0].lengths({"0": rows}), LENGTHS)


def test_a_mask_marks_the_padding_whatever_token_fills_it():
    x, mask = tokens(), tokens()
    pooled = mean_of(embedded(x), mask=ops.cast(mask, "bool"))
    found = paddings_of([x, mask], pooled, np.where(IS_REAL, TOKENS, 1), IS_REAL.astype("int32"))
    assert found == (Padding("1", 0, False, ("0", "1")),)


def test_two_sequences_are_cut_each_by_its_own_padding():
    x, y = tokens(), keras.Input((None, 2))
    pooled = [mean_of(embedded(x, mask_zero=True)), mean_of(layers.Masking(-1.0)(y))]
    series = np.where(IS_REAL[::-1, :, None], np.random.normal(size=(6, 8, 2)), -1).astype(
        "float32"
    )
    found = paddings_of([x, y], layers.concatenate(pooled), TOKENS, series)
    assert set(found) == {Padding("0", 0, False, ("0",)), Padding("1", -1, False, ("1",))}


@pytest.mark.parametrize(
    "reading",
    [
        lambda x: mean_of(embedded(x)),
        lambda x: layers.GlobalMaxPooling1D()(ops.concatenate([embedded(x), -embedded(x)], 2)),
        lambda x: mean_of(
            layers.Conv1D(2, 3, padding="same")(embedded(x)), mask=ops.not_equal(x, 0)
        ),
    ],
)
def test_padding_that_reaches_the_answer_stays(reading):
    x = tokens()
    assert paddings_of(x, reading(x), TOKENS) == ()


def test_half_precision_hides_no_effect_of_padding(policy):
    policy("mixed_float16")
    x = tokens()
    head = layers.Dense(2, bias_initializer=keras.initializers.Constant(50), dtype="float32")
    model, rows = keras.Model(x, head(mean_of(embedded(x)))), {"0": TOKENS.astype("int32")}
    assert ignored_paddings(model, OutputMeaning("softmax", "linear"), rows) == ()


def test_batches_are_sorted_and_cut_and_a_copy_is_known_under_any_padding():
    paddings, rows = [Padding("0", 0, False, ("0",))], {"0": np.r_[TOKENS, np.zeros((1, 8), int)]}
    batches = in_trimmed_batches(rows, paddings, 3)
    assert [batch["0"].shape for batch in batches] == [(3, 3), (3, 6), (1, 8)]
    lengths = [row["0"].size for row in trimmed_rows(rows, paddings)]
    assert lengths == [*np.count_nonzero(TOKENS, axis=1), 8]
    assert trimmed({"0": ops.convert_to_tensor(TOKENS)}, paddings)["0"].shape == (6, 6)
    assert keys_of({"0": TOKENS}, paddings) == keys_of({"0": TOKENS[:, :6]}, paddings)
