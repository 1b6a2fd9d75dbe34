"""Every path may be a store's URL. TensorFlow's ram:// stands in for a bucket."""

import io
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from families import FIXTURES, IMAGES, TABLE, Y
from PIL import Image

import keras_boostres as kb

gfile = tf.io.gfile


@pytest.fixture
def bucket(boostres):
    yield f"ram://{uuid.uuid4().hex}"
    assert not list(Path().iterdir()), "nothing may land on the local disk"


def put(path, content):
    gfile.makedirs(path.rpartition("/")[0])
    with gfile.GFile(path, "wb") as file:
        file.write(content)


def test_tables_models_and_exports(boostres, bucket):
    table, model = f"{bucket}/t.csv", f"{bucket}/m.keras"
    put(table, TABLE.to_csv(index=False).encode())
    put(model, (FIXTURES / "classifier_2.keras").read_bytes())
    assert "Error" not in boostres(f"predict {model} {table} --out {bucket}/out.csv")
    predictions = pd.read_csv(io.StringIO(gfile.GFile(f"{bucket}/out.csv").read()))
    assert (
        predictions["label"].tolist() == np.load(FIXTURES / "classifier_2.npy").argmax(1).tolist()
    )

    put(model, (FIXTURES / "dndf.keras").read_bytes())
    put(f"{bucket}/served/1/saved_model.pb", b"an earlier version")
    assert boostres(f"export {model} {bucket}/served") == f"{bucket}/served/2\n"
    assert "serving_default" in tf.saved_model.load(f"{bucket}/served/2").signatures
    assert "never overwritten" in boostres(f"export {model} {bucket}/served/1")
    assert "not implemented" in boostres(f"export {model} nosuch://served")


@pytest.mark.slow
def test_searches_and_updates(boostres, bucket):
    table, model = f"{bucket}/t.csv", f"{bucket}/m.keras"
    put(table, TABLE.assign(y=Y).to_csv(index=False).encode())
    options = f"--trials 1 --max-steps 1 --out {model} --folder {bucket}/trials"
    assert "Error" not in boostres(f"tune {table} --target y {options}")
    assert gfile.listdir(f"{bucket}/trials")
    assert "Error" not in boostres(f"update {model} {table}")
    assert len(kb.load(Path(model)).predict(TABLE)) == len(TABLE)


def test_images_recipes_checkpoints_and_weights(boostres, bucket):
    for index, (pixels, label) in enumerate(zip(IMAGES[:9], Y, strict=False)):
        Image.fromarray(pixels[..., 0].astype("uint8")).save(content := io.BytesIO(), "png")
        put(f"{bucket}/photos/c{label}/{index}.png", content.getvalue())
    recipe = b"[model]\nname='resnet'\ndepth=8\nfrozen_stacks=3\n[training]\nepochs=1"
    put(f"{bucket}/own.toml", recipe)
    run = f"zoo run {bucket}/own.toml --data {bucket}/photos --out {bucket}/runs"
    results = f"{bucket}/runs/own/resnet"
    printed = f"results: {results}\nmodel: {results}/seed-0/model.keras\n"
    assert boostres(run) == boostres(run) == printed
    model = f"{bucket}/runs/own/resnet/seed-0/model.keras"
    assert f"{bucket}/photos/c0/0.png,c" in boostres(f"predict {model} {bucket}/photos")
    loaded = kb.zoo.resnet(8, input_shape=(4, 4, 3), num_classes=3, weights=model)
    assert (loaded.get_weights()[0] == kb.load(model).get_weights()[0]).all()


def test_the_graph_is_written_last_and_a_failed_upload_leaves_no_version(bucket, monkeypatch):
    copied = []

    def copy(source, target, copy=gfile.copy):
        copied.append(Path(source).name)
        if copied[-1] == "saved_model.pb":
            raise OSError("the connection is lost")
        copy(source, target)

    monkeypatch.setattr(gfile, "copy", copy)
    with pytest.raises(OSError, match="connection"):
        kb.export(kb.load(FIXTURES / "dndf.keras"), f"{bucket}/served")
    assert {"variables.index", "tf_serving_warmup_requests"} < set(copied)
    assert not gfile.exists(f"{bucket}/served/1/variables/variables.index")
