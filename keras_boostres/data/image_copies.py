"""Finds the copies of a photograph, also where they were saved again, resized or mirrored."""

import concurrent.futures
import hashlib
import os
from pathlib import Path

import numpy as np
import scipy.sparse
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from keras_boostres.data.image_files import ImageFiles, as_displayed, opened

_THUMBNAIL_SIZE = (8, 8)
_DECODED_SIZE = (128, 128)  # a larger JPEG file is decoded at a fraction of its size
# Two thumbnails show one photograph if their distance is under this share of two others: that to
# a blank of their mean colour, and that to their 20th neighbour. The latter keeps apart images that
# all look alike, such as those from one camera over a production line.
_COPY_DISTANCE = 0.25
_NEIGHBOURS = 20
_WINDOW = 2000  # a copy is sought among at least so many brighter images, and so many darker ones


def originals(images: np.ndarray | ImageFiles) -> np.ndarray:
    """Return, for each image, the number of the first one that shows the same photograph."""
    if isinstance(images, ImageFiles):
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            digests, thumbnails = zip(*pool.map(_file_fingerprint, images.paths), strict=True)
    else:
        digests, thumbnails = zip(*map(_fingerprint, images), strict=True)
    _, first_rows, distinct = np.unique(digests, return_index=True, return_inverse=True)
    groups = _similar_groups(np.stack(thumbnails)[first_rows])[distinct]
    return np.unique(groups, return_index=True)[1][groups]


def _file_fingerprint(path: bytes) -> tuple[str, np.ndarray]:
    file = Path(os.fsdecode(path))
    with opened(file.read_bytes(), str(file)) as image:
        image.draft("RGB", _DECODED_SIZE)
        shown = as_displayed(image).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown)
    return _fingerprint(np.asarray(on_white)[..., :3])


def _fingerprint(pixels: np.ndarray) -> tuple[str, np.ndarray]:
    """Return a hash of an image's pixels, and its `(channels, height, width)` thumbnail."""
    planes = (Image.fromarray(plane.astype("float32")) for plane in np.moveaxis(pixels, -1, 0))
    thumbnail = np.array([p.resize(_THUMBNAIL_SIZE, Image.Resampling.BILINEAR) for p in planes])
    return hashlib.sha256(pixels.tobytes()).hexdigest(), np.nan_to_num(thumbnail)


def _similar_groups(thumbnails: np.ndarray) -> np.ndarray:
    """Return a number for each thumbnail, which it shares with those of the same photograph."""
    count = len(thumbnails)
    plain = thumbnails.reshape(count, -1)
    mirrored = thumbnails[..., ::-1].reshape(count, -1)
    from_blank = np.linalg.norm(thumbnails.std(axis=(2, 3)), axis=1) * _THUMBNAIL_SIZE[0]
    by_brightness = np.argsort(plain.mean(axis=1))
    pairs = []
    for start in range(0, count, _WINDOW):
        rows = by_brightness[start : start + _WINDOW]
        others = by_brightness[max(start - _WINDOW, 0) : start + 2 * _WINDOW]
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, 2 * len(others)), algorithm="brute")
        search.fit(np.concatenate([plain[others], mirrored[others]]))
        distances, found = search.kneighbors(plain[rows])
        limits = _COPY_DISTANCE * np.minimum(from_blank[rows], distances[:, -1])
        row, rank = np.nonzero(distances < limits[:, None])
        pairs.append([rows[row], others[found[row, rank] % len(others)]])
    ends = np.concatenate(pairs, axis=1)
    links = scipy.sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]
