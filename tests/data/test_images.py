import io

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import keras_boostres as kb
from keras_boostres.data import image_decoding

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), "uint8")
LABELS = np.array([0, 0, 0, 0, 1, 1, 1, 1])


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def write_folders(root):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        folder = root / ["cat", "dog"][label]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.PNG").write_bytes(png(pixels))
    (root / "cat" / "notes.txt").write_text("not an image")
    (root / "cat" / "._0.PNG").write_text("a resource fork")


def one_pass(dataset):
    return np.concatenate([pixels for pixels, _ in dataset])


def test_class_folders_with_and_without_splits(tmp_path):
    write_folders(tmp_path / "Train")
    write_folders(tmp_path / "test")
    assert set(kb.data.read_images(tmp_path)) == {"train", "test"}
    images = kb.data.read_images(tmp_path / "Train")["train"]
    np.testing.assert_array_equal(images.pixels, PIXELS)
    np.testing.assert_array_equal(images.labels, LABELS)
    assert images.class_names == ["cat", "dog"]


def test_parquet_splits_come_from_a_column_or_file_names(tmp_path):
    table = pd.DataFrame({"Image": [{"bytes": png(p)} for p in PIXELS], "Label": LABELS + 1})
    table[:6].to_parquet(tmp_path / "train-0.parquet")
    table[6:].to_parquet(tmp_path / "test.parquet")
    table.assign(split=["Train"] * 6 + ["TEST"] * 2).to_parquet(tmp_path / "all.pq")
    for source in (tmp_path, tmp_path / "all.pq"):
        splits = kb.data.read_images(source)
        np.testing.assert_array_equal(splits["test"].pixels, PIXELS[6:])
        assert splits["test"].labels.tolist() == [1, 1]
        assert splits["train"].class_names == ["1", "2"]


def test_tensorflow_datasets_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    features = {
        "image": tfds.features.Image(shape=(6, 6, 3)),
        "label": tfds.features.ClassLabel(names=["cat", "dog"]),
    }
    public = tfds.core.visibility.DatasetType.TFDS_PUBLIC
    with tfds.core.visibility.set_availables_tmp([public]):
        tfds.dataset_builders.store_as_tfds_dataset(
            "pets",
            "1.0.0",
            tfds.features.FeaturesDict(features),
            {"train": tf.data.Dataset.from_tensor_slices({"image": PIXELS, "label": LABELS})},
            data_dir=tmp_path,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            disable_shuffling=True,
        )
        images = kb.data.read_images("pets", data_dir=tmp_path)["train"]
    np.testing.assert_array_equal(images.pixels, PIXELS)
    assert images.class_names == ["cat", "dog"]


def test_bad_sources_name_their_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds, "load", None)  # a mistyped path must not reach it
    with pytest.raises(ValueError, match="not a file, a folder"):
        kb.data.read_images("no/such/folder")
    with pytest.raises(ValueError, match="neither Parquet files nor class folders"):
        kb.data.read_images(tmp_path)
    write_folders(tmp_path)
    (tmp_path / "dog" / "wide.png").write_bytes(png(np.zeros((6, 9, 3), "uint8")))
    with pytest.raises(ValueError, match=r"wide\.png is \(6, 9\)"):
        kb.data.read_images(tmp_path)
    assert kb.data.read_images(tmp_path, size=(4, 5))["train"].pixels.shape == (9, 4, 5, 3)
    (tmp_path / "dog" / "wide.png").write_text("damaged")
    with pytest.raises(ValueError, match=r"Cannot decode .*wide\.png"):
        kb.data.read_images(tmp_path)
    monkeypatch.setattr(image_decoding, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is"):
        kb.data.read_images(tmp_path)


def test_split_is_disjoint_and_stratified():
    rest, held_out = kb.data.Images(PIXELS, LABELS).split(0.25)
    assert sorted(held_out.labels) == [0, 1]
    assert len({image.tobytes() for image in [*rest.pixels, *held_out.pixels]}) == 8


def test_augmentation_covers_exactly_its_shifts_and_flips():
    dot = np.zeros((400, 9, 9, 1))
    dot[:, 4, 2] = 1
    images = kb.data.Images(dot, np.zeros(400, int))
    _, rows, columns, _ = np.nonzero(one_pass(images.batches(64, shift=1, flip=True)))
    assert len(rows) == 400
    assert (set(rows), set(columns)) == ({3, 4, 5}, {1, 2, 3, 5, 6, 7})


def test_passes_differ_and_an_epoch_can_be_replayed():
    images = kb.data.Images(PIXELS, LABELS)
    dataset = images.batches(3, shuffle=True)
    first, second = one_pass(dataset), one_pass(dataset)
    assert (first != second).any()
    np.testing.assert_array_equal(one_pass(images.batches(3, shuffle=True, epoch=1)), second)
