"""The checker notices each kind of difference, and forgives what no conversion could repeat."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_boostres.graphs.equivalence import (
    ConversionError,
    Reference,
    check_same_model,
    first_difference,
)

TABLE = [keras.Input((4,), name="x")]


def check(source, result, inputs=TABLE):
    def named(function):
        return lambda rows: {"y": function(rows["x"])}

    reference = Reference(named(source), tolerance=1e-4).with_batches(inputs)
    reference.check(named(result), "It", "Do this.")


def imputed(x):
    return np.nan_to_num(x, nan=3.0)


@pytest.mark.parametrize(
    ("result", "where"),
    [
        (lambda x: imputed(x) * 1.001, "one row alone"),
        (lambda x: imputed(x).squeeze(), r"one row alone: 'y' has the shape \(4,\)"),
        (lambda x: np.abs(imputed(x)), "negatives"),
        (lambda x: np.where(x == 0, 1, imputed(x)), "padding, zeros"),
        (np.nan_to_num, "NaN: 'y' is 0.0 where it should be 3.0"),
        (lambda x: x, "NaN: 'y' is nan"),
        (lambda x: imputed(x).reshape(1, 4), "fails on a batch"),
    ],
)
def test_a_difference_is_named(result, where):
    check(imputed, imputed)
    with pytest.raises(ConversionError, match=f"{where}.* Do this."):
        check(imputed, result)


def test_a_missing_output_is_named():
    reference = Reference(lambda rows: {"a": rows["x"], "b": rows["x"]}).with_batches(TABLE)
    with pytest.raises(ConversionError, match="no output 'b'"):
        reference.check(lambda rows: {"a": rows["x"]}, "It", "")


@pytest.mark.parametrize(
    ("dtype", "rows", "cells", "differs"),
    [(float, 2, 4, False), (float, 3, 1, True), (int, 4, 1, False), (int, 3, 3, True)],
)
def test_spared_are_rows_of_floats_and_cells_of_classes(dtype, rows, cells, differs):
    expected, actual = np.ones((2, 4, 4), dtype)
    actual[:rows, :cells] = 5
    assert bool(first_difference({"y": expected}, {"y": actual}, spared=0.5)) == differs


def test_rows_are_found_for_a_small_vocabulary_and_a_long_window():
    def source(tokens):
        return np.array([0.5, 2.0])[tokens][:, 100]

    with pytest.raises(ConversionError, match="one row alone"):
        check(source, lambda x: -source(x), [keras.Input((None,), dtype="int32", name="x")])


def test_chance_and_a_swallowed_nan_are_forgiven():
    rng, kernel = np.random.default_rng(0), np.ones((4, 2))
    check(lambda x: rng.normal(size=x.shape), lambda x: rng.normal(size=x.shape))
    check(lambda x: np.fmax(x @ kernel, 0), lambda x: np.maximum(x @ kernel, 0))


def test_a_source_that_accepts_nothing_is_refused():
    with pytest.raises(ConversionError, match="cannot be compared"):
        check(lambda x: x[:, 9], imputed)


def test_words_come_from_the_vocabulary_so_another_one_is_noticed():
    shop = keras.Input((3,), dtype="int64", name="shop")

    def model(words):
        return keras.Model(shop, keras.layers.IntegerLookup(vocabulary=words)(shop))

    check_same_model(model([150, 270]), model([150, 270]), shop, "It", "")
    with pytest.raises(ConversionError, match="differs"):
        check_same_model(model([150, 270]), model([270, 150]), shop, "It", "")


@pytest.mark.backends
def test_pytorchs_precision_is_full_during_a_check_and_then_as_it_was(request):
    if keras.backend.backend() != "torch":
        pytest.skip("This setting is PyTorch's.")
    matmul = pytest.importorskip("torch").backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", "none"))
    matmul.fp32_precision = "tf32"
    seen = set()
    check(lambda x: seen.add(matmul.fp32_precision) or x, lambda x: x)
    assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")


def test_tf32_is_off_while_either_side_runs_and_only_then():
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, set()

    def noting(x):
        seen.add(is_on())
        return x

    check(noting, noting)
    assert (seen, is_on()) == ({False}, True)
