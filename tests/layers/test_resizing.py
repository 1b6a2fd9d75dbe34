"""Resizing by matrix products, against the kernels of Keras's own layer."""

import keras
import numpy as np
import pytest

from keras_boostres.layers.resizing import resizing_by_products


@pytest.mark.parametrize("crops", [False, True])
@pytest.mark.parametrize("shape", [(12, 10), (5, 7), (41, 23), (19, 64)])
@pytest.mark.parametrize(
    ("interpolation", "antialias"), [("bicubic", False), ("bicubic", True), ("bilinear", True)]
)
def test_products_give_tensorflows_pixels(interpolation, antialias, shape, crops):
    layer = keras.layers.Resizing(12, 10, interpolation, crops, antialias=antialias)
    images = np.random.default_rng(0).uniform(0, 255, (2, *shape, 3)).astype("float32")
    expected = layer(images)
    with resizing_by_products(layer):
        assert "transform_images" in vars(layer)
        np.testing.assert_allclose(layer(images), expected, atol=0.01)
    assert "transform_images" not in vars(layer)
