"""Labelled images, in an array or in files, and their augmented batches."""

import functools
import hashlib
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import train_test_split

from keras_boostres._backend import require_tensorflow, tf
from keras_boostres._backend.ops import has_strategy
from keras_boostres._checks import check_integer, check_number
from keras_boostres.data.datasets import evenly_shared
from keras_boostres.data.image_copies import originals
from keras_boostres.data.image_files import ImageFiles, Preparation

if TYPE_CHECKING:
    from keras_boostres.data.image_batches import Loader

MAX_ARRAY_BYTES = 8 * 2**30
MAX_CACHE_BYTES = 400 * 2**20

# Random crops are cut from an image this much larger than they are, so that few are enlarged.
_CROP_HEADROOM = 1.25
_TYPICAL_ASPECT = 4 / 3


class Images:
    """Images that each have a class. Those from `read_images` stay in their files until needed.

    Args:
        pixels: An array of shape `(images, height, width, channels)`, with values from 0 to 255.
            Grey images may omit the last axis.
        labels: Each image's class number, from 0.
        class_names: The name of each class. Defaults to the class numbers.

    Example:
        >>> images = kb.data.Images(np.zeros((6, 8, 8)), [0, 1, 0, 1, 0, 1])
        >>> len(images.batches(4, shuffle=True, shift=2, flip=True))
        2
    """

    def __init__(
        self,
        pixels: ArrayLike | ImageFiles,
        labels: ArrayLike,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self.labels = np.asarray(labels).ravel()
        self._files = pixels if isinstance(pixels, ImageFiles) else None
        self._crop_caches: dict[int, Loader] = {}
        if self._files is None:
            array = np.asarray(pixels)
            self.pixels = array[..., None] if array.ndim == 3 else array
            if self.pixels.ndim != 4 or not 0 < len(self.pixels) == len(self.labels):
                raise ValueError(
                    "Images takes (images, height, width, channels) pixels and one label an "
                    f"image. Received shapes: {self.pixels.shape} and {self.labels.shape}."
                )
        if self.labels.dtype.kind not in "iu" or self.labels.min() < 0:
            raise ValueError(
                f"`labels` must be class numbers from 0. Received: {np.unique(self.labels)}."
            )
        numbers = map(str, range(int(self.labels.max()) + 1))
        self.class_names = list(numbers if class_names is None else class_names)

    def __len__(self) -> int:
        return len(self.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the pixels, since the files may be temporary."""
        return Images, (self.pixels, self.labels, self.class_names)

    @functools.cached_property
    def pixels(self) -> np.ndarray:
        """All of the images in one array, of up to 8 GiB. Files are decoded on first use."""
        require_tensorflow("Decoding image files")
        from keras_boostres.data.image_batches import each_image, file_loader

        assert self._files is not None
        if (needed := len(self) * math.prod(self.image_shape)) > MAX_ARRAY_BYTES:
            raise ValueError(
                f"{len(self):,} images of shape {self.image_shape} take {needed / 2**30:.1f} GiB, "
                f"and the limit is {MAX_ARRAY_BYTES / 2**30:.0f} GiB. Use `batches`, which streams."
            )
        images = each_image(file_loader(self._files), self._files)
        return np.fromiter(images, np.dtype(("uint8", self.image_shape)), len(self))

    @property
    def image_shape(self) -> tuple[Any, ...]:
        """The `(height, width, channels)` of every image."""
        if self.preparation is None or self._is_in_memory:
            return self.pixels.shape[1:]
        return (*self.preparation.size, self.preparation.channels)

    @property
    def preparation(self) -> Preparation | None:
        """How the images' files become pixels, or None if they came as an array."""
        return None if self._files is None else self._files.preparation

    @property
    def has_named_classes(self) -> bool:
        """Whether the class names say more than the class numbers do."""
        return self.class_names != [str(number) for number in range(len(self.class_names))]

    def count_photographs(self) -> int:
        """Return the number of images, in which the copies that `split` finds count once."""
        return len(np.unique(self._originals))

    def digest(self) -> str:
        """Return a hash that changes with any image, label or class name."""
        digest = hashlib.sha256(json.dumps(list(map(str, self.class_names))).encode())
        content = self.pixels if self._files is None else self._files.digests
        digest.update(self.labels.astype("<i8").tobytes())
        digest.update(np.ascontiguousarray(content).data)
        return digest.hexdigest()

    def split(self, fraction: float, *, seed: int = 0) -> tuple["Images", "Images"]:
        """Hold out a share of each class, and return the rest and the held-out images.

        The copies of a photograph stay together, also if they were saved again, resized or
        mirrored. Those that were cropped or otherwise edited are not recognised.

        Args:
            fraction: The share to hold out, between 0 and 1.
            seed: Decides which images are held out.
        """
        check_number("fraction", fraction, 0, 1)
        distinct = np.unique(self._originals)
        parts = [distinct[at] for at in _stratified_rows(self.labels[distinct], fraction, seed)]
        rest, held_out = map(self._with_copies, parts)
        return rest, held_out

    def batches(
        self,
        batch_size: int = 128,
        *,
        shuffle: bool = False,
        random_crop: float = 0.0,
        crop_size: Sequence[int] | None = None,
        shift: int = 0,
        flip: bool = False,
        cutout: int = 0,
        mixup: float = 0.0,
        one_hot: bool = False,
        seed: int = 0,
        epoch: int | None = None,
        pad: bool = False,
        drop_remainder: bool = False,
    ) -> "tf.data.Dataset":
        """Return a tf.data.Dataset of float32 pixels and labels, drawn afresh on each pass.

        Files are decoded in parallel as they are needed, or once if the set takes under 400 MiB.

        Args:
            batch_size: The number of images in a batch. The last may be smaller, and if it would
                hold one image, it takes a second from the batch before.
            shuffle: Whether to draw a random order.
            random_crop: Resize a random box of each image, with at least this share of the area,
                and with proportions that are changed by a factor of up to 4/3. Try 0.35.
            crop_size: The `(height, width)` of those crops. Defaults to the images' size.
            shift: Move each image by up to this many pixels each way, reflecting its border.
            flip: Mirror half of the images left to right. Never flip digits or text.
            cutout: Fill a random square of this side with each image's mean colour.
            mixup: Blend each image, and its label, with another of its batch, in a proportion
                drawn from Beta(mixup, mixup). It implies `one_hot`.
            one_hot: Give `(images, classes)` labels, for "categorical_crossentropy".
            seed: Decides the order and the augmentation of every pass.
            epoch: If it is given, every pass is the pass of that number, as a resumed run needs.
            pad: Give (pixels, labels, weights) of one shape, as a TPU needs. Images that fill up
                the last batch have weight 0, so compile with `weighted_metrics`. In the scope of
                several workers, each of them then decodes only its own part of every batch.
            drop_remainder: Leave out a last batch that is smaller, unless it is the only one.
        """
        require_tensorflow("`Images.batches`")
        from keras_boostres.data.image_batches import Layout, Pipeline

        check_integer("batch_size", batch_size)
        check_number("random_crop", random_crop, 0, 1, ends="[]")
        if crop_size is not None and not random_crop:
            raise ValueError(f"`crop_size` needs `random_crop`. Received: crop_size={crop_size}.")
        size: Any = Preparation(self.image_shape[:2] if crop_size is None else crop_size).size
        check_integer("shift", shift, 0, min(size) - 1)
        check_integer("cutout", cutout, 0, min(size))
        check_number("mixup", mixup, ends="[)")
        pipeline = Pipeline(
            self._crop_loader(size, random_crop) if random_crop else self._loader(),
            self.labels,
            one_hot_classes=len(self.class_names) if one_hot or mixup else None,
            shuffle=shuffle,
            crops=bool(random_crop),
            shift=shift,
            flip=flip,
            cutout=cutout,
            mixup=mixup,
            seed=seed,
            epoch=epoch,
        )
        count = (drop_remainder and len(self) // batch_size * batch_size) or len(self)
        if pad:
            layout = Layout.padded(count, batch_size, evenly_shared(batch_size))
        else:
            layout = Layout.plain(count, batch_size)
        strategy = tf.distribute.get_strategy() if pad and has_strategy() else None
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            batches = strategy.distribute_datasets_from_function(
                lambda context: pipeline.dataset(layout.share(context))
            )
        else:
            batches = pipeline.dataset(layout)
        # This keeps temporary files alive, and tells a zoo model's `fit` the classes and the crop.
        batches.images = self
        return batches

    @functools.cached_property
    def _originals(self) -> np.ndarray:
        return originals(self.pixels if self._files is None else self._files)

    @property
    def _is_in_memory(self) -> bool:
        return "pixels" in vars(self)

    def _with_copies(self, rows: np.ndarray) -> "Images":
        """Return these images, followed by their copies."""
        copies = np.setdiff1d(np.flatnonzero(np.isin(self._originals, rows)), rows)
        rows = np.concatenate([rows, copies])
        source = self.pixels if self._files is None else self._files
        subset = Images(source[rows], self.labels[rows], self.class_names)
        if self._files is not None and self._is_in_memory:
            subset.pixels = self.pixels[rows]
        return subset

    def _loader(self) -> "Loader":
        from keras_boostres.data.image_batches import array_loader, file_loader

        is_small = len(self) * math.prod(self.image_shape) <= MAX_CACHE_BYTES
        if self._files is None or self._is_in_memory or is_small:
            return array_loader(self.pixels)
        return file_loader(self._files, as_uint8=False)

    def _crop_loader(self, size: Sequence[Any], min_area: float) -> "Loader":
        from keras_boostres.data import image_batches

        side = math.ceil(_CROP_HEADROOM * max(size))
        if self._files is None:
            whole = image_batches.array_loader(self.pixels)
        elif len(self) * 3 * side**2 * _TYPICAL_ASPECT > MAX_CACHE_BYTES:
            whole = image_batches.whole_file_loader(self._files, side)
        else:
            if side not in self._crop_caches:
                self._crop_caches = {side: image_batches.cached_loader(self._files, side)}
            whole = self._crop_caches[side]
        shape = (*size, self.image_shape[2])
        stretches = self.preparation is None or self.preparation.crop is None
        return image_batches.crop_loader(whole, shape, min_area, stretches=stretches)


def _stratified_rows(labels: np.ndarray, fraction: float, seed: int) -> list[np.ndarray]:
    """Return the rows to keep and the rows to hold out."""
    rows, (classes, counts) = np.arange(len(labels)), np.unique(labels, return_counts=True)
    held_out_count = math.ceil(fraction * len(rows))
    if counts.min() > 1 and len(classes) <= min(held_out_count, len(rows) - held_out_count):
        return train_test_split(rows, test_size=fraction, stratify=labels, random_state=seed)
    if counts.max() == 1:
        raise ValueError("No image can be held out, since each class has one, apart from copies.")
    # With so few images, each class keeps at least one, and gives up at least one if it can.
    shuffled = np.random.default_rng(seed).permutation(rows)
    shares = np.minimum(np.ceil(fraction * counts).astype(int), counts - 1)
    held_out = np.concatenate(
        [shuffled[labels[shuffled] == c][:share] for c, share in zip(classes, shares, strict=True)]
    )
    return [np.setdiff1d(rows, held_out), held_out]
