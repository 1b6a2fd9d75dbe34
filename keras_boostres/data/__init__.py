"""Readers of images and ranking data, and their batches."""

from keras_boostres.data.image_sources import read_images
from keras_boostres.data.images import Images
from keras_boostres.data.letor import read_letor
from keras_boostres.data.queries import query_batches

__all__ = ["Images", "query_batches", "read_images", "read_letor"]
