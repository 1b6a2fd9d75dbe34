"""Finds each tree's leaf in `LeafMasks`, with standard TensorFlow ops."""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_boostres._backend.ops import in_pieces, runs_on_tensorflow_kernels
from keras_boostres._backend.prediction import is_serving
from keras_boostres._typing import Tensor
from keras_boostres.layers.leaf_masks import LARGEST, LeafMasks, Nodes

_BYTES_AT_ONCE = 2**20  # of masks, which then stay in the processor's cache
_EXPONENT_OF_HALF = 126


class LeafLookup:
    """A quicker way to a `TreeEnsemble`'s leaves. Its tables are made from the weights.

    A trace holds the tables as constants, so it checks that the trees are still the same.
    """

    def __init__(self, num_features: int, categorical: tuple[int, ...], rounding: str | None):
        self.num_features, self.categorical, self.rounding = num_features, categorical, rounding
        self._nodes: Sequence[Tensor] = ()
        self._tables: _Tables | None = None

    def leaves(
        self, x: Tensor, weights: Sequence[keras.Variable], descend: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """What `descend(x)` gives, as int32. `weights` are those of `Nodes`, in its order."""
        if not runs_on_tensorflow_kernels():
            return descend(x)
        import tensorflow as tf

        with tf.init_scope():
            if not (self._nodes and self._is_current(weights)):
                nodes = Nodes(*(weight.numpy() for weight in weights))
                masks = LeafMasks.of(nodes, self.num_features, self.categorical)
                self._tables = _Tables(masks, self.rounding) if masks else None
                self._nodes = [_as_integers(tf.constant(part)) for part in nodes[: len(weights)]]
        if (tables := self._tables) is None:
            return descend(x)
        if is_serving():
            return tables.leaves(x)
        look_up = functools.partial(in_pieces, tables.leaves, x, tables.rows_at_once)
        if tf.executing_eagerly():
            return look_up()
        return tf.cond(self._is_current(weights), look_up, lambda: descend(x))

    def _is_current(self, weights: Sequence[keras.Variable]) -> Tensor:
        import tensorflow as tf

        pairs = zip(weights, self._nodes, strict=True)
        return tf.reduce_all([tf.reduce_all(_as_integers(w.value) == old) for w, old in pairs])


class _Tables:
    def __init__(self, masks: LeafMasks, rounding: str | None) -> None:
        import tensorflow as tf

        self.rounding = rounding
        self.num_trees, self.words_a_tree = masks.num_trees, masks.words_a_tree
        self.num_groups, self.word_type = int(masks.groups.max()) + 1, masks.masks.dtype
        self.features, self.num_numeric, self.groups = (
            masks.features,
            masks.num_numeric,
            masks.groups,
        )
        self.rows_at_once = max(_BYTES_AT_ONCE // masks.masks[0].nbytes, 64)
        self.edges, self.steps = tf.constant(masks.edges), tf.constant(masks.steps.ravel())
        self.step_starts = _starts(masks.steps)[:, None]
        self.masks = tf.constant(masks.masks.view("int64"))
        self.leaf_of_bit = tf.constant(masks.leaves.ravel())
        self.leaf_starts = _starts(masks.leaves) - _EXPONENT_OF_HALF

    def leaves(self, x: Tensor) -> Tensor:
        import tensorflow as tf

        bins = tf.searchsorted(self.edges, self._values(x))
        steps = tf.gather(self.steps, bins + self.step_starts)
        first, *others = tf.unstack(
            tf.math.unsorted_segment_sum(steps, self.groups, self.num_groups)
        )
        kept = tf.gather(self.masks, first)
        for rows in others:
            with tf.control_dependencies([kept]):  # or all gathers would run first, out of cache
                kept = tf.bitwise.bitwise_and(kept, tf.gather(self.masks, rows))
        words = tf.reshape(tf.bitcast(kept, self.word_type), (-1, len(self.leaf_starts)))
        # A word has one bit or none, and a float's exponent says which.
        exponents = tf.bitwise.right_shift(tf.bitcast(tf.cast(words, tf.float32), tf.int32), 23)
        bits = tf.maximum(exponents, _EXPONENT_OF_HALF) + self.leaf_starts
        leaves = tf.gather_nd(self.leaf_of_bit, bits[..., None])
        leaves = leaves[:, : self.words_a_tree * self.num_trees]
        if self.words_a_tree == 1:
            return leaves
        return tf.reduce_sum(tf.reshape(leaves, (-1, self.words_a_tree, self.num_trees)), 1)

    def _values(self, x: Tensor) -> Tensor:
        """`(features, rows)`."""
        import tensorflow as tf

        raw = tf.gather(tf.transpose(x), self.features)
        values = tf.clip_by_value(raw, -LARGEST, LARGEST)
        if self.rounding and self.num_numeric < len(self.features):
            numbers, codes = values[: self.num_numeric], values[self.num_numeric :]
            values = tf.concat([numbers, getattr(keras.ops, self.rounding)(codes)], 0)
        return tf.where(tf.math.is_nan(raw), -np.inf, values)


def _starts(table: np.ndarray) -> np.ndarray:
    """Where each row begins, once the table is flat."""
    return np.arange(0, table.size, table.shape[1], dtype="int32")


def _as_integers(values: Tensor) -> Tensor:
    """So that NaN equals NaN."""
    import tensorflow as tf

    return tf.bitcast(values, tf.int32) if values.dtype == tf.float32 else values
