import io
from unittest import mock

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


def transparent_palette():
    image = Image.new("P", (2, 2), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "suffix", "shown"),
    [
        (Image.fromarray(np.full((2, 2), 100 * 257, "uint16")), "png", [100] * 3),
        (Image.fromarray(np.full((2, 2), 100 * 257, "int32")), "tif", [100] * 3),
        (Image.fromarray(np.full((2, 2), 0.2, "float32")), "tif", [51] * 3),
        (Image.new("1", (2, 2), 1), "png", [255] * 3),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "png", [255, 204, 204]),
        (Image.new("LA", (2, 2), (0, 0)), "png", [255] * 3),
        (transparent_palette(), "png", [255] * 3),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "tif", [0, 255, 255]),
        (Image.new("RGB", (2, 2), (90, 90, 90)).convert("LAB"), "tif", [90] * 3),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_images_come_out_as_a_viewer_shows_them(image, suffix, shown, tmp_path):
    (tmp_path / "only").mkdir()
    image.save(tmp_path / "only" / f"a.{suffix}")
    np.testing.assert_allclose(
        kb.data.read_images(tmp_path)["train"].pixels[0, 0, 0], shown, atol=1
    )


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("folders", "splits", "classes"),
    [
        ("train/cat train/dog test", "train", "cat dog"),
        ("train/cat train/dog test/unknown extra", "train", "cat dog"),
        (
            "set/seg_train/seg_train/cat set/seg_train/seg_train/dog set/val/Cat",
            "train validation",
            "cat dog",
        ),
        ("cat dog unlabeled test __MACOSX/cat", "train", "cat dog"),
        ("bus train", "train", "bus train"),
        ("trains/old valley/green", "train", "trains valley"),
        ("10 9 100", "train", "9 10 100"),
    ],
)
def test_no_folder_becomes_a_class_by_accident(folders, splits, classes, tmp_path):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.png").write_bytes(png(PIXELS[0]))
    found = kb.data.read_images(tmp_path)
    assert (sorted(found), found["train"].class_names) == (splits.split(), classes.split())


@pytest.mark.parametrize("withheld", [-1, None])
def test_withheld_labels_are_no_class(withheld, tmp_path):
    labels, splits = [0, 1, withheld], ["train", "train", "test"]
    table = pd.DataFrame({"image": [png(PIXELS[0])] * 3, "label": labels, "split": splits})
    table.to_parquet(tmp_path / "all.parquet")
    with pytest.warns(UserWarning, match=r"1 images of \['test'\]"):
        found = kb.data.read_images(tmp_path)
    assert (list(found), found["train"].class_names) == (["train"], ["0", "1"])


def test_an_interrupted_download_is_not_a_stored_set(tmp_path, monkeypatch):
    partial = tmp_path / "mnist" / "incomplete.X1_3.0.1"
    partial.mkdir(parents=True)
    (partial / "dataset_info.json").touch()
    monkeypatch.setattr(tfds, "list_builders", lambda **_: ["mnist"])
    monkeypatch.setattr(tfds, "load", mock.Mock(side_effect=ConnectionError))
    with pytest.raises(ConnectionError):
        kb.data.read_images("mnist", data_dir=tmp_path)
    assert tfds.load.call_args.kwargs["download"]


def test_cutout_blanks_one_square_and_mixup_blends_labels_as_pixels():
    noise = kb.data.Images(
        np.random.uniform(0, 255, (200, 9, 9)).astype("float32"), np.zeros(200, int)
    )
    changed = (one_pass(noise.batches(cutout=3)) != noise.pixels).sum(axis=(1, 2, 3))
    assert set(changed) == {4, 6, 9}  # in a corner, at an edge, and inside
    flat = kb.data.Images(np.ones((8, 2, 2)) * LABELS[:, None, None], LABELS)
    ((pixels, labels),) = flat.batches(mixup=1.0).as_numpy_iterator()
    np.testing.assert_allclose(labels, np.c_[1 - pixels[:, 0, 0], pixels[:, 0, 0]], atol=1e-6)
    assert (labels % 1 > 0).any()
