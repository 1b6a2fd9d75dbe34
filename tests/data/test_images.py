import io
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import keras_boostres as kb
from keras_boostres.data import images as images_module
from keras_boostres.data.image_batches import Layout

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), "uint8")
LABELS = np.array([0, 0, 0, 0, 1, 1, 1, 1])


@pytest.fixture(autouse=True)
def offline_tensorflow_datasets(monkeypatch):
    """Its bucket, its community registry and its downloader would all reach for the network."""
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    refusal = mock.Mock(side_effect=AssertionError("a test must download nothing"))
    monkeypatch.setattr(tfds.download.DownloadManager, "download", refusal)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", refusal)
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        yield


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def write_folders(root, images=PIXELS):
    for index, (pixels, label) in enumerate(zip(images, LABELS, strict=True)):
        folder = root / ["cat", "dog"][label]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.PNG").write_bytes(png(pixels))
    (root / "cat" / "notes.txt").write_text("not an image")
    (root / "cat" / "._0.PNG").write_text("a resource fork")


def one_pass(dataset):
    return np.concatenate([pixels for pixels, _ in dataset])


def test_class_folders_with_and_without_splits(tmp_path):
    write_folders(tmp_path / "Train")
    write_folders(tmp_path / "test", 255 - PIXELS)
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


def test_tensorflow_datasets_by_name(tmp_path):
    features = {
        "image": tfds.features.Image(shape=(6, 6, 3)),
        "label": tfds.features.ClassLabel(names=["cat", "dog"]),
    }
    rows = tf.data.Dataset.from_tensor_slices({"image": PIXELS, "label": LABELS})
    tfds.dataset_builders.store_as_tfds_dataset(
        "pets",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {"train": rows.take(8), "val": rows.take(2), "extra": rows.take(1)},
        data_dir=tmp_path,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
    )
    with pytest.warns(UserWarning, match=r"Left out the splits \['extra'\]"):
        splits = kb.data.read_images("pets", data_dir=tmp_path)
    np.testing.assert_array_equal(splits["train"].pixels, PIXELS)
    assert (splits["train"].class_names, len(splits["validation"])) == (["cat", "dog"], 2)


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
    images = kb.data.read_images(tmp_path, size=(4, 5))["train"]
    monkeypatch.setattr(images_module, "MAX_ARRAY_BYTES", 100)
    with pytest.raises(ValueError, match=r"shape \(4, 5, 3\).*the limit is"):
        _ = images.pixels
    (tmp_path / "dog" / "wide.png").write_text("damaged")
    with pytest.raises(ValueError, match=r"Cannot decode .*wide\.png"):
        kb.data.read_images(tmp_path)
    Image.fromarray(PIXELS.reshape(16, 18, 3)).save(jpeg := tmp_path / "dog/wide.png", "jpeg")
    jpeg.write_bytes(jpeg.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"Cannot decode .*wide\.png.*truncated"):
        kb.data.read_images(tmp_path)


