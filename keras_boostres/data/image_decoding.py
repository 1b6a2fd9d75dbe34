"""Encoded images into one array."""

import contextlib
import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_BYTES = 8 * 2**30

Encoded = Path | bytes | np.ndarray


def allocate(count: int, shape: Sequence[int]) -> np.ndarray:
    needed = count * math.prod(shape)
    if needed > MAX_BYTES:
        raise ValueError(
            f"{count:,} images of shape {tuple(shape)} take {needed / 2**30:.1f} GiB, and the "
            f"limit is {MAX_BYTES / 2**30:.0f} GiB. Pass a smaller `size`, or your own tf.data."
        )
    return np.empty((count, *shape), "uint8")


def decode_all(sources: Sequence[Encoded], size: Sequence[int] | None) -> np.ndarray:
    """Decode to (images, height, width, 3), resized to `size` if that is given."""
    pixels = allocate(len(sources), decode(sources[0], size, _name(sources[0], 0)).shape)
    for row, source in enumerate(sources):
        name = _name(source, row)
        image = decode(source, size, name)
        if image.shape != pixels.shape[1:]:
            raise ValueError(
                f"Images differ in size: {name} is {image.shape[:2]} and the first is "
                f"{pixels.shape[1:3]}. Pass `size` as (height, width) to resize them."
            )
        pixels[row] = image
    return pixels


def decode(source: Encoded, size: Sequence[int] | None, name: str) -> np.ndarray:
    try:
        if isinstance(source, np.ndarray):
            pixels = _eight_bits(source)
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        else:
            image = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
        image = _as_shown(image)
    except (OSError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot decode {name}: {error}") from error
    return np.asarray(image if size is None else image.resize((size[1], size[0])))


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit sRGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile := image.info.get("icc_profile"):
        colours = image if image.mode in ("L", "CMYK") else image.convert("RGB")
        with contextlib.suppress(ImageCms.PyCMSError):  # viewers too ignore a profile that is unfit
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if alpha is None:
        return image.convert("RGB")
    return Image.composite(
        image.convert("RGBA").convert("RGB"), Image.new("RGB", image.size, "white"), alpha
    )


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """White is 65,535 in wide integers and 1 in floats, unless the values show it to be more."""
    if pixels.dtype == np.uint8:
        return pixels
    whites = [1, 255, 2**16 - 1] if pixels.dtype.kind in "fb" else [2**16 - 1]
    values = np.nan_to_num(pixels.astype(float))
    white = next((white for white in whites if values.max() <= 1.5 * white), 2**31 - 1)
    return np.round(255 * np.clip(values / white, 0, 1)).astype("uint8")


def _name(source: Encoded, row: int) -> str:
    return str(source) if isinstance(source, Path) else f"image {row}"
