"""Checks each image once, and makes sure that it lies in a file that TensorFlow can decode."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from keras_boostres._checks import check_integer, check_number
from keras_boostres._io.files import local_copy
from keras_boostres._typing import PathLike

_JPEG_END = b"\xff\xd9"
_WHITES = (1, 255, 2**16 - 1, 2**31 - 1)


class LabelledFile(NamedTuple):
    """An image as a source lists it. A text that the source leaves out is empty."""

    path: Path
    label: str
    split: str
    label_name: str = ""


@dataclasses.dataclass(frozen=True)
class Preparation:
    """How files become pixels. `image_decoding.prepared` describes the first three attributes.

    Attributes:
        white: The value that is white in files of floats or 32-bit integers. If it is None, the
            brightest such file of the set decides.
    """

    size: Sequence[int | None] = (None, None)
    channels: int = 3
    crop: float | None = None
    white: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.size, Sequence) or len(self.size) != 2:
            raise ValueError(f"`size` must be (height, width). Received: size={self.size!r}.")
        for side in self.size:
            if side is not None:
                check_integer("size", side)
        if self.crop is not None:
            check_number("crop", self.crop, 0, 1, ends="(]")


class Scratch:
    """Temporary files, which last for as long as this object does."""

    def __init__(self) -> None:
        self._resources, self._numbers = contextlib.ExitStack(), itertools.count()
        self._folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        weakref.finalize(self, self._resources.close)

    def local_copy(self, path: PathLike) -> Path:
        return self._resources.enter_context(local_copy(path))

    def write(self, content: bytes) -> Path:
        path = Path(self._folder, str(next(self._numbers)))
        path.write_bytes(content)
        return path

    def has_written(self, path: Path) -> bool:
        return str(path.parent) == self._folder


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """Local JPEG, PNG and WebP files that have been checked.

    Attributes:
        paths: Each file's path, as bytes.
        digests: A hash of each image's original bytes.
        plain_jpeg_sizes: The `(height, width)` of each JPEG file that needs no turning and has no
            colour profile, and zeros for any other file. A pipeline decodes those files directly.
        preparation: How the files become pixels.
        scratch: Keeps any temporary files alive.
    """

    paths: np.ndarray
    digests: np.ndarray
    plain_jpeg_sizes: np.ndarray
    preparation: Preparation
    scratch: Scratch

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> "ImageFiles":
        arrays = (self.paths[rows], self.digests[rows], self.plain_jpeg_sizes[rows])
        return ImageFiles(*arrays, self.preparation, self.scratch)


def checked_files(
    sources: Iterable[Path], preparation: Preparation, scratch: Scratch, *, one_size: bool = True
) -> ImageFiles:
    """Refuse any image that cannot be decoded, and copy those of other formats into PNG files.

    Args:
        sources: Image files. Those that `scratch` wrote are named by their number in a message.
        preparation: How the files are to become pixels. What is None is inferred from the images.
        scratch: Where the copies go.
        one_size: Whether the images must all have one size, if `preparation` names none.
    """
    needs_size = one_size and None in preparation.size
    paths, digests, sizes, plain_sizes, to_convert, whites = [], [], [], [], [], []
    for row, path in enumerate(sources):
        content = path.read_bytes()
        name = f"image {path.name}" if scratch.has_written(path) else str(path)
        with opened(content, name) as image:
            plain_sizes.append(image.size[::-1] if _is_plain_jpeg(image) else (0, 0))
            if not _is_native(image):
                to_convert.append(row)
                image.load()
                whites += [_white(image)] if image.mode in ("I", "F") else []
            elif image.format == "PNG":
                image.verify()
            elif image.format != "WEBP" and _JPEG_END not in content[-64:]:
                image.draft("RGB", (1, 1))
                image.load()  # this fails if the file was cut short
        if needs_size:
            sizes.append(_upright_size(content, name))
            if sizes[-1] != sizes[0]:
                raise ValueError(
                    f"Images differ in size: {name} is {sizes[-1]} and the first is {sizes[0]}. "
                    "Pass `size` as (height, width) to resize them."
                )
        paths.append(path)
        digests.append(hashlib.sha256(content).digest()[:16])

    white = preparation.white or max(whites, default=None)
    for row in to_convert:
        with opened(paths[row].read_bytes(), str(paths[row])) as image:
            paths[row] = scratch.write(encoded(as_displayed(image, white)))
    size = sizes[0] if needs_size else preparation.size
    return ImageFiles(
        np.array([os.fsencode(path.absolute()) for path in paths], object),
        np.array(digests, "S16"),
        np.array(plain_sizes, "int32"),
        dataclasses.replace(preparation, size=tuple(size), white=white),
        scratch,
    )


@contextlib.contextmanager
def opened(content: bytes, name: str) -> Iterator[Image.Image]:
    """Open a file's bytes, and name the file in any error from decoding them."""
    try:
        with Image.open(io.BytesIO(content)) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"Cannot decode {name}: it is not in a known image format.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot decode {name}: {error}") from error


def _is_native(image: Image.Image) -> bool:
    """Return whether TensorFlow decodes it. An MPO file is a JPEG with more images after it."""
    is_still_webp = image.format == "WEBP" and not getattr(image, "is_animated", False)
    return is_still_webp or image.format in ("JPEG", "MPO", "PNG")


def _is_plain_jpeg(image: Image.Image) -> bool:
    if image.format != "JPEG" or "icc_profile" in image.info:
        return False
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _upright_size(content: bytes, name: str) -> tuple[int, int]:
    with opened(content, name) as image:
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow reports a TIFF's size as it will be once it is turned.
        return image.size if is_sideways and image.format != "TIFF" else image.size[::-1]


def _white(image: Image.Image) -> int:
    """Return the value of white: 1 in floats and 65,535 in integers, unless pixels exceed it."""
    peak = np.nan_to_num(np.asarray(image, float), posinf=0).max()
    whites = _WHITES if image.mode == "F" else _WHITES[2:]
    return next((white for white in whites if peak <= 1.5 * white), whites[-1])


def as_displayed(image: Image.Image, white: float | None = None) -> Image.Image:
    """Return the image upright and in 8-bit sRGB, with its transparency."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        white = white if white and image.mode in ("I", "F") else 2**16 - 1
        levels = np.clip(np.nan_to_num(np.asarray(image, float)) / white, 0, 1)
        image = Image.fromarray(np.round(255 * levels).astype("uint8"))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = image if image.mode in ("L", "CMYK") else image.convert("RGB")
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers too ignore a damaged profile
            srgb = ImageCms.createProfile("sRGB")
            colours = (
                ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
                or colours
            )
    plain = Image.fromarray(np.asarray(colours.convert("RGB")))  # without any metadata
    if alpha is not None:
        plain.putalpha(alpha)
    return plain


def encoded(image: Image.Image, format: str = "png") -> bytes:
    """Return the bytes of a file that holds the image."""
    image.save(content := io.BytesIO(), format, compress_level=1)
    return content.getvalue()
