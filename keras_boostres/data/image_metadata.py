"""EXIF orientations and ICC colour profiles, in TensorFlow ops.

TensorFlow's decoders ignore both, and an export can run nothing but its ops.
"""

import numpy as np
import tensorflow as tf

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


def upright(pixels: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Turn and mirror a file's pixels as its EXIF orientation says."""
    pattern = rf"^\C*?(?:{_BEFORE_EXIF})({_TIFF_HEADER})"

    def turned() -> tf.Tensor:
        orientation = _orientation(tf.strings.regex_replace(file, pattern, r"\1", False))
        result = tf.cond(orientation >= 5, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
        is_mirrored = tf.reduce_any(orientation == [[3, 4, 7, 8], [2, 3, 6, 7]], axis=1)
        return tf.reverse(result, tf.where(is_mirrored)[:, 0])

    return tf.cond(_matches(file, pattern), turned, lambda: pixels)


def in_srgb(pixels: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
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
