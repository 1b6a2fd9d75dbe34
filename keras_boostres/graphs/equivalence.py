"""The check that ends every conversion: source and result answer alike on the same rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_boostres._backend.keras_internals import layers_within
from keras_boostres._backend.ops import without_tf32
from keras_boostres._backend.prediction import is_slow_alone
from keras_boostres.graphs.copies import copied
from keras_boostres.graphs.generated_rows import (
    Rows,
    awkward_rows,
    candidate_rows,
    count_rows,
    filling_the_batch,
    is_float,
    named_rows,
    rows_with_nan,
    spread,
    vocabularies_of,
)

Runner = Callable[[Rows], Rows]

TOLERANCE = 1e-4  # Tolerances are relative to the size of a row's output.
_HALF_PRECISION_TOLERANCE = 3e-2
# Other runtimes add up in another order, and approximate functions such as exp in their own way.
_EXPORT_TOLERANCE = 1e-3
_WIDENING_TOLERANCE = 0.2  # bfloat16 has two or three digits, and a deep model loses some of those.
_SAMPLE_ROWS = 32  # So many of the user's rows are checked.
_MOST_REPEATS = 12  # A source is run so often to see whether an output is random.


class Batch(NamedTuple):
    """Rows that a source accepts, with what an error calls them and the source's outputs."""

    description: str
    rows: Rows
    expected: Rows


class ConversionError(ValueError):
    """The result of a conversion does not answer as its source does."""


def first_difference(
    expected: Rows,
    actual: Rows,
    tolerance: float = TOLERANCE,
    noise: Rows | None = None,
    *,
    spared: float = 0.0,
) -> str | None:
    """Describe the first output that differs, or return None.

    Where the source gives NaN or an infinity it has no answer, and any result is accepted. `noise`
    is a further allowance for each row of each output. `spared` is the share of rows that may
    differ by any amount, or of cells where an output is not of floats.
    """
    for name, wanted in expected.items():
        if name not in actual:
            return f"it has no output {name!r}"
        wanted, found = np.asarray(wanted), np.asarray(actual[name])
        if wanted.shape != found.shape:
            return f"{name!r} has the shape {found.shape}, and not {wanted.shape}"
        allowed = noise[name] if noise else 0.0
        if is_float(wanted.dtype):
            allowed = allowed + tolerance * _row_sizes(wanted)
        is_off = _distances(wanted, found) > allowed
        counted = _row_maxima(is_off) if is_float(wanted.dtype) else is_off
        if counted.sum() > spared * counted.size:
            cell = is_off.argmax()
            return f"{name!r} is {found.flat[cell]!s} where it should be {wanted.flat[cell]!s}"
    return None


