"""Finds the padding that a model's answers do not depend on, and cuts it from rows."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_boostres._typing import Tensor
from keras_boostres.data.datasets import in_batches
from keras_boostres.exits.rows import Arrays, State, selected
from keras_boostres.graphs.equivalence import answer_to, first_difference
from keras_boostres.graphs.generated_rows import count_rows

_TESTED_ROWS = 32
# Cutting may move a logit by this share of the largest, as a probability near 1 has few digits.
_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class Padding:
    """A way to pad some inputs, which are numbered as a `State` has them.

    Attributes:
        marker: The input that shows which positions are padding, such as a mask or the tokens.
        value: What the marker holds at those positions.
        is_on_the_left: Whether the padding comes before a sequence, and not after it.
        sequences: The inputs that share the marker's length, and are cut with it.
    """

    marker: str
    value: float
    is_on_the_left: bool
    sequences: tuple[str, ...]

    def lengths(self, state: State, library: Any = np) -> Tensor:
        """Return each row's length, by `np` or `keras.ops`. A row of padding alone stays whole."""
        marker = state[self.marker]
        is_real = library.not_equal(marker, library.array(self.value, marker.dtype))
        is_real = library.any(is_real, axis=2) if len(marker.shape) == 3 else is_real
        from_the_padded_end = is_real if self.is_on_the_left else library.flip(is_real, axis=1)
        return library.shape(marker)[1] - library.argmax(
            library.where(from_the_padded_end, 1, 0), 1
        )

    def cut(self, state: State, length: Tensor) -> State:
        """Return the rows with at most `length` positions."""
        kept = slice(-length, None) if self.is_on_the_left else slice(length)
        return state | {name: state[name][:, kept] for name in self.sequences}


def trimmed(state: State, paddings: Sequence[Padding]) -> State:
    """Cut a batch of tensors to its longest row."""
    for padding in paddings:
        state = padding.cut(state, ops.max(padding.lengths(state, ops)))
    return state


def trimmed_rows(rows: Arrays, paddings: Sequence[Padding]) -> Iterator[Arrays]:
    """Yield each row as a batch of one, without any of its padding."""
    lengths = [(padding, padding.lengths(rows)) for padding in paddings]
    for index in range(count_rows(rows)):
        row = selected(rows, slice(index, index + 1))
        for padding, each in lengths:
            row = padding.cut(row, each[index])
        yield row


def in_trimmed_batches(rows: Arrays, paddings: Sequence[Padding], size: int) -> Iterator[Arrays]:
    """Yield batches of rows with similar lengths."""
    if not paddings:
        yield from (selected(rows, slice(i, i + size)) for i in range(0, count_rows(rows), size))
        return
    lengths = np.column_stack([padding.lengths(rows) for padding in paddings])
    for chosen in in_batches(np.lexsort(lengths.T), size):
        batch = selected(rows, chosen)
        for padding, longest in zip(paddings, lengths[chosen].max(axis=0), strict=True):
            batch = padding.cut(batch, _rounded_up(int(longest)))
        yield batch


def _rounded_up(length: int) -> int:
    """Keep a length's leading bits, so that more batches can be pooled, and JAX compiles few."""
    bits = 1 if keras.backend.backend() == "jax" else 4
    step = 1 << max(length.bit_length() - bits, 0)
    return -(-length // step) * step


def find_paddings(
    run_model: Callable[[Arrays], np.ndarray], inputs: Sequence[Tensor], rows: Arrays
) -> tuple[Padding, ...]:
    """Return the paddings that a model is shown to ignore.

    Args:
        run_model: Gives the whole model's logits.
        inputs: The model's symbolic inputs. Only those with a free length can be cut.
        rows: Some of the user's rows.
    """
    free = [f"{i}" for i, x in enumerate(inputs) if len(x.shape) in (2, 3) and x.shape[1] is None]
    free = [name for name in free if rows[name].dtype != object]
    candidates = []
    for marker, is_on_the_left in itertools.product(free, [False, True]):
        values, counts = np.unique(rows[marker][:, 0 if is_on_the_left else -1], return_counts=True)
        alike = [name for name in free if rows[name].shape[1] == rows[marker].shape[1]]
        groups = [alike, *({marker, other} for other in alike)]
        for value, group in itertools.product([0, values[counts.argmax()].item()], groups):
            candidates.append(Padding(marker, value, is_on_the_left, tuple(sorted(group))))

    def positions_cut(padding: Padding) -> int:
        return int(np.sum(rows[padding.marker].shape[1] - padding.lengths(rows)))

    found: list[Padding] = []
    for padding in sorted(dict.fromkeys(candidates), key=positions_cut, reverse=True):
        is_free = all(set(padding.sequences).isdisjoint(each.sequences) for each in found)
        if is_free and _is_ignored(padding, run_model, rows):
            found.append(padding)
    return tuple(found)


def _is_ignored(padding: Padding, run_model: Callable[[Arrays], np.ndarray], rows: Arrays) -> bool:
    """Return whether rows that are padded down to a few lengths get the same logits when cut.

    Only the marker is padded. The other sequences keep their values, which must not matter either.
    """

    def run(batch: Arrays) -> Arrays:
        return {"logits": run_model(batch)}

    longest = int(padding.lengths(rows).max())
    for length in sorted({1, min(2, longest), max(longest // 2, 1)}):
        marker = rows[padding.marker].copy()
        marker[:, slice(-length) if padding.is_on_the_left else slice(length, None)] = padding.value
        padded = rows | {padding.marker: marker}
        # A row that is left with padding alone would show nothing.
        padded = selected(padded, np.flatnonzero(padding.lengths(padded) <= length)[:_TESTED_ROWS])
        if not count_rows(padded) or marker.shape[1] == length:
            return False
        expected = answer_to(run, padded)
        actual = answer_to(run, padding.cut(padded, length))
        if not (expected and actual) or first_difference(expected, actual, _TOLERANCE):
            return False
    return True
