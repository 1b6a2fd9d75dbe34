"""How an encoded image becomes a model's pixels.

Training, `boostres predict` and an export's "serving_encoded" all run these TensorFlow ops, so a
file means the same to each of them. TensorFlow's decoders ignore EXIF orientations and ICC colour
profiles, and an export can run nothing but ops, so the second half of this file reads both in ops.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

_LUMA = (0.299, 0.587, 0.114)
_JPEG_RATIOS = (1, 2, 4, 8)  # the factors by which the decoder can shrink an image as it goes
_exact_jpeg = functools.partial(tf.io.decode_jpeg, channels=3, dct_method="INTEGER_ACCURATE")
# The decoders for a file that has no pixels to spare, a few, and 2, 4 and 8 times enough each way.
# The second takes a quarter less time than the first, and is off by a level or two.
JPEG_DECODERS = [
    _exact_jpeg,
    functools.partial(_exact_jpeg, dct_method="INTEGER_FAST", fancy_upscaling=False),
    *(functools.partial(_exact_jpeg, ratio=ratio) for ratio in _JPEG_RATIOS[1:]),
]
# In a result with a shorter side than this, every pixel counts, and antialiasing costs little.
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
        lambda: _decoded_jpeg(file, min_side),
        lambda: _on_white(_png_or_webp(file)),
    )
    return tf.ensure_shape(_upright(_in_srgb(pixels, file), file), [None, None, 3])


def jpeg_decoder_numbers(short_sides: ArrayLike, min_side: tf.Tensor | int) -> tf.Tensor:
    """Return which of `JPEG_DECODERS` is the quickest that leaves each image `min_side` pixels."""
    sides = tf.convert_to_tensor(short_sides, tf.int32)[..., None]
    is_enough = (sides // min_side >= _JPEG_RATIOS) & (sides > min_side)
    return tf.reduce_sum(tf.cast(is_enough, tf.int32), -1)


def _decoded_jpeg(file: tf.Tensor, min_side: tf.Tensor) -> tf.Tensor:
    number = jpeg_decoder_numbers(tf.reduce_min(tf.image.extract_jpeg_shape(file)[:2]), min_side)
    return tf.switch_case(number, [functools.partial(decode, file) for decode in JPEG_DECODERS])


def fitted(pixels: tf.Tensor, size: Sequence[int | None], crop: float | None) -> tf.Tensor:
    """Stretch or crop an image to `size`, as `prepared` describes. The result is float32."""
    if None in size:
        sides = [side or tf.shape(pixels)[axis] for axis, side in enumerate(size)]
        return tf.ensure_shape(_antialiased(pixels, sides), [*size, pixels.shape[-1]])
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
    return rounded(_antialiased(pixels, tf.cast(tf.round(sides * scale), tf.int32)))


def resized(pixels: tf.Tensor, size: Sequence[int | None]) -> tf.Tensor:
    """Resize to float32 pixels, without aliasing."""
    if min(side or 0 for side in size) < _SMALL_SIDE:
        result = _antialiased(pixels, size)
    else:
        # Bilinear sampling is four times as quick, and skips no pixel in a reduction of up to 2.
        result = tf.cond(
            tf.reduce_any(tf.shape(pixels)[:2] <= 2 * tf.constant(size)),
            lambda: tf.image.resize(pixels, size),
            lambda: _antialiased(pixels, size),
        )
    return tf.ensure_shape(result, [*size, pixels.shape[-1]])


def in_channels(pixels: tf.Tensor, channels: int) -> tf.Tensor:
    """Return float32 RGB pixels as they are, or their luma if `channels` is 1."""
    return tf.reduce_sum(pixels * _LUMA, -1, keepdims=True) if channels == 1 else pixels


def rounded(pixels: tf.Tensor) -> tf.Tensor:
    """Round pixels in 0-255 to uint8."""
    return tf.cast(pixels + 0.5, tf.uint8)


def _antialiased(pixels: tf.Tensor, size: Sequence[int | None] | tf.Tensor) -> tf.Tensor:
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


# What comes before the metadata in a JPEG, a PNG and a WebP file. \C matches any byte.
_BEFORE_EXIF = r"Exif\x00\x00|eXIf|EXIF\C{4}"
_TIFF_HEADER = r"II\*\x00|MM\x00\*"
_BEFORE_PROFILE = r"ICC_PROFILE\x00\x01\C|VP8X\C{14}ICCP\C{4}"
_BEFORE_COMPRESSED_PROFILE = r"iCCP\C{1,79}?\x00\x00"
_MAX_BYTES = 2**16  # the size of a JPEG segment
_ORIENTATION_TAG = 274

# The XYZ coordinates of sRGB's red, green and blue, under the D50 white of every ICC profile.
_SRGB_PRIMARIES = np.array(
    [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]], "float32"
)
_LEVELS = np.linspace(0, 1, 256, dtype="float32")
_SRGB_CURVE = np.where(_LEVELS < 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)


class _Bytes:
    """Reads unsigned integers from a string. Offsets outside it are clipped, and never fail."""

    def __init__(self, content: tf.Tensor, is_big_endian: tf.Tensor | bool = True) -> None:
        start = tf.strings.substr(content + b"\0", 0, _MAX_BYTES)
        self.values = tf.cast(tf.io.decode_raw(start, tf.uint8), tf.int64)
        self.is_big_endian = is_big_endian

    def integers(self, offsets: tf.Tensor | int, width: int) -> tf.Tensor:
        places = tf.cast(offsets, tf.int64)[..., None] + np.arange(width)
        last = tf.size(self.values, tf.int64) - 1
        digits = tf.gather(self.values, tf.clip_by_value(places, 0, last))
        powers = 256 ** np.arange(width, dtype="int64")
        return tf.reduce_sum(digits * tf.where(self.is_big_endian, powers[::-1], powers), -1)

    def fixed_points(self, offsets: tf.Tensor) -> tf.Tensor:
        """Read ICC's signed numbers, which have 16 bits on each side of the point."""
        return tf.cast((self.integers(offsets, 4) + 2**31) % 2**32 - 2**31, tf.float32) / 2**16


