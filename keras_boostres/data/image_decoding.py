"""Encoded images into one array."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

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
            image = Image.fromarray(source[..., 0] if source.shape[-1] == 1 else source)
        else:
            image = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
        image = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, TypeError) as error:
        raise ValueError(f"Cannot decode {name}: {error}") from error
    return np.asarray(image if size is None else image.resize((size[1], size[0])))


def _name(source: Encoded, row: int) -> str:
    return str(source) if isinstance(source, Path) else f"image {row}"
