import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import keras_boostres as kb
from keras_boostres.layers.image_input import class_names_of, record_class_names


@pytest.mark.filterwarnings("ignore:No exit .* saves enough time")
def test_from_a_folder_to_a_saved_and_exported_model(boostres, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (130, 4, 4, 3), "uint8")
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / "photos" / f"{number}.png")
    x = kb.layers.ImageInput(1 / 255)(images := keras.Input((4, 4, 3), name="images"))
    for _ in range(2):
        x = x + layers.Conv2D(3, 1)(x)
    model = keras.Model(images, layers.Dense(2, "softmax")(layers.GlobalAveragePooling2D()(x)))
    record_class_names(model, ["cat", "dog"])
    model.save(tmp_path / "model.keras")

    assert "needs at least 399 rows" in boostres("early-exit model.keras photos")
    assert "would replace" in boostres("early-exit model.keras photos --out model.keras")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.keras", "photos"]

    options = "--max-disagreement 0.1 --out fast.keras --export served"
    assert "at most 10.00% change class" in boostres(f"early-exit model.keras photos {options}")
    served = tf.saved_model.load(tmp_path / "served" / "1").signatures["serving_default"]
    answers, fast = served(images=tf.constant(pixels, "float32")), kb.load(tmp_path / "fast.keras")
    np.testing.assert_allclose(answers["probabilities"], fast(pixels), atol=1e-5)
    np.testing.assert_array_equal(
        answers["label"], np.take([b"cat", b"dog"], np.argmax(fast(pixels), 1))
    )
    assert fast.class_names == class_names_of(kb.truncate(fast, 1)) == ("cat", "dog")
    assert boostres("predict fast.keras photos").count("\n") == 131
