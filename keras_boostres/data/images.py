"""Labelled images in memory, and their augmented batches."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import train_test_split

from keras_boostres._utils.checks import check_integer, check_number
from keras_boostres.data.datasets import from_passes, row_chunks
from keras_boostres.data.padding import evenly_shared, padded

if TYPE_CHECKING:
    import tensorflow as tf


class Images:
    """Images of one size, each with a class.

    Args:
        pixels: `(images, height, width, channels)` in 0-255; grey images may omit the last axis.
        labels: Each image's class number, from 0.
        class_names: Defaults to the class numbers.

    Example:
        >>> images = kb.data.Images(np.zeros((6, 8, 8)), [0, 1, 0, 1, 0, 1])
        >>> len(images.batches(4, shuffle=True, shift=2, flip=True))
        2
    """

    def __init__(
        self, pixels: ArrayLike, labels: ArrayLike, class_names: Sequence[str] | None = None
    ) -> None:
        self.pixels, self.labels = np.asarray(pixels), np.asarray(labels).ravel()
        if self.pixels.ndim == 3:
            self.pixels = self.pixels[..., None]
        if self.pixels.ndim != 4 or not 0 < len(self.pixels) == len(self.labels):
            raise ValueError(
                "Images takes (images, height, width, channels) pixels and one label an image. "
                f"Received shapes: {self.pixels.shape} and {self.labels.shape}."
            )
        if self.labels.dtype.kind not in "iu" or self.labels.min() < 0:
            raise ValueError(
                f"`labels` must be class numbers from 0. Received: {np.unique(self.labels)}."
            )
        self.class_names = list(class_names or map(str, range(int(self.labels.max()) + 1)))

    def __len__(self) -> int:
        return len(self.labels)

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Images", "Images"]:
        """Hold out `fraction` of each class: returns (the rest, the held-out images)."""
        check_number("fraction", fraction, 0, 1)
        rest, held_out = (
            Images(self.pixels[rows], self.labels[rows], self.class_names)
            for rows in train_test_split(
                np.arange(len(self)), test_size=fraction, stratify=self.labels, random_state=seed
            )
        )
        return rest, held_out

    def batches(
        self,
        batch_size: int = 128,
        *,
        shuffle: bool = False,
        shift: int = 0,
        flip: bool = False,
        cutout: int = 0,
        mixup: float = 0.0,
        one_hot: bool = False,
        seed: int = 0,
        epoch: int | None = None,
        pad: bool = False,
    ) -> "tf.data.Dataset":
        """A dataset of (float32 pixels, labels) batches, drawn afresh on each pass.

        Args:
            batch_size: Images a batch; the last batch may be smaller.
            shuffle: Whether to draw a random order.
            shift: Move each image by up to this many pixels each way, reflecting its border.
            flip: Mirror half of the images left to right. Never flip digits or text.
            cutout: Fill a random square of this side with each image's mean colour.
            mixup: Blend each image, and its label, with another of its batch, in a proportion
                drawn from Beta(mixup, mixup). It implies `one_hot`.
            one_hot: Give `(images, classes)` labels, for "categorical_crossentropy".
            seed: Decides all the passes.
            epoch: Give that one pass every time, as a resumed run needs.
            pad: Give (pixels, labels, weights) of one shape, as a TPU needs. Images that fill up
                the last batch have weight 0, so compile with `weighted_metrics`.
        """
        check_integer("batch_size", batch_size)
        check_integer("shift", shift, 0, min(self.pixels.shape[1:3]) - 1)
        check_integer("cutout", cutout, 0, min(self.pixels.shape[1:3]))
        check_number("mixup", mixup, ends="[)")
        one_hot, classes = one_hot or mixup > 0, len(self.class_names)

        def one_pass(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for rows in row_chunks(len(self), batch_size, rng if shuffle else None):
                pixels = _augment(self.pixels[rows], shift, flip, rng)
                pixels = _cut_out(pixels, cutout, rng) if cutout else pixels
                labels = self.labels[rows]
                if one_hot:
                    labels = (labels[:, None] == np.arange(classes)).astype("float32")
                yield _mixed(pixels, labels, mixup, rng) if mixup else (pixels, labels)

        specs = [
            (self.pixels.shape[1:], "float32"),
            ((classes,), "float32") if one_hot else ((), "int32"),
        ]
        steps, size = math.ceil(len(self) / batch_size), evenly_shared(batch_size)
        batches = from_passes(one_pass, specs, steps, seed, epoch)
        if not pad:
            return batches
        # Keras divides a loss by the number of rows, whatever their weights.
        return padded(batches, size).map(lambda x, y, w: (x, y, w * (steps * size / len(self))))


def _augment(pixels: np.ndarray, shift: int, flip: bool, rng: np.random.Generator) -> np.ndarray:
    count, height, width, _ = pixels.shape
    if shift:
        padded = np.pad(pixels, [(0, 0), (shift, shift), (shift, shift), (0, 0)], "reflect")
        corners = rng.integers(0, 2 * shift + 1, (count, 2))
        pixels = np.stack(
            [padded[i, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)]
        )
    if flip:
        pixels = np.where(rng.random((count, 1, 1, 1)) < 0.5, pixels[:, :, ::-1], pixels)
    return pixels.astype("float32")


def _cut_out(pixels: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """The square may hang over the border."""
    for image in pixels:
        top, left = rng.integers(image.shape[:2]) - side // 2
        image[max(top, 0) : top + side, max(left, 0) : left + side] = image.mean(axis=(0, 1))
    return pixels


def _mixed(
    pixels: np.ndarray, labels: np.ndarray, alpha: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    others, own = rng.permutation(len(pixels)), rng.beta(alpha, alpha, (len(pixels), 1))
    own = np.maximum(own, 1 - own).astype("float32")
    blended = own[..., None, None] * pixels + (1 - own[..., None, None]) * pixels[others]
    return blended, own * labels + (1 - own) * labels[others]
