"""What each signature of an export is compared with before the export is kept."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.equivalence import (
    Batch,
    Rows,
    Runner,
    accepted_batches,
    answer_to,
    check_batches,
    first_difference,
    is_half_precision,
    typical_difference,
)
from keras_boostres.graphs.generated_rows import count_rows

# Other runtimes add up in another order, and approximate functions such as exp in their own way.
_TOLERANCE = 1e-3
# bfloat16 has two or three digits, and a deep model loses some of those.
_WIDENING_TOLERANCE = 0.2


@dataclasses.dataclass(frozen=True)
class Reference:
    """The source of a signature, and its answers to the rows that it accepts.

    Attributes:
        run: Gives the source's outputs under the signature's names.
        labels: For each output that holds labels, the label of each class.
        batches: The made-up rows that the export is checked on.
        as_request: Encodes rows, for a signature that takes them in another form.
        tolerance: The largest difference, relative to the size of a row's output.
        compare: Describes a difference, or returns None. See `first_difference`.
        given: Further batches, of the user's own rows, which no file may hold.
    """

    run: Runner
    labels: Mapping[str, np.ndarray]
    batches: Sequence[Batch] = ()
    as_request: Callable[[Rows], Rows] = dict
    tolerance: float = _TOLERANCE
    compare: Callable[..., str | None] = first_difference
    given: Sequence[Batch] = ()

    def with_batches(
        self, inputs: Sequence[Any], sample: Rows | None = None, **options: Any
    ) -> Self:
        """Find rows that the source accepts. The arguments are those of `accepted_batches`."""
        batches = list(accepted_batches(self.answer, inputs, **options))
        given = list(accepted_batches(self.answer, inputs, sample)) if sample else []
        return dataclasses.replace(self, batches=batches, given=given)

    def answer(self, rows: Rows) -> Rows:
        """Return the source's outputs, in the form in which they are compared."""
        return self._comparable(self.run(rows))

    def check(self, result: Runner, subject: str, advice: str) -> None:
        """Raise unless `result` gives every output as the source does. See `check_batches`."""
        check_batches(
            self.answer,
            lambda rows: self._comparable(result(self.as_request(rows))),
            [*self.batches, *self.given],
            subject=subject,
            advice=advice,
            tolerance=self.tolerance,
            compare=self.compare,
        )

    def check_widened_from(self, original: Runner) -> None:
        """Raise unless the source, a float32 copy, answers as its half-precision original does."""
        source = dataclasses.replace(
            self, run=original, given=(), tolerance=_WIDENING_TOLERANCE, compare=typical_difference
        )
        batches = [
            batch._replace(expected=expected)
            for batch in [*self.batches, *self.given]
            if count_rows(batch.rows) > 2 and (expected := answer_to(source.answer, batch.rows))
        ]
        if batches:
            dataclasses.replace(source, batches=batches).check(
                self.run,
                "The model's float32 copy",
                "Build the model under the float32 policy, give it these weights, and export that.",
            )

    def _comparable(self, outputs: Rows) -> Rows:
        """Decode text, and replace each label by the probability that the outputs give it.

        Either of two classes that all but tie is then right, and any other is wrong.
        """
        outputs = {name: _decoded(values) for name, values in outputs.items()}
        for name in outputs.keys() & self.labels.keys() if "probabilities" in outputs else ():
            probabilities = outputs["probabilities"]
            labels = outputs.pop(name).reshape(*probabilities.shape[:-1], -1, 1)
            is_named = labels == _decoded(self.labels[name])
            chosen = np.where(is_named, probabilities[..., None, :], -np.inf).max(axis=-1)
            outputs[_probability_of(name)] = chosen
        return outputs


def in_float32(model: keras.Model) -> keras.Model:
    """Return the model, or a float32 copy, which TensorFlow Serving's REST API and CPUs need."""
    return copied(model, in_float32=True) if is_half_precision(model) else model


def _probability_of(name: str) -> str:
    return f"the probability of {name}"


def _decoded(values: Any) -> np.ndarray:
    """Return text as strings. TensorFlow and LiteRT give bytes, and onnxruntime does not."""
    values = np.asarray(values)
    if values.dtype.kind not in "OSU":
        return values
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.ravel()]
    return np.array(texts, object).reshape(values.shape)
