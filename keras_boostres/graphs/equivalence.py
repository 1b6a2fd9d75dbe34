"""The check that ends every conversion: source and result answer alike on the same rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_boostres._backend.keras_internals import graph_of, layers_within
from keras_boostres._backend.ops import without_tf32
from keras_boostres._backend.prediction import is_slow_alone
from keras_boostres.graphs.generated_rows import (
    Rows,
    awkward_rows,
    candidate_rows,
    filling_the_batch,
    is_float,
    named_rows,
    rows_with_nan,
    spread,
    vocabularies_of,
)

Runner = Callable[[Rows], Rows]

TOLERANCE = 1e-4  # Tolerances are relative to the size of a row's output.
HALF_PRECISION_TOLERANCE = 3e-2
_SAMPLE_ROWS = 32  # So many of the user's rows are checked.
_MOST_REPEATS = 12  # A source is run so often to see whether an output is random.


class Batch(NamedTuple):
    """Rows that a source accepts, with what an error calls them and the source's outputs."""

    description: str
    rows: Rows
    expected: Rows


class ConversionError(ValueError):
    """The result of a conversion does not answer as its source does."""


def check_equivalent(
    source: Runner,
    result: Runner,
    inputs: Sequence[Any],
    *,
    subject: str,
    advice: str,
    tolerance: float = TOLERANCE,
    sample: Rows | None = None,
    vocabularies: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Raise a `ConversionError` unless `result` answers as `source` does.

    Both run on ordinary rows and on the awkward ones that the source accepts: padding, zeros,
    negatives, NaN, and one row alone.

    Args:
        source: Maps a batch of named inputs to named outputs; `runner_of` makes one of a model.
        result: Does the same. It may have more outputs than the source.
        inputs: A `name`, `shape` and `dtype` for each input, as Keras tensors and TensorFlow's
            specs have them.
        subject: What the error calls the result, such as "The ONNX file".
        advice: The error's last sentence, which says what to do.
        tolerance: The largest difference, relative to the size of a row's output.
        sample: A few real rows, to use in place of random ones.
        vocabularies: The values to draw inputs of words or tokens from, as `vocabularies_of` gives.
    """
    batches = accepted_batches(source, inputs, sample, vocabularies)
    check_batches(source, result, batches, subject=subject, advice=advice, tolerance=tolerance)


@without_tf32()
def check_batches(
    source: Runner,
    result: Runner,
    batches: Iterable[Batch],
    *,
    subject: str,
    advice: str,
    tolerance: float = TOLERANCE,
    compare: Callable[..., str | None] | None = None,
) -> None:
    """Do what `check_equivalent` does, on given batches.

    `compare` takes the place of `first_difference`, and has its arguments.
    """
    is_checked, compare = False, compare or first_difference
    for description, rows, expected in batches:
        try:
            actual = result(rows)
        except Exception as error:  # The runtimes' errors share no base class.
            reason = " ".join(str(error).split())[:500]
            raise ConversionError(
                f"{subject} fails on {description}, which its source accepts: {reason} {advice}"
            ) from error
        allowances = _growing_noise(source, rows, expected)
        difference = compare(expected, actual, tolerance)
        if difference and all(compare(expected, actual, tolerance, each) for each in allowances):
            raise ConversionError(
                f"{subject} differs from its source on {description}: {difference}. {advice}"
            )
        is_checked = True
    if not is_checked:
        raise ConversionError(
            f"{subject} cannot be compared with its source, which accepts none of the rows that "
            "were tried. `kb.export` and `kb.boostify` take a few real ones as `sample_data`."
        )


def check_same_model(
    source: keras.Model, result: keras.Model, subject: str, advice: str, sample_data: Any = None
) -> None:
    """Apply `check_equivalent` to two models with graphs, which take the same inputs."""
    inputs = graph_of(result).input
    check_equivalent(
        runner_of(source, inputs),
        runner_of(result, inputs),
        result.inputs,
        subject=subject,
        advice=advice,
        tolerance=tolerance_for(source),
        sample=None if sample_data is None else named_rows(sample_data, inputs),
        vocabularies=vocabularies_of(source, result.inputs),
    )


def tolerance_for(model: keras.Layer) -> float:
    """Return the tolerance that the model's precision allows."""
    return HALF_PRECISION_TOLERANCE if is_half_precision(model) else TOLERANCE


def is_half_precision(model: keras.Layer) -> bool:
    return any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers_within(model))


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


def first_difference(
    expected: Rows, actual: Rows, tolerance: float = TOLERANCE, noise: Rows | None = None
) -> str | None:
    """Describe the first output that differs, or return None.

    Where the source gives NaN or an infinity it has no answer, and any result is accepted. `noise`
    is a further allowance for each row of each output.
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
        if is_off.any():
            cell = is_off.argmax()
            return f"{name!r} is {found.flat[cell]!s} where it should be {wanted.flat[cell]!s}"
    return None


def typical_difference(
    expected: Rows, actual: Rows, tolerance: float, noise: Rows | None = None
) -> str | None:
    """Do what `first_difference` does, but let half of the rows differ.

    Between two precisions, a row near a tie or a threshold can move by any amount.
    """
    for name, wanted in expected.items():
        if np.ndim(wanted) and name in actual and np.shape(actual[name]) == wanted.shape:
            distances = _distances(wanted, actual[name])
            if not is_float(wanted.dtype):
                distances = distances.mean(tuple(range(1, wanted.ndim)), keepdims=True) > tolerance
            allowed = tolerance * _row_sizes(wanted) if is_float(wanted.dtype) else 0.0
            is_off = _row_maxima(distances) > allowed + (noise[name] if noise else 0.0)
            if is_off.mean() <= 0.5:
                continue
        if difference := first_difference({name: wanted}, actual, tolerance, noise):
            return difference
    return None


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
    """Yield each batch that the source accepts. The first is one row alone."""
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