@dataclasses.dataclass(frozen=True)
class Reference:
    """The source of a conversion, and its answers to the rows that it accepts.

    Attributes:
        run: Gives the source's outputs under the result's names. `runner_of` makes one of a model.
        labels: For each output that holds labels, the label of each class.
        batches: The rows that the result is checked on.
        as_request: Encodes rows, for a result that takes them in another form.
        tolerance: The largest difference, relative to the size of a row's output.
        compare: Describes a difference, or returns None, as `first_difference` does.
        has_real_rows: Whether `batches` come from the user's own rows, which no file may hold.
    """

    run: Runner
    labels: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    batches: Sequence[Batch] = ()
    as_request: Callable[[Rows], Rows] = dict
    tolerance: float = _EXPORT_TOLERANCE
    compare: Callable[..., str | None] = first_difference
    has_real_rows: bool = False

    def with_batches(self, *args: Any, **kwargs: Any) -> Self:
        """Find rows that the source accepts. The arguments are those of `accepted_batches`."""
        batches = list(accepted_batches(self.answer, *args, **kwargs))
        return dataclasses.replace(self, batches=batches)

    def answer(self, rows: Rows) -> Rows:
        """Return the source's outputs, in the form in which they are compared."""
        return self._comparable(self.run(rows))

    @without_tf32()
    def check(self, result: Runner, subject: str, advice: str) -> None:
        """Raise a `ConversionError` unless `result` answers as the source does.

        Args:
            result: Runs the result. It may have more outputs than the source.
            subject: What the error calls the result, such as "The ONNX file".
            advice: The error's last sentence, which says what to do.
        """
        if not self.batches:
            raise ConversionError(
                f"{subject} cannot be compared with its source, which accepts none of the rows "
                "that were tried. `kb.export` and `kb.boostify` take a few real ones as "
                "`sample_data`."
            )
        for description, rows, expected in self.batches:
            try:
                actual = self._comparable(result(self.as_request(rows)))
            except Exception as error:  # The runtimes' errors share no base class.
                reason = " ".join(str(error).split())[:500]
                raise ConversionError(
                    f"{subject} fails on {description}, which its source accepts: {reason} {advice}"
                ) from error
            compare = functools.partial(self.compare, expected, actual, self.tolerance)
            difference = compare()
            if difference and all(map(compare, _growing_noise(self.answer, rows, expected))):
                raise ConversionError(
                    f"{subject} differs from its source on {description}: {difference}. {advice}"
                )

    def check_widened_from(self, original: Runner) -> None:
        """Raise unless the source, a float32 copy, answers as its half-precision original does."""
        # Between two precisions, a row near a tie or a threshold can move by any amount.
        compare = functools.partial(first_difference, spared=0.5)
        source = Reference(original, self.labels, tolerance=_WIDENING_TOLERANCE, compare=compare)
        batches = [
            batch._replace(expected=expected)
            for batch in self.batches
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
            outputs[f"the probability of {name}"] = chosen
        return outputs


def check_same_model(
    source: keras.Model,
    result: keras.Model,
    inputs: Any,
    subject: str,
    advice: str,
    sample_data: Any = None,
) -> None:
    """Apply `Reference.check` to two models, which take what the symbolic `inputs` describe."""
    specs = keras.tree.flatten(inputs)
    sample = None if sample_data is None else named_rows(sample_data, inputs)
    reference = Reference(runner_of(source, inputs), tolerance=tolerance_for(source))
    reference = reference.with_batches(specs, sample, vocabularies_of(source, specs))
    reference.check(runner_of(result, inputs), subject, advice)


def tolerance_for(model: keras.Layer) -> float:
    """Return the tolerance that the model's precision allows."""
    return _HALF_PRECISION_TOLERANCE if is_half_precision(model) else TOLERANCE


def is_half_precision(model: keras.Layer) -> bool:
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers_within(model))


def in_float32(model: keras.Model) -> keras.Model:
    """Return the model, or a float32 copy, which TensorFlow Serving's REST API and CPUs need."""
    return copied(model, in_float32=True) if is_half_precision(model) else model


def runner_of(model: Callable[..., Any], inputs: Any) -> Runner:
    """Call a model in inference mode, with named rows arranged as its symbolic `inputs` are.

    Outputs are named by their keys or positions. The runner keeps the state that calls change,
    such as a random layer's seed, so the model's own stays as it was.
    """
    state = keras.StatelessScope()

    def run(rows: Rows) -> Rows:
        tensors = keras.tree.map_structure(
            lambda x: keras.ops.convert_to_tensor(rows[x.name], x.dtype), inputs
        )
        with state:
            outputs = model(tensors, training=False)
        return {
            "/".join(map(str, path)) or "output": keras.ops.convert_to_numpy(value)
            for path, value in keras.tree.flatten_with_path(outputs)
        }

    return run


def overall_difference(
    expected: Rows, actual: Rows, tolerance: float, noise: Rows | None = None
) -> str | None:
    """Do what `first_difference` does for a quantised result, whose numbers are all a little off.

    `tolerance` bounds the root mean square error relative to that of the output. For an output
    that is not of floats, it bounds the fraction of cells that differ.
    """
    for name, wanted in expected.items():
        if name not in actual or np.shape(actual[name]) != wanted.shape:
            return first_difference({name: wanted}, actual)
        distances = np.maximum(_distances(wanted, actual[name]) - (noise[name] if noise else 0), 0)
        distances = distances.clip(max=1e30)  # It is huge where the result is NaN.
        if is_float(wanted.dtype):
            error = np.linalg.norm(distances) / (np.linalg.norm(wanted[np.isfinite(wanted)]) or 1)
        else:
            error = distances.mean()
        if error > tolerance:
            return f"{name!r} is {min(error, 99):.0%} off the model's"
    return None


