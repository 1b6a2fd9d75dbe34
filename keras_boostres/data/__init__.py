"""Readers and batches."""

from keras_boostres.data.image_sources import read_images
from keras_boostres.data.images import Images

__all__ = ["Images", "read_images"]