def _upright(pixels: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Turn and mirror a file's pixels as its EXIF orientation says."""
    pattern = rf"^\C*?(?:{_BEFORE_EXIF})({_TIFF_HEADER})"

    def turned() -> tf.Tensor:
        orientation = _orientation(tf.strings.regex_replace(file, pattern, r"\1", False))
        result = tf.cond(orientation >= 5, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
        is_mirrored = tf.reduce_any(orientation == [[3, 4, 7, 8], [2, 3, 6, 7]], axis=1)
        return tf.reverse(result, tf.where(is_mirrored)[:, 0])

    return tf.cond(_matches(file, pattern), turned, lambda: pixels)


def _in_srgb(pixels: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Convert from an RGB profile of primaries and a curve, such as Display P3 or Adobe RGB."""
    plain, compressed = rf"^\C*?(?:{_BEFORE_PROFILE})", rf"^\C*?{_BEFORE_COMPRESSED_PROFILE}"

    def converted() -> tf.Tensor:
        profile = tf.cond(
            tf.strings.substr(file, 0, 4) == b"\x89PNG",
            lambda: _png_profile(file, compressed),
            lambda: tf.strings.regex_replace(file, plain, "", False),
        )
        return _converted(pixels, _Bytes(profile))

    return tf.cond(_matches(file, rf"\C*(?:{_BEFORE_PROFILE}|iCCP)"), converted, lambda: pixels)


def _matches(file: tf.Tensor, start: str) -> tf.Tensor:
    return tf.strings.regex_full_match(file, rf"{start}\C*")


def _orientation(tiff: tf.Tensor) -> tf.Tensor:
    """Return the orientation, from 1 to 8, or 0 if the first directory has no valid one."""
    reader = _Bytes(tiff, tf.strings.substr(tiff, 0, 1) == b"M")
    directory = reader.integers(4, 4)
    entries = directory + 2 + 12 * tf.range(reader.integers(directory, 2))
    values = reader.integers(entries + 8, 2)
    is_orientation = (reader.integers(entries, 2) == _ORIENTATION_TAG) & (values <= 8)
    return tf.reduce_max(tf.pad(values * tf.cast(is_orientation, tf.int64), [[0, 1]]))


def _png_profile(file: tf.Tensor, pattern: str) -> tf.Tensor:
    header = tf.strings.split(file, b"IDAT", 1)[0]

    def inflated() -> tf.Tensor:
        chunk = tf.strings.regex_replace(header, r"^\C*?(\C{4}iCCP)", r"\1", False)
        length = tf.cast(_Bytes(chunk).integers(0, 4), tf.int32)
        stream = tf.strings.regex_replace(
            tf.strings.substr(chunk, 4, 4 + length), pattern, "", False
        )
        return tf.io.decode_compressed(stream, "ZLIB")

    return tf.cond(_matches(header, pattern), inflated, lambda: tf.constant(b""))


def _converted(pixels: tf.Tensor, profile: _Bytes) -> tf.Tensor:
    entries = 132 + 12 * tf.range(tf.minimum(profile.integers(128, 4), 100))
    wanted = np.frombuffer(b"rXYZgXYZbXYZgTRC", ">u4").astype("int64")
    is_wanted = tf.cast(profile.integers(entries, 4) == wanted[:, None], tf.int64)
    offsets = tf.reduce_sum(is_wanted * profile.integers(entries + 4, 4), axis=1)
    primaries = profile.fixed_points(offsets[:3, None] + [8, 12, 16])
    to_srgb, curve = primaries @ np.linalg.inv(_SRGB_PRIMARIES), _curve(profile, offsets[3])

    def convert() -> tf.Tensor:
        linear = tf.gather(curve, tf.cast(pixels, tf.int32))
        linear = tf.clip_by_value(tf.reshape(linear, [-1, 3]) @ to_srgb, 0, 1)
        levels = tf.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        return tf.reshape(tf.cast(255 * levels + 0.5, tf.uint8), tf.shape(pixels))

    errors = tf.concat([tf.reshape(to_srgb - tf.eye(3), [-1]), curve - _SRGB_CURVE], 0)
    is_srgb = tf.reduce_max(tf.abs(errors)) < 0.003
    return tf.cond(tf.reduce_all(offsets > 0) & ~is_srgb, convert, lambda: pixels)


def _curve(profile: _Bytes, offset: tf.Tensor) -> tf.Tensor:
    """Return the linear light of each of the 256 levels."""
    is_parametric = profile.integers(offset, 4) == int.from_bytes(b"para")
    gamma, a, b, c, d = tf.unstack(profile.fixed_points(offset + 12 + 4 * np.arange(5)), 5)
    piecewise = tf.where(d <= _LEVELS, tf.maximum(a * _LEVELS + b, 0) ** gamma, c * _LEVELS)
    parametric = tf.where(profile.integers(offset + 8, 2) < 3, tf.pow(_LEVELS, gamma), piecewise)

    # Otherwise it is a table, in which one entry is a gamma and none means a straight line.
    count = profile.integers(offset + 8, 4)
    places = tf.cast(count - 1, tf.float32) * _LEVELS
    below = offset + 12 + 2 * tf.cast(places, tf.int64)
    low, high = (tf.cast(profile.integers(at, 2), tf.float32) for at in (below, below + 2))
    table = (low + (high - low) * (places % 1)) / (2**16 - 1)
    power = tf.pow(_LEVELS, tf.where(count == 1, low[0] / 256, 1.0))
    return tf.where(is_parametric, parametric, tf.where(count > 1, table, power))
