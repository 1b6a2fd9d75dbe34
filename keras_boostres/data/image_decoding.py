"""How an encoded image becomes a model's pixels.

Training, `boostres predict` and an export's "serving_encoded" all run these TensorFlow ops, so a
file means the same to each of them.
"""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from keras_boostres.data.image_metadata import in_srgb, upright

_LUMA = (0.299, 0.587, 0.114)
_JPEG_RATIOS = (1, 2, 4, 8)  # the factors by which the decoder can shrink an image as it goes
# In a result with a shorter side than this, every pixel counts, and a careful filter costs little.
_SMALL_SIDE = 128
_ASPECT_RANGE = math.log(4 / 3)

# The flag for an animation is bit 1 of an extended header. Some releases crash on such a file.
_STILL_WEBP = r"RIFF\C{4}WEBP(VP8[ L]|VP8X\C{4}[\x00\x04\x08\x0c\x10\x14\x18\x1c $(,048<])\C*"


def prepared(
    file: tf.Tensor, size: Sequence[int | None], channels: int = 3, crop: float | None = None
) -> tf.Tensor:
    """Return a file's uint8 pixels, upright, in sRGB, on white, and fitted to `size`.

    Args:
        file: The bytes of a JPEG, PNG or still WebP file.
        size: `(height, width)`. A side that is None stays as it is.
        channels: 3 for RGB, or 1 for grey.
        crop: None stretches the whole image to `size`. A number keeps the proportions, and takes
            that share of each side of the largest central box that has the shape of `size`.
    """
    pixels = decoded(file, needed_side(size, crop))
    return rounded(in_channels(fitted(pixels, size, crop), channels))


def needed_side(size: Sequence[int | None], crop: float | None) -> int:
    """Return the shorter side down to which a photograph can shrink before it is fitted."""
    sides = [side for side in size if side is not None]
    if len(sides) < 2:
        return tf.int32.max
    margin = 4 if min(sides) < _SMALL_SIDE else 1
    return math.ceil(margin * max(sides) / (crop or 1))


@tf.function(
    input_signature=[tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int32)], autograph=False
)
def decoded(file: tf.Tensor, min_side: tf.Tensor) -> tf.Tensor:
    """Return uint8 RGB pixels as a viewer shows them. A JPEG may shrink, down to `min_side`."""
    pixels = tf.cond(
        tf.strings.substr(file, 0, 2) == b"\xff\xd8",
        lambda: decoded_jpeg(file, min_side),
        lambda: _on_white(_png_or_webp(file)),
    )
    return tf.ensure_shape(upright(in_srgb(pixels, file), file), [None, None, 3])


def decoded_jpeg(file: tf.Tensor, min_side: tf.Tensor | int | None) -> tf.Tensor:
    """As `decoded`, for a JPEG file that needs no turning and has no colour profile."""
    decoders = [
        functools.partial(tf.io.decode_jpeg, file, 3, ratio, dct_method="INTEGER_ACCURATE")
        for ratio in _JPEG_RATIOS
    ]
    if min_side is None:
        return decoders[0]()
    spare = tf.reduce_min(tf.image.extract_jpeg_shape(file)[:2]) // min_side
    return tf.switch_case(tf.reduce_sum(tf.cast(spare >= _JPEG_RATIOS[1:], tf.int32)), decoders)


def fitted(pixels: tf.Tensor, size: Sequence[int | None], crop: float | None) -> tf.Tensor:
    """Stretch or crop an image to `size`, as `prepared` describes. The result is float32."""
    if None in size:
        sides = [side or tf.shape(pixels)[axis] for axis, side in enumerate(size)]
        return tf.ensure_shape(_resized_carefully(pixels, sides), [*size, pixels.shape[-1]])
    if crop is not None:
        pixels = _box(pixels, _largest_box(pixels, size) * crop, 0.5)
    return resized(pixels, size)


def randomly_cropped(
    pixels: tf.Tensor, size: Sequence[int], min_area: float, stretches: bool, draws: tf.Tensor
) -> tf.Tensor:
    """Resize a random box to `size`. `draws` are four uniform numbers in [0, 1)."""
    whole = _sides(pixels) if stretches else _largest_box(pixels, size)
    area, aspect = min_area + (1 - min_area) * draws[0], _ASPECT_RANGE * (2 * draws[1] - 1)
    sides = whole * tf.sqrt(area * tf.exp(aspect * tf.constant([1.0, -1.0])))
    return resized(_box(pixels, sides, draws[2:4]), size)


