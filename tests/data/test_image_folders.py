"""Which folders are classes and which are splits, and that no split shares a photograph."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import keras_boostres as kb
from keras_boostres.data import image_copies


def photograph(seed):
    blobs = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), "uint8")
    return Image.fromarray(blobs).resize((60, 45), Image.Resampling.BICUBIC)


def read(root, folders):
    for seed, folder in enumerate(folders.split()):
        (root / folder).mkdir(parents=True, exist_ok=True)
        photograph(seed).save(root / folder / "a.png")
    return kb.data.read_images(root)


@pytest.mark.parametrize(
    ("folders", "splits", "classes"),
    [
        ("a/seg_train/seg_train/x a/seg_train/seg_train/y a/val/X", "train validation", "x y"),
        ("train_data/train/x train_data/train/y train_data/test/x", "test train", "x y"),
        ("cat/train cat/test dog/train dog/dev", "test train validation", "cat dog"),
        ("cat dog val/cat val/dog __MACOSX/cat", "train validation", "cat dog"),
        ("train/valid train/test train/bus valid/valid", "train validation", "bus test valid"),
        ("train/bus train/car train/test train/train/steam", "train", "bus car test train"),
        ("bus/train bus/test train/train train/test", "test train", "bus train"),
        ("test/cat test/dog", "test", "cat dog"),
        ("bus train", "train", "bus train"),
        ("bus train train/steam", "train", "bus train"),
        ("expired forged valid", "train", "expired forged valid"),
        ("invalid/front valid/front", "train", "invalid valid"),
        ("control test", "train", "control test"),
        ("classified unclassified", "train", "classified unclassified"),
        ("freight-train valid", "train", "freight-train valid"),
        ("freight-train/day toy-train/day bus", "train", "bus freight-train toy-train"),
        ("blood_test/a urine_test/a", "train", "blood_test urine_test"),
        ("pass/valid pass/expired visa/crash_test", "train", "pass visa"),
        ("trains/old valley/green", "train", "trains valley"),
        ("10 9 100", "train", "9 10 100"),
    ],
)
def test_a_name_alone_makes_no_split(folders, splits, classes, tmp_path):
    found = read(tmp_path, folders)
    assert list(found) == splits.split()
    assert {tuple(images.class_names) for images in found.values()} == {tuple(classes.split())}


@pytest.mark.parametrize(
    "folders",
    [
        "train/cat train/dog test",
        "train/cat train/dog test/unknown",
        "train/cat train/dog val/cat extra",
        "seg_train/cat seg_train/dog seg_test",
        "cat dog unlabeled test",
        "labeled/cat labeled/dog unlabeled",
    ],
)
def test_images_with_no_class_are_left_out_with_a_warning(folders, tmp_path):
    with pytest.warns(UserWarning, match="images with no class"):
        train = read(tmp_path, folders)["train"]
    assert (len(train), train.class_names) == (2, ["cat", "dog"])


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("bus car train/steam train/diesel", "may be a class, or the training split"),
        ("train valid test", "nor class folders"),
    ],
)
def test_an_unclear_layout_is_refused(folders, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, folders)


def save_turned(image, path):
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, "jpeg", exif=exif)


COPIES = {
    "same": lambda image, path: image.save(path, "png"),
    "lossy": lambda image, path: image.save(path, "jpeg", quality=40),
    "larger": lambda image, path: image.resize((601, 450)).save(path, "jpeg"),
    "mirrored": lambda image, path: ImageOps.mirror(image).save(path, "png"),
    "turned": save_turned,
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_stay_together_even_in_different_classes(kind, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    for seed in range(20):
        photograph(seed).save(tmp_path / f"first/{seed}.png")
        COPIES[kind](photograph(seed), tmp_path / f"second/{seed}.jpg")
    images = kb.data.read_images(tmp_path, size=(8, 8))["train"]
    rest, held_out = images.split(0.25)
    assert (images.count_photographs(), len(rest), len(held_out)) == (20, 30, 10)
    kept, held = (
        {path.split(b"/")[-1][:-4] for path in part._files.paths} for part in (rest, held_out)
    )
    assert not kept & held


def test_a_given_split_loses_its_copies_of_training_images(tmp_path):
    read(tmp_path, "train/cat train/dog test/cat test/dog")
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    COPIES["lossy"](photograph(0), tmp_path / "test/dog/copy.jpg")
    with pytest.warns(UserWarning, match=r"3 images of \['test', 'validation'\] that have a copy"):
        found = kb.data.read_images(tmp_path)
    assert {split: len(images) for split, images in found.items()} == {"train": 2, "test": 2}


@pytest.mark.parametrize("window", [25, 2000])
def test_copies_in_arrays_are_found_and_lookalikes_are_none(window, monkeypatch):
    """Two cameras each watch one part, which differs from image to image by a little noise."""
    monkeypatch.setattr(image_copies, "_WINDOW", window)
    rng = np.random.default_rng(0)
    scenes = np.stack([photograph(0), photograph(1)]).repeat(40, axis=0)
    lookalikes = scenes + rng.normal(0, 3, scenes.shape)
    sources = np.r_[:80, rng.integers(80, size=30)]
    pixels = lookalikes[sources] + rng.normal(0, 0.01, (110, *scenes.shape[1:]))
    np.testing.assert_array_equal(image_copies.originals(pixels), sources)