def accepted_batches(
    source: Runner,
    inputs: Sequence[Any],
    sample: Rows | None = None,
    vocabularies: Mapping[str, np.ndarray] | None = None,
) -> Iterator[Batch]:
    """Yield what the source accepts of: one row alone; ordinary, awkward and NaN rows.

    Args:
        source: Maps a batch of named inputs to named outputs.
        inputs: A `name`, `shape` and `dtype` for each input, as Keras tensors and TensorFlow's
            specs have them.
        sample: A few rows, to use in place of random ones.
        vocabularies: The values to draw inputs of words or tokens from, as `vocabularies_of` gives.
    """
    first = [0, 0] if is_slow_alone(inputs) else [0]
    candidates = candidate_rows(inputs, vocabularies or {})
    for ordinary in [spread(sample, _SAMPLE_ROWS)] if sample else candidates:
        alone = filling_the_batch(
            {name: values[first] for name, values in ordinary.items()}, inputs
        )
        if outputs := answer_to(source, alone):
            yield Batch("one row alone", alone, outputs)
            break
    else:
        return

    # Most models accept every kind of row, so one batch usually does for all.
    kinds = {"ordinary rows": ordinary, **awkward_rows(ordinary)}
    together = {name: np.concatenate([rows[name] for rows in kinds.values()]) for name in ordinary}
    has_free_batch = all(spec.shape[0] is None for spec in inputs)
    if has_free_batch and (outputs := answer_to(source, together)):
        yield Batch("a batch with padding, zeros and negatives", together, outputs)
    else:
        for description, rows in kinds.items():
            if outputs := answer_to(source, rows := filling_the_batch(rows, inputs)):
                yield Batch(description, rows, outputs)

    holed = rows_with_nan(ordinary)
    if holed and (outputs := answer_to(source, holed := filling_the_batch(holed, inputs))):
        # Some ReLU kernels turn NaN into 0. Rows then lose all that set them apart, which is no
        # way of reading a missing value, and no other runtime need repeat it.
        tables = [values for values in outputs.values() if np.ndim(values) and len(values) > 1]
        if any(_distances(values[0], values[1]).any() for values in tables):
            yield Batch("rows with NaN", holed, outputs)


@without_tf32()
def answer_to(source: Runner, rows: Rows) -> Rows | None:
    """Return the source's outputs, or None if it refuses the rows or has no number for any."""
    try:
        outputs = source(rows)
    except Exception:  # A model may refuse rows with any error.
        return None
    floats = [np.asarray(y, float) for y in outputs.values() if is_float(np.asarray(y).dtype)]
    return outputs if not floats or any(np.isfinite(y).any() for y in floats) else None


def _growing_noise(source: Runner, rows: Rows, expected: Rows) -> Iterator[Rows]:
    """Yield how far the source has strayed from itself, by rounding or by chance, after each call.

    An output that moves far when its inputs move by a few units in the last place cannot be
    computed more exactly than that. One that changes from call to call cannot be compared.
    """

    def strayed(factor: float) -> Rows:
        moved = {n: (x * factor).astype(x.dtype) for n, x in rows.items() if is_float(x.dtype)}
        outputs = answer_to(source, rows | moved) or expected
        return {name: _row_maxima(_distances(y, outputs[name])) for name, y in expected.items()}

    below, above = strayed(1 - 1e-6), strayed(1 + 1e-6)
    noise = {name: 4 * np.maximum(below[name], above[name]) for name in expected}
    yield noise
    for _ in range(_MOST_REPEATS):  # A random class, or a narrow dropout, can repeat itself.
        for name, distances in strayed(1).items():
            y = expected[name]
            if distances.max() > (TOLERANCE * _row_sizes(y).max() if is_float(y.dtype) else 0):
                noise[name] = np.full_like(distances, np.inf)
        yield noise


def _decoded(values: Any) -> np.ndarray:
    """Return text as strings. TensorFlow and LiteRT give bytes, and onnxruntime does not."""
    values = np.asarray(values)
    if values.dtype.kind not in "OSU":
        return values
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.ravel()]
    return np.array(texts, object).reshape(values.shape)


def _distances(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    if not is_float(np.asarray(expected).dtype):
        return np.asarray(expected != actual, float)
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    with np.errstate(invalid="ignore"):
        distances = np.nan_to_num(np.abs(actual - expected), nan=np.finfo(float).max)
    return np.where(np.isfinite(expected), distances, 0)


def _row_sizes(values: np.ndarray) -> np.ndarray:
    """Return each row's largest number, or a typical row's if its own cancel to nearly 0."""
    sizes = _row_maxima(np.abs(np.nan_to_num(np.asarray(values, float), posinf=0, neginf=0)))
    return np.maximum(sizes, max(np.median(sizes), 1e-3))


def _row_maxima(values: np.ndarray) -> np.ndarray:
    return np.max(values, axis=tuple(range(1, np.ndim(values))), keepdims=True, initial=0)
