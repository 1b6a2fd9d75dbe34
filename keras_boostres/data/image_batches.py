"""The tf.data pipeline behind `Images.batches`. No Python runs in it."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_boostres.data import image_decoding
from keras_boostres.data.datasets import without_autotune
from keras_boostres.data.image_files import ImageFiles

# Maps a row number, and four random numbers for its crop, to that image's pixels.
Loader = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# The columns of the uniform numbers that each image draws in each pass.
_CROP, _SHIFT, _CUTOUT = slice(4), slice(4, 6), slice(6, 8)
_FLIP, _MIXUP, _ORDER = 8, 9, 10
_DRAWS = 11

_without_autograph = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the images of a pass are dealt into batches.

    Attributes:
        places: For each row of each batch, the position in the pass's order that fills it.
        weights: Each row's loss weight if the batches are padded, and otherwise None.
        batch_size: The number of rows in a full batch.
    """

    places: np.ndarray
    weights: np.ndarray | None
    batch_size: int

    @classmethod
    def plain(cls, count: int, batch_size: int) -> "Layout":
        return cls(np.arange(count), None, batch_size)

    @classmethod
    def padded(cls, count: int, batch_size: int, size: int) -> "Layout":
        """Fill each batch up to `size` with its own rows again, at weight 0."""
        starts = np.arange(0, count, batch_size)[:, None]
        lengths, rows = np.minimum(batch_size, count - starts), np.arange(size)
        # Keras divides a loss by the number of rows, whatever their weights.
        weights = (rows < lengths) * (len(starts) * size / count)
        return cls((starts + rows % lengths).ravel(), weights.astype("float32").ravel(), size)

    def share(self, context: tf.distribute.InputContext) -> "Layout":
        """Return one worker's part of a padded layout, in batches for a single replica."""
        assert self.weights is not None
        workers, worker = context.num_input_pipelines, context.input_pipeline_id
        places, weights = (
            values.reshape(-1, workers, self.batch_size // workers)[:, worker].ravel()
            for values in (self.places, self.weights)
        )
        return Layout(places, weights, context.get_per_replica_batch_size(self.batch_size))


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A set of images and their augmentation. `Images.batches` describes the attributes."""

    load: Loader
    labels: np.ndarray
    one_hot_classes: int | None
    shuffle: bool
    crops: bool
    shift: int
    flip: bool
    cutout: int
    mixup: float
    seed: int
    epoch: int | None

    def dataset(self, layout: Layout) -> tf.data.Dataset:
        """Return the batches that `layout` describes."""
        labels, is_padded = tf.constant(self.labels, tf.int32), layout.weights is not None
        places = tf.constant(layout.places)
        is_augmented = self.crops or self.shift or self.flip or self.cutout or self.mixup

        # A pass draws all of its random numbers at once, so that they depend neither on how the
        # images are shared among workers, nor on the order in which threads finish.
        def one_pass(number: tf.Tensor) -> tf.data.Dataset:
            seed = tf.stack([tf.constant(self.seed, tf.int64), number])
            draws = tf.random.stateless_uniform([len(self.labels), _DRAWS], seed)
            rows = tf.gather(tf.argsort(draws[:, _ORDER]), places) if self.shuffle else places
            # Every tensor that travels with an image takes time, so only those in use do.
            examples = {"row": rows}
            examples |= {"draws": tf.gather(draws, rows)} if is_augmented else {}
            examples |= {"weight": layout.weights} if is_padded else {}
            return tf.data.Dataset.from_tensor_slices(examples)

        def loaded(example: dict[str, tf.Tensor]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
            pixels = self.load(example["row"], example["draws"][_CROP] if self.crops else None)
            return _flipped(pixels, example["draws"][_FLIP]) if self.flip else pixels, example

        def augmented(pixels: tf.Tensor, batch: dict[str, tf.Tensor]) -> tuple[tf.Tensor, ...]:
            pair = self._augmented(pixels, batch.get("draws"), tf.gather(labels, batch["row"]))
            return (*pair, batch["weight"]) if is_padded else pair

        if self.epoch is None:
            passes = tf.data.Dataset.random(self.seed, rerandomize_each_iteration=True).take(1)
        else:
            passes = tf.data.Dataset.from_tensors(np.int64(self.epoch))
        steps = math.ceil(len(layout.places) / layout.batch_size)
        batches = (
            passes.flat_map(_without_autograph(one_pass))
            .map(_without_autograph(loaded), num_parallel_calls=tf.data.AUTOTUNE)
            .batch(layout.batch_size, drop_remainder=is_padded)
        )
        # One image is too few for batch statistics.
        if steps > 1 and len(layout.places) % layout.batch_size == 1 and layout.batch_size > 2:
            batches = batches.rebatch(
                [*[layout.batch_size] * (steps - 2), layout.batch_size - 1, 2]
            )
        batches = batches.map(_without_autograph(augmented))
        batches = batches.apply(tf.data.experimental.assert_cardinality(steps))
        return without_autotune(batches.prefetch(2))

    def _augmented(
        self, pixels: tf.Tensor, draws: tf.Tensor, labels: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if self.shift:
            pixels = _shifted(pixels, self.shift, draws[:, _SHIFT])
        pixels = tf.cast(pixels, tf.float32)
        if self.cutout:
            pixels = _cut_out(pixels, self.cutout, draws[:, _CUTOUT])
        if self.one_hot_classes:
            labels = tf.one_hot(labels, self.one_hot_classes)
        return (
            _mixed(pixels, labels, self.mixup, draws[:, _MIXUP]) if self.mixup else (pixels, labels)
        )


def array_loader(pixels: np.ndarray) -> Loader:
    """Load images from an array."""
    tensor = tf.constant(pixels if pixels.dtype == np.uint8 else pixels.astype("float32"))
    return lambda row, _: tf.gather(tensor, row)


def file_loader(files: ImageFiles, *, as_uint8: bool = True) -> Loader:
    """Load files as an export does. Without `as_uint8`, resized pixels are left in float32."""
    how, sizes = files.preparation, files.plain_jpeg_sizes
    whole = whole_file_loader(files, image_decoding.needed_side(how.size, how.crop))
    if (sizes == how.size).all() and how.crop in (None, 1) and how.channels == 3:
        return lambda row, draws: tf.ensure_shape(whole(row, draws), [*how.size, 3])

    def load(row: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        pixels = image_decoding.fitted(whole(row, draws), how.size, how.crop)
        pixels = image_decoding.in_channels(pixels, how.channels)
        return image_decoding.rounded(pixels) if as_uint8 else pixels

    return load


def whole_file_loader(files: ImageFiles, side: int) -> Loader:
    """Load files uncropped and in RGB, at any size that leaves `side` pixels each way.

    The files' headers were read when they were checked, so each file's decoder is chosen now.
    """
    short_sides = files.plain_jpeg_sizes.min(axis=1)
    any_file = functools.partial(image_decoding.decoded, min_side=side)
    decoders = [*image_decoding.JPEG_DECODERS, any_file]
    numbers = np.where(short_sides, image_decoding.jpeg_decoder_numbers(short_sides, side), -1)
    used, branch_of_file = np.unique(numbers, return_inverse=True)
    paths, branch_of_row = tf.constant(files.paths), tf.constant(branch_of_file, tf.int32)

    def load(row: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        file = tf.io.read_file(tf.gather(paths, row))
        branches = [functools.partial(decoders[number], file) for number in used]
        if len(branches) == 1:
            return branches[0]()
        return tf.switch_case(tf.gather(branch_of_row, row), branches)

    return load


def cached_loader(files: ImageFiles, side: int) -> Loader:
    """Return a `whole_file_loader` that decodes every file now, and keeps it in memory."""
    whole = whole_file_loader(files, side)

    def serialized(row: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        return tf.io.serialize_tensor(image_decoding.shrunk(whole(row, draws), side))

    cache = tf.constant(list(each_image(serialized, files)))
    shape = [None, None, 3]
    return lambda row, _: tf.ensure_shape(tf.io.parse_tensor(tf.gather(cache, row), "uint8"), shape)


def crop_loader(whole: Loader, shape: Sequence[int], min_area: float, *, stretches: bool) -> Loader:
    """Load a random crop of each image, of this `(height, width, channels)`."""

    def load(row: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        pixels = image_decoding.randomly_cropped(
            whole(row, draws), shape[:2], min_area, stretches, draws
        )
        return pixels if pixels.shape[-1] == shape[2] else image_decoding.in_channels(pixels, 1)

    return load


def unlabelled_dataset(files: ImageFiles, batch_size: int) -> tf.data.Dataset:
    """Return batches of the files' float32 pixels alone. Images of free sizes come one by one."""
    load = file_loader(files)
    images = _images(lambda row, draws: tf.cast(load(row, draws), tf.float32), len(files))
    batches = images.batch(1 if None in files.preparation.size else batch_size).prefetch(2)
    batches.files = files  # keeps any temporary files alive
    return batches


def each_image(load: Loader, files: ImageFiles) -> Iterator[np.ndarray]:
    """Load each of the files in order, and name any that TensorFlow cannot decode."""
    iterator = _images(load, len(files)).as_numpy_iterator()
    for path in files.paths:
        try:
            yield next(iterator)
        except tf.errors.OpError as error:
            raise ValueError(f"Cannot decode {os.fsdecode(path)}: {error.message}") from error


def _images(load: Loader, count: int) -> tf.data.Dataset:
    images = tf.data.Dataset.range(count).map(
        _without_autograph(lambda row: load(row, None)), num_parallel_calls=tf.data.AUTOTUNE
    )
    return without_autotune(images)


def _flipped(pixels: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
    return tf.cond(draw < 0.5, lambda: tf.reverse(pixels, [1]), lambda: pixels)


def _shifted(pixels: tf.Tensor, shift: int, draws: tf.Tensor) -> tf.Tensor:
    offsets = tf.cast(draws * (2 * shift + 1), tf.int32) - shift
    for axis in (1, 2):
        last = pixels.shape[axis] - 1
        reflected = last - tf.abs(last - tf.abs(tf.range(last + 1) + offsets[:, axis - 1, None]))
        pixels = tf.gather(pixels, reflected, axis=axis, batch_dims=1)
    return pixels


def _cut_out(pixels: tf.Tensor, side: int, draws: tf.Tensor) -> tf.Tensor:
    """Fill a square, which may hang over the border, with each image's mean colour."""
    corners = tf.cast(draws * list(pixels.shape[1:3]), tf.int32) - side // 2
    rows, columns = (tf.range(pixels.shape[1 + axis]) - corners[:, axis, None] for axis in (0, 1))
    in_rows, in_columns = ((places >= 0) & (places < side) for places in (rows, columns))
    is_inside = in_rows[:, :, None, None] & in_columns[:, None, :, None]
    return tf.where(is_inside, tf.reduce_mean(pixels, [1, 2], keepdims=True), pixels)


def _mixed(
    pixels: tf.Tensor, labels: tf.Tensor, alpha: float, draws: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    others, seed = tf.argsort(draws), tf.bitcast(tf.gather(draws, [0, 0]), tf.int32)
    # The share of one gamma variate in the sum of two has a beta distribution.
    gammas = tf.random.stateless_gamma([2, tf.size(draws), 1], seed, alpha, dtype=tf.float64)
    own = tf.cast(tf.reduce_max(gammas, 0) / tf.reduce_sum(gammas, 0), tf.float32)
    blended = own[..., None, None] * pixels + (1 - own[..., None, None]) * tf.gather(pixels, others)
    return blended, own * labels + (1 - own) * tf.gather(labels, others)
