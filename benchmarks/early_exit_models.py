"""The pretrained classifiers of early_exit.py, each with its rows.

They need keras-hub and a version of tokenizers before 1.0, and download from the Hugging Face hub.
Each function returns the model and three sets of `(inputs, labels)`: to fit exits on, to calibrate
on and to test on.
"""

import io

import keras
import keras_hub
import numpy as np
import pandas as pd
import safetensors.numpy
import tokenizers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegressionCV

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 48
MEAN, DEVIATION = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def distilbert(data, cache):
    """The model has seen SST-2's training split, so it is calibrated and tested on the others."""
    model = keras_hub.models.TextClassifier.from_preset(
        f"hf://{SST2}", num_classes=2, preprocessor=None
    )
    weights = safetensors.numpy.load_file(hf_hub_download(SST2, "model.safetensors"))
    for layer, name in [(model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier")]:
        layer.set_weights([weights[f"{name}.weight"].T, weights[f"{name}.bias"]])
    tokenizer = tokenizers.BertWordPieceTokenizer(hf_hub_download(SST2, "vocab.txt"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)

    def encoded(rows):
        ids = np.array([each.ids for each in tokenizer.encode_batch(list(rows["text"]))], "int32")
        return {"token_ids": ids, "padding_mask": (ids > 0).astype("int32")}, rows["target"].values

    table = pd.read_parquet(data / "text/sst2.parquet").sample(frac=1, random_state=0)
    seen, unseen = table[table["split"] == "train"], table[table["split"] != "train"]
    return model, *map(encoded, [seen[:3000], unseen[:1200], unseen[1200:]])


def dinov2(data, cache):
    backbone = keras_hub.models.Backbone.from_preset(
        "hf://facebook/dinov2-small", image_shape=(112, 112, 3)
    )
    images = keras.Input((112, 112, 3), name="images")
    pixels = keras.layers.Normalization(mean=MEAN, variance=DEVIATION**2)(images)
    features = keras.Model(images, backbone({"images": pixels})[:, 0])
    return _with_linear_head(features, data, cache / "dinov2.npz")


def resnet18(data, cache):
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    images = keras.Input((160, 160, 3), name="images")
    pixels = keras.layers.Normalization(mean=MEAN, variance=DEVIATION**2)(images)
    features = keras.Model(images, keras.layers.GlobalAveragePooling2D()(backbone(pixels)))
    return _with_linear_head(features, data, cache / "resnet18.npz")


def flowers(data, size):
    def squares(rows):
        pictures = (Image.open(io.BytesIO(file)).convert("RGB") for file in rows["image"])
        return np.stack([ImageOps.fit(p, (size, size)) for p in pictures]), rows["label"].values

    table = pd.read_parquet(data / "images/flowers.parquet").sample(frac=1, random_state=0)
    train, test = table[table["split"] == "train"], table[table["split"] == "test"]
    return [squares(rows) for rows in (train[:1870], train[1870:], test)]


def _with_linear_head(features, data, file):
    """The head is a logistic regression on the first set of rows, and is kept in `file`."""
    splits = flowers(data, features.input_shape[1])
    if not file.exists():
        x, y = splits[0]
        fitted = LogisticRegressionCV(Cs=5, cv=3, scoring="neg_log_loss", max_iter=500)
        fitted.fit(features.predict(x, verbose=0), y)
        np.savez(file, fitted.coef_.T, fitted.intercept_)
    head = keras.layers.Dense(5, "softmax")
    model = keras.Model(features.input, head(features.output))
    head.set_weights(list(np.load(file).values()))
    return model, *splits
