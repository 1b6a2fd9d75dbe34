"""Numbers stored by 64-bit key, read alike in NumPy and in an export."""

import dataclasses
import functools
import types
from typing import Any, Self

import numpy as np

from keras_boostres._backend.ops import runs_on_tensorflow_kernels

_END = np.iinfo("int64").max  # above every key, so that a search always lands in the table


@dataclasses.dataclass(frozen=True)
class KeyTable:
    """Sorted `keys`, and a row of `values` for each. An absent key reads as zeros."""

    keys: np.ndarray
    values: np.ndarray

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(np.array([_END]), np.zeros((1, width), "float32"))

    def emptied(self) -> Self:
        return self.empty(self.values.shape[1])

    def __getitem__(self, keys: Any) -> Any:
        xp = operations_for(keys)
        index = xp.searchsorted(self.keys, keys)
        index = xp.where(xp.take(self.keys, index) == keys, index, len(self.keys) - 1)
        return xp.take(self.values, index)

    def plus(self, keys: np.ndarray, values: np.ndarray) -> Self:
        """With `values` added to the rows of these distinct keys."""
        merged = np.union1d(self.keys, keys)
        sums = np.zeros((len(merged), self.values.shape[1]), "float32")
        sums[np.searchsorted(merged, self.keys)] = self.values
        sums[np.searchsorted(merged, keys)] += values
        return type(self)(merged, sums)


def joined(first: Any, second: Any) -> Any:
    """The key of an ordered pair. Keys of cells have 60 bits, so nothing overflows."""
    return 2 * first + second


def operations_for(array: Any) -> Any:
    """The few functions that statistics need, for an array or for a tensor."""
    return _IN_ARRAYS if isinstance(array, np.ndarray) else _in_tensors()


_IN_ARRAYS = types.SimpleNamespace(
    take=lambda values, index, axis=0: np.take(values, index, axis),
    searchsorted=np.searchsorted,
    where=np.where,
    concatenate=np.concatenate,
    sum=np.sum,
    sort=np.sort,
    log=np.log,
    flatten=lambda values: values.reshape(len(values), -1),
)


@functools.cache
def _in_tensors() -> Any:
    import tensorflow as tf

    def searchsorted(keys: np.ndarray, wanted: Any) -> Any:
        if runs_on_tensorflow_kernels():
            found = tf.searchsorted(keys, tf.reshape(wanted, [-1]), out_type=tf.int64)
            return tf.ensure_shape(tf.reshape(found, tf.shape(wanted)), wanted.shape)
        # By halving, since ONNX has no such op.
        table, low, size = tf.constant(keys), tf.zeros_like(wanted), len(keys)
        while size > 1:
            is_later = tf.gather(table, low + (size // 2 - 1)) < wanted
            low, size = tf.where(is_later, low + size // 2, low), size - size // 2
        return low

    return types.SimpleNamespace(
        take=lambda values, index, axis=0: tf.gather(values, index, axis=axis),
        searchsorted=searchsorted,
        where=tf.where,
        concatenate=tf.concat,
        sum=tf.reduce_sum,
        sort=tf.sort,
        log=tf.math.log,
        flatten=lambda values: tf.reshape(values, (-1, values.shape[1:].num_elements())),
    )
