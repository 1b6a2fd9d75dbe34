import io
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import FIXTURES, IMAGES, Y
from PIL import Image

import keras_boostres as kb
from keras_boostres.zoo.pretrained import CIFAR10_CLASSES, shipped_files


def test_shipped_models_label_files_as_their_exports_do(boostres, monkeypatch):
    one_model = {"resnet20_shrinkage": shipped_files("cifar10")["resnet20_shrinkage"]}
    monkeypatch.setattr("keras_boostres.zoo.pretrained.shipped_files", lambda _: one_model)
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, 4, 3), dtype="uint8")
    pixels = pixels.repeat(8, 1).repeat(8, 2)
    Path("more").mkdir()
    Image.fromarray(pixels[0]).save("=first.png")
    Image.fromarray(pixels[1]).convert("RGBA").save("more/second.PNG")
    table = pd.read_csv(io.StringIO(boostres("predict resnet20_shrinkage =first.png more")))
    assert table["file"].tolist() == ["'=first.png", "more/second.PNG"]

    assert boostres("zoo export") == "saved_models/resnet20_shrinkage/1\n"
    served = tf.saved_model.load("saved_models/resnet20_shrinkage/1")
    answer = served.signatures["serving_default"](images=pixels.astype("float32"))
    probabilities = answer["probabilities"].numpy()
    assert table["label"].tolist() == [CIFAR10_CLASSES[i] for i in probabilities.argmax(1)]
    assert table["probability"].tolist() == pytest.approx(probabilities.max(1), abs=1e-5)
    Path("notes.txt").write_text("no image")
    assert "Cannot decode notes.txt" in boostres("predict resnet20_shrinkage notes.txt")


@pytest.mark.parametrize(
    ("activation", "columns"),
    [
        ("sigmoid", {"label": [0, 1], "probability": [0.8808, 0.7503]}),
        (None, {"prediction": [-2, 1.1]}),
    ],
)
def test_one_unit_is_two_classes_or_a_number(activation, columns, boostres):
    head = keras.layers.Dense(1, activation)
    model = keras.Sequential(
        [keras.Input((None, None, 1)), keras.layers.GlobalMaxPooling2D(), head]
    )
    head.set_weights([np.full((1, 1), 3.1 / 255), np.array([-2.0])])
    model.save("model.keras")
    Image.new("RGB", (3, 2), "black").save("a.png")
    Image.new("RGB", (2, 5), "white").save("b.png")
    table = pd.read_csv(io.StringIO(boostres("predict model.keras a.png b.png")))
    assert table.drop(columns="file").round(4).to_dict("list") == columns


def test_report_numbers_a_folder_of_some_classes_as_the_model_does(boostres):
    pixels, labels = IMAGES[Y > 0].astype("uint8"), Y[Y > 0]
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(f"photos/{label}/{index}.png")
    model = FIXTURES / "resnet_shared.keras"
    accuracy = np.mean(np.argmax(kb.load(model)(pixels), axis=1) == labels)
    boostres(f"report {model} photos")
    assert f"accuracy</th><td>{accuracy:.4g}</td>" in Path("report.html").read_text()

    Path("photos/1").rename("photos/cats")
    assert "the classes ['cats']" in boostres(f"report {model} photos")
    assert "Call it from Python" in boostres(f"report {FIXTURES / 'dndf.keras'} photos")
