"""Every path may be a store's URL. TensorFlow's ram:// stands in for a bucket."""

import io
import uuid
from pathlib import Path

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


def test_tables_models_exports_and_searches(boostres, bucket):
    table, model = f"{bucket}/t.csv", f"{bucket}/m.keras"
    put(table, TABLE.assign(y=Y).to_csv(index=False).encode())
    for command in [
        f"tune {table} --target y --trials 1 --max-steps 1 --out {model} --folder {bucket}/trials",
        f"update {model} {table}",
        f"predict {model} {table} --out {bucket}/out.csv",
    ]:
        assert "Error" not in boostres(command)
    assert gfile.listdir(f"{bucket}/trials")
    predictions = pd.read_csv(io.StringIO(gfile.GFile(f"{bucket}/out.csv").read()))
    assert predictions["label"].tolist() == kb.load(Path(model)).predict(TABLE).tolist()
    for version in (1, 2):
        assert boostres(f"export {model} {bucket}/served") == f"{bucket}/served/{version}\n"
    assert "serving_default" in tf.saved_model.load(f"{bucket}/served/2").signatures
    assert "never overwritten" in boostres(f"export {model} {bucket}/served/1")
    assert "not implemented" in boostres(f"export {model} nosuch://served")


def test_images_recipes_checkpoints_and_weights(boostres, bucket):
    for index, (pixels, label) in enumerate(zip(IMAGES[:9], Y, strict=False)):
        Image.fromarray(pixels[..., 0].astype("uint8")).save(content := io.BytesIO(), "png")
        put(f"{bucket}/photos/c{label}/{index}.png", content.getvalue())
    put(f"{bucket}/own.toml", b"[model]\nname='resnet'\ndepth=8\n[training]\nepochs=1")
    run = f"zoo run {bucket}/own.toml --data {bucket}/photos --out {bucket}/runs"
    assert boostres(run) == boostres(run) == f"results: {bucket}/runs/own/resnet\n"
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
