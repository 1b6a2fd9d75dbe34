"""Finds each tree's leaf in `LeafMasks`, with standard TensorFlow ops."""

import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_boostres._backend import tf
from keras_boostres._backend.ops import (
    are_unchanged,
    gather,
    runs_on_tensorflow_kernels,
    snapshot_of,
)
from keras_boostres._backend.prediction import in_chunks, is_serving
from keras_boostres._typing import Tensor
from keras_boostres.layers.leaf_masks import LARGEST, LeafMasks, Nodes, column_bits, node_records

_BYTES_AT_ONCE = 2**20  # So many bytes of masks stay in the processor's cache.
_WORDS_IN_FLOAT32 = 7  # Its exponent can tell 7 x 32 bits apart.


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]`. TensorFlow's `gather_nd` copies short rows faster than `gather`."""
    if not runs_on_tensorflow_kernels():
        return gather(values, indices)
    return tf.gather_nd(tf.convert_to_tensor(values), tf.expand_dims(indices, -1))


class LeafLookup:
    """Keeps a layer's lookup tables, which are made from its weights at the first call.

    A trace holds the tables as constants, so it checks that the trees are still the same.
    """

    def __init__(self, num_features: int, categorical: tuple[int, ...], rounding: str | None):
        self.num_features, self.categorical, self.rounding = num_features, categorical, rounding
        self._snapshot: Sequence[Tensor] = ()
        self._tables: _Tables | None = None

    def leaves(
        self, x: Tensor, weights: Sequence[keras.Variable], descend: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return what `descend(x)` does. `weights` are the fields of `Nodes`, in their order."""
        if not runs_on_tensorflow_kernels():
            return descend(x)
        with tf.init_scope():
            if not (self._snapshot and are_unchanged(weights, self._snapshot)):
                nodes = Nodes(*(weight.numpy() for weight in weights))
                masks = LeafMasks.of(nodes, self.num_features, self.categorical)
                self._tables = _Tables(masks, nodes, self) if masks else None
                self._snapshot = snapshot_of(weights)
        if (tables := self._tables) is None:
            return descend(x)
        if is_serving():
            return tables.leaves(x)
        look_up = functools.partial(in_chunks, tables.leaves, x, tables.rows_at_once)
        if tf.executing_eagerly():
            return look_up()
        return tf.cond(are_unchanged(weights, self._snapshot), look_up, lambda: descend(x))


class _Tables:
    """A forest's `LeafMasks` as constants, and the ops that read them."""

    def __init__(self, masks: LeafMasks, nodes: Nodes, lookup: LeafLookup) -> None:
        table, offsets, top = masks.masks, masks.offsets, masks.top
        self.features, self.groups, self.steps = masks.features, masks.groups, masks.steps
        self.num_numeric = sum(feature not in lookup.categorical for feature in self.features)
        self.edges, self.offsets = tf.constant(masks.edges), tf.constant(offsets.ravel())
        self.offset_starts = np.arange(0, offsets.size, offsets.shape[1], dtype="int32")[:, None]
        self.masks = tf.constant(table.reshape(len(table), -1).view("int64"))
        self.mask_shape, self.word_type = table.shape[1:], table.dtype
        self.rows_at_once = max(_BYTES_AT_ONCE // table[0].nbytes, 64)
        self.rounding, self.tree_starts = lookup.rounding, top.tree_starts

        self.first_leaf = int(np.count_nonzero(np.diff(top.children)))
        self.leaf_numbers = None  # `pack` stores the leaves in this order, and older files do not.
        if self.steps:
            self.column_bits = column_bits(lookup.num_features)
            records = node_records(nodes, lookup.num_features)
            self.subtrees = tf.constant(records[top.leaves])
            self.successors = tf.constant(records[nodes.successors])
        elif (np.diff(top.leaves) != 1).any():
            self.leaf_numbers = tf.constant(top.leaves - self.first_leaf, tf.int32)

    def leaves(self, x: Tensor) -> Tensor:
        """Return each row's leaf in each tree, as `(rows, trees)`."""
        positions = self._positions(self._reachable(x))
        if self.steps:
            return self._descend(x, take(self.subtrees, positions)) - self.first_leaf
        return positions if self.leaf_numbers is None else take(self.leaf_numbers, positions)

    def _reachable(self, x: Tensor) -> Tensor:
        """Return the AND of each row's masks, as `(rows, words, trees)`."""
        raw = tf.gather(tf.transpose(x), self.features)
        values = tf.clip_by_value(raw, -LARGEST, LARGEST)
        if self.rounding and self.num_numeric < len(self.features):
            numbers, codes = values[: self.num_numeric], values[self.num_numeric :]
            values = tf.concat([numbers, getattr(keras.ops, self.rounding)(codes)], 0)
        bins = tf.searchsorted(self.edges, tf.where(tf.math.is_nan(raw), -np.inf, values))
        offsets = take(self.offsets, bins + self.offset_starts)
        num_groups = int(self.groups.max()) + 1
        first, *others = tf.unstack(tf.math.unsorted_segment_sum(offsets, self.groups, num_groups))

        reachable = tf.gather(self.masks, first)
        for rows in others:
            # Without this order, all the gathers would run first and overflow the cache.
            with tf.control_dependencies([reachable]):
                reachable = tf.bitwise.bitwise_and(reachable, tf.gather(self.masks, rows))
        words = tf.reshape(tf.bitcast(reachable, self.word_type), (-1, *self.mask_shape))
        return words[..., : len(self.tree_starts)]

    def _positions(self, words: Tensor) -> Tensor:
        """Return the place of each tree's one bit among all trees' leaves.

        As a float, a word with one bit is a power of two, and its exponent says which bit it is.
        """
        num_words = self.mask_shape[0]
        floats = np.finfo("float32" if num_words <= _WORDS_IN_FLOAT32 else "float64")
        powers, first_exponent = tf.cast(words, floats.dtype), 1 - floats.minexp
        if num_words > 1:  # Scaled and summed, the words become one power of two.
            scales = 2.0 ** (32 * np.arange(num_words) + floats.minexp)
            powers, first_exponent = tf.matmul(scales[None].astype(floats.dtype), powers), 1
        bits = tf.bitcast(tf.squeeze(powers, 1), f"int{floats.bits}")
        exponents = tf.cast(tf.bitwise.right_shift(bits, floats.nmant), tf.int32)
        return exponents + (self.tree_starts - first_exponent).astype("int32")

    def _descend(self, x: Tensor, records: Tensor) -> Tensor:
        """Walk down the last steps from the nodes of `records`, and return the nodes reached."""
        missing, finite = tf.math.is_nan(x), tf.clip_by_value(x, -LARGEST, LARGEST)
        table = tf.concat([tf.where(missing, side, finite) for side in (-np.inf, np.inf)], 1)
        row_starts = tf.range(0, tf.size(table), table.shape[1])[:, None]
        table = tf.reshape(table, [-1])
        for _ in range(self.steps):
            lower_half = tf.cast(records, tf.int32)
            upper_half = tf.cast(tf.bitwise.right_shift(records, 32), tf.int32)
            thresholds = tf.bitcast(upper_half, tf.float32)
            columns = tf.bitwise.bitwise_and(lower_half, 2**self.column_bits - 1)
            goes_right = tf.cast(take(table, row_starts + columns) > thresholds, tf.int32)
            left = tf.bitwise.right_shift(lower_half, self.column_bits)
            records = take(self.successors, left + goes_right)
        return tf.bitwise.right_shift(tf.cast(records, tf.int32), self.column_bits + 1)