def shrunk(pixels: tf.Tensor, short_side: int) -> tf.Tensor:
    """Return uint8 pixels of the same proportions, with a shorter side of at most `short_side`."""
    sides = _sides(pixels)
    scale = tf.minimum(short_side / tf.reduce_min(sides), 1.0)
    return rounded(_resized_carefully(pixels, tf.cast(tf.round(sides * scale), tf.int32)))


def resized(pixels: tf.Tensor, size: Sequence[int | None]) -> tf.Tensor:
    """Resize to float32 pixels, without aliasing."""
    if min(side or 0 for side in size) < _SMALL_SIDE:
        result = _resized_carefully(pixels, size)
    else:
        # Bilinear sampling is four times as quick, and skips no pixel until it halves an image.
        result = tf.cond(
            tf.reduce_any(tf.shape(pixels)[:2] <= 2 * tf.constant(size)),
            lambda: tf.image.resize(pixels, size),
            lambda: _resized_carefully(pixels, size),
        )
    return tf.ensure_shape(result, [*size, pixels.shape[-1]])


def in_channels(pixels: tf.Tensor, channels: int) -> tf.Tensor:
    """Return float32 RGB pixels as they are, or their luma if `channels` is 1."""
    return tf.reduce_sum(pixels * _LUMA, -1, keepdims=True) if channels == 1 else pixels


def rounded(pixels: tf.Tensor) -> tf.Tensor:
    """Round pixels in 0-255 to uint8."""
    return tf.cast(pixels + 0.5, tf.uint8)


def _resized_carefully(pixels: tf.Tensor, size: Sequence[int | None] | tf.Tensor) -> tf.Tensor:
    return tf.cond(
        tf.reduce_all(tf.shape(pixels)[:2] == size),
        lambda: tf.cast(pixels, tf.float32),
        lambda: tf.clip_by_value(tf.image.resize(pixels, size, "bicubic", antialias=True), 0, 255),
    )


def _sides(pixels: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(pixels)[:2], tf.float32)


def _largest_box(pixels: tf.Tensor, size: Sequence[int | None]) -> tf.Tensor:
    shape = tf.constant(size, tf.float32)
    return shape * tf.reduce_min(_sides(pixels) / shape)


def _box(pixels: tf.Tensor, sides: tf.Tensor, position: tf.Tensor | float) -> tf.Tensor:
    """Cut out a box, whose `position` runs from 0 at the top left to 1 at the bottom right."""
    whole = _sides(pixels)
    sides = tf.clip_by_value(tf.round(sides), 1, whole)
    corner = tf.round((whole - sides) * position)
    (top, left), (height, width) = (tf.unstack(tf.cast(v, tf.int32)) for v in (corner, sides))
    return tf.slice(pixels, [top, left, 0], [height, width, pixels.shape[-1]])


def _png_or_webp(file: tf.Tensor) -> tf.Tensor:
    """Return RGB or RGBA pixels."""

    def png() -> tf.Tensor:
        # An alpha channel that TensorFlow adds by itself is wrong for files of under 8 bits.
        header = tf.strings.split(file, b"IDAT", 1)[0]
        has_alpha = tf.strings.regex_full_match(header, r"\C{25}[\x04\x06]\C*|\C*tRNS\C*")
        return tf.cond(
            has_alpha, lambda: tf.io.decode_png(file, 4), lambda: tf.io.decode_png(file, 3)
        )

    def webp() -> tf.Tensor:
        is_webp = tf.strings.regex_full_match(file, _STILL_WEBP)
        check = tf.debugging.Assert(is_webp, ["An image must be a JPEG, PNG or still WebP file."])
        with tf.control_dependencies([check]):
            return tf.raw_ops.DecodeImage(contents=file, channels=0, expand_animations=False)

    return tf.cond(tf.strings.substr(file, 0, 4) == b"\x89PNG", png, webp)


def _on_white(pixels: tf.Tensor) -> tf.Tensor:
    def blended() -> tf.Tensor:
        values = tf.cast(pixels, tf.float32)
        return rounded(255 + (values[..., :3] - 255) * (values[..., 3:] / 255))

    return tf.cond(tf.shape(pixels)[-1] == 4, blended, lambda: pixels)