def test_no_photograph_is_left_out_in_silence(tmp_path):
    write_folders(root := tmp_path / "set")
    (root / "dog" / "no suffix").write_bytes(png(PIXELS[0]))
    (root / "dog" / "linked").symlink_to(root / "cat")
    (root / "cat" / "loop").symlink_to(root)
    (root / "cat" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.warns(UserWarning, match=r"no known image format, such as .*IMG_1\.HEIC"):
        assert np.bincount(kb.data.read_images(root)["train"].labels).tolist() == [4, 9]


def test_no_parquet_file_is_trained_on_by_accident(tmp_path):
    table = pd.DataFrame({"image": [png(p) for p in PIXELS], "label": LABELS})
    (tmp_path / "data" / "test").mkdir(parents=True)
    for name, rows in {"train-0": [0, 1, 7], "dev": [2, 3, 4], "test/0": [5, 6]}.items():
        table.iloc[rows].to_parquet(tmp_path / "data" / f"{name}.parquet")
    sizes = {split: len(images) for split, images in kb.data.read_images(tmp_path).items()}
    assert sizes == {"train": 3, "validation": 3, "test": 2}
    table.to_parquet(tmp_path / "unseen.parquet")
    with pytest.raises(ValueError, match=r"unseen\.parquet .* named for no split"):
        kb.data.read_images(tmp_path)
    table.assign(split=["train"] * 7 + [None]).to_parquet(tmp_path / "unseen.parquet")
    with pytest.raises(ValueError, match=r"1 images .* no `split`"):
        kb.data.read_images(tmp_path)


def test_streamed_batches_equal_cached_ones_and_run_no_python(tmp_path, monkeypatch):
    pd.DataFrame({"image": map(png, PIXELS), "label": LABELS}).to_parquet(tmp_path / "a.parquet")
    options = {"shuffle": True, "flip": True, "epoch": 3}
    expected = one_pass(kb.data.Images(PIXELS, LABELS).batches(3, **options))
    monkeypatch.setattr(images_module, "MAX_CACHE_BYTES", 0)
    streamed = kb.data.read_images(tmp_path)["train"].batches(3, **options).take(9)
    graph = streamed._as_serialized_graph().numpy()
    assert (b"ReadFile" in graph, b"PyFunc" in graph) == (True, False)
    np.testing.assert_array_equal(one_pass(streamed), expected)


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_random_crops_cover_their_range_of_areas_and_places(cache_bytes, tmp_path, monkeypatch):
    """Red counts the rows and green the columns, so a crop's colours show where it was cut."""
    rows, columns = np.mgrid[:40, :80]
    image = png(np.dstack([3 * rows, 3 * columns, rows]).astype("uint8"))
    pd.DataFrame({"image": [image] * 100, "label": 0}).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(images_module, "MAX_CACHE_BYTES", cache_bytes)
    images = kb.data.read_images(tmp_path, size=(40, 40), crop=1.0)["train"]
    crops = one_pass(images.batches(random_crop=0.25, crop_size=(24, 24)))[..., :2] / 3
    heights, widths = np.ptp(crops, axis=(1, 2)).T * 24 / 23
    areas = heights * widths / 40**2
    assert (areas.min(), areas.max()) == pytest.approx((0.27, 0.98), abs=0.07)
    assert ((heights / widths).min(), (heights / widths).max()) == pytest.approx((0.75, 1.33), 0.1)
    assert (crops[..., 1].min(), crops[..., 1].max()) == pytest.approx((0, 79), abs=3)


def test_padded_batches_weigh_each_image_once_and_workers_share_them():
    batches = kb.data.Images(PIXELS, LABELS).batches(3, pad=True)
    pixels, _, weights = (np.concatenate(part) for part in zip(*batches, strict=True))
    np.testing.assert_array_equal(pixels[weights > 0], PIXELS)
    assert (batches.element_spec[0].shape, weights.mean()) == ((3, 6, 6, 3), 1)
    shares = [Layout.padded(7, 4, 4).share(tf.distribute.InputContext(2, i, 2)) for i in (0, 1)]
    assert [share.places[share.weights > 0].tolist() for share in shares] == [
        [0, 1, 4, 5],
        [2, 3, 6],
    ]


def test_no_image_is_left_alone_in_the_last_batch():
    batches = kb.data.Images(PIXELS[:7], LABELS[:7]).batches(3)
    assert [len(labels) for _, labels in batches] == [3, 2, 2]
    np.testing.assert_array_equal(one_pass(batches), PIXELS[:7])


def test_float_images_of_one_set_share_a_scale(tmp_path):
    for name, level in {"faint": 1.0, "strong": 200.0}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((2, 2), level, "float32")).save(tmp_path / name / "a.tif")
    images = kb.data.read_images(tmp_path)["train"]
    assert images.preparation.white == 255
    assert pickle.loads(pickle.dumps(images)).pixels[:, 0, 0, 0].tolist() == [1, 200]


def test_split_is_disjoint_and_stratified():
    rest, held_out = kb.data.Images(PIXELS, LABELS).split(0.25)
    assert sorted(held_out.labels) == [0, 1]
    assert len({image.tobytes() for image in [*rest.pixels, *held_out.pixels]}) == 8
    rest, held_out = kb.data.Images(PIXELS, [0, 0, 0, 0, 1, 1, 1, 2]).split(0.1)
    assert (sorted(rest.labels), sorted(held_out.labels)) == ([0, 0, 0, 1, 1, 2], [0, 1])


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
    np.testing.assert_array_equal(one_pass(images.batches(3, shuffle=True)), first)
    replayed = images.batches(3, shuffle=True, epoch=1, drop_remainder=True)
    np.testing.assert_array_equal(one_pass(replayed), one_pass(replayed))
    assert len(one_pass(replayed)) == 6


@pytest.mark.parametrize("withheld", [-1, None])
def test_withheld_labels_are_no_class(withheld, tmp_path):
    labels, splits = [0, 1, withheld], ["train", "train", "test"]
    table = pd.DataFrame({"image": [png(PIXELS[0])] * 3, "label": labels, "split": splits})
    table.to_parquet(tmp_path / "all.parquet")
    with pytest.warns(UserWarning, match=r"1 images of \['test'\]"):
        found = kb.data.read_images(tmp_path)
    assert (list(found), found["train"].class_names) == (["train"], ["0", "1"])


@pytest.mark.parametrize(
    ("name", "stored", "downloads"),
    [
        ("mnist", "mnist/incomplete.X1_3.0.1", True),
        ("mnist/large", "mnist/small/1.0.0", True),
        ("mnist/small", "mnist/small/1.0.0", False),
    ],
)
def test_only_a_finished_set_of_that_config_is_stored(
    name, stored, downloads, tmp_path, monkeypatch
):
    (tmp_path / stored).mkdir(parents=True)
    (tmp_path / stored / "dataset_info.json").touch()
    monkeypatch.setattr(tfds, "list_builders", lambda **_: ["mnist"])
    monkeypatch.setattr(tfds, "load", mock.Mock(side_effect=ConnectionError))
    with pytest.raises(ConnectionError):
        kb.data.read_images(name, data_dir=tmp_path)
    assert tfds.load.call_args.kwargs["download"] == downloads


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
