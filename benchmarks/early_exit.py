"""Accuracy against time under early exit: python benchmarks/early_exit.py DATA MODEL [PICTURE]

MODEL is resnet20_shared, or resnet18: timm's ImageNet weights, which keras-hub downloads
and safetensors reads. At confidence 1 no row stops, which shows what folding the norms saves.
"""

import functools
import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from common import RESULTS, median_seconds, record
from matplotlib.figure import Figure

import keras_boostres as kb

BATCH, TIMED_BATCHES, CONFIDENCES = 250, 4, [0.6, 0.8, 0.9, None, 1]
splits = kb.data.read_images(Path(sys.argv[1], "images", "cifar10"))


def resnet20_shared():
    return kb.zoo.resnet20_shared(weights="cifar10"), splits["test"]


def resnet18():
    """Frozen, at 64 pixels: a new head on 10,000 images, and then the adapters alone."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    images = keras.Input((32, 32, 3), name="images")
    mean, deviation = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    x = keras.layers.Resizing(64, 64)(
        keras.layers.Normalization(mean=mean, variance=deviation**2)(images)
    )
    features = keras.layers.GlobalAveragePooling2D()(backbone(x))
    x, y = splits["train"].pixels[:10_000], splits["train"].labels[:10_000]
    head = keras.Sequential([keras.layers.Dense(10, "softmax")])
    head.compile("adam", "sparse_categorical_crossentropy")
    head.fit(keras.Model(images, features).predict(x, BATCH, verbose=0), y, epochs=15, verbose=0)
    model = keras.Model(images, head.layers[0](features))
    model.trainable = False
    boosted = kb.boostify(model, shared_head=True, module_weights="equal")
    boosted.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 626)),
        "sparse_categorical_crossentropy",
    )
    boosted.fit(x, y, epochs=2, verbose=0)
    return boosted, kb.data.Images(splits["test"].pixels[:2000], splits["test"].labels[:2000])


def measure(name):
    keras.utils.set_random_seed(0)
    model, test = {"resnet20_shared": resnet20_shared, "resnet18": resnet18}[name]()
    exits = {quick.confidence: quick for quick in (kb.early_exit(model, c) for c in CONFIDENCES)}
    calls = {key: tf.function(each) for key, each in {"full": model, **exits}.items()}
    batches = tf.split(test.pixels.astype("float32"), len(test) // BATCH)

    def classes(call, count=None):
        return np.concatenate([np.argmax(call(batch), axis=1) for batch in batches[:count]])

    seconds = median_seconds(
        {k: functools.partial(classes, c, TIMED_BATCHES) for k, c in calls.items()}, 3
    )
    for key, call in calls.items():
        accuracy, time = np.mean(classes(call) == test.labels), seconds[key] / seconds["full"]
        yield {"model": name, "confidence": key, "accuracy": accuracy, "time": round(time, 3)}


record(f"early_exit_{sys.argv[2]}", measure(sys.argv[2]))
for picture in sys.argv[3:]:
    files = sorted(RESULTS.glob("early_exit_*.jsonl"))
    figure = Figure((6.4, 2.8), layout="constrained")
    for ax, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
        full, *rows = map(json.loads, file.read_text().splitlines())
        points = [(100 * row["time"], 100 * row["accuracy"]) for row in [*rows, full]]
        ax.plot(*zip(*points, strict=True), "o-", markersize=4)
        for row, point in zip([*rows, full], points, strict=True):
            ax.annotate(row["confidence"], point, (0, -12), textcoords="offset points", size=8)
        ax.margins(0.15)
        ax.set(title=full["model"], xlabel="% of the full model's time", ylabel="test accuracy, %")
    figure.savefig(picture, dpi=110)
