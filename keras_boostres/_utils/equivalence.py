"""The check that ends every conversion: source and result answer alike on the same rows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

Rows = dict[str, np.ndarray]  # a batch, by the name of each input or output
Runner = Callable[[Rows], Rows]

TOLERANCE = 1e-4  # relative to the size of a row's output
HALF_PRECISION_TOLERANCE = 3e-2
# Tried in turn until the source accepts them. A model does not say how large its vocabularies
# are, or what its free axes need.
_LARGEST_TOKENS, _FREE_SIZES = (7, 1), (32, 224, 8)
_WORDS = np.array(["a", "Łódź", "1", "two words", "0", "B"], object)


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
) -> None:
    """Raise a `ConversionError` unless `result` answers as `source` does.

    Both run on ordinary rows and on the awkward ones that the source accepts: padding, zeros,
    negatives, NaN, and one row alone.

    Args:
        source: Maps a batch of named inputs to named outputs; `runner_of` makes one of a model.
        result: Likewise. It may have more outputs than the source.
        inputs: A `name`, `shape` and `dtype` for each input, as Keras tensors and TensorFlow's
            specs have them.
        subject: What the error calls the result, such as "The ONNX file".
        advice: The error's last sentence, which says what to do.
        tolerance: The largest difference, relative to the size of a row's output.
        sample: A few real rows, to use in place of random ones.
    """
    is_checked = False
    for description, rows, expected in accepted_batches(source, inputs, sample):
        try:
            actual = result(rows)
        except Exception as error:  # the runtimes' errors share no base class
            reason = " ".join(str(error).split())[:500]
            raise ConversionError(
                f"{subject} fails on {description}, which its source accepts: {reason} {advice}"
            ) from error
        difference = first_difference(expected, actual, tolerance)
        if difference:  # only now is it worth running the source again
            noise = _noise(source, rows, expected)
            difference = first_difference(expected, actual, tolerance, noise)
        if difference:
            raise ConversionError(
                f"{subject} differs from its source on {description}: {difference}. {advice}"
            )
        is_checked = True
    if not is_checked:
        warnings.warn(
            f"{subject} could not be compared with its source, which accepts no generated rows.",
            stacklevel=3,
        )


def check_same_model(source: keras.Model, result: keras.Model, subject: str, advice: str) -> None:
    """Apply `check_equivalent` to two models with graphs, which take the same inputs."""
    is_half = any(layer.compute_dtype in ("float16", "bfloat16") for layer in source.layers)
    inputs = result.inputs[0] if isinstance(result, keras.Sequential) else result.input
    check_equivalent(
        runner_of(source, inputs),
        runner_of(result, inputs),
        result.inputs,
        subject=subject,
        advice=advice,
        tolerance=HALF_PRECISION_TOLERANCE if is_half else TOLERANCE,
    )


def runner_of(model: Callable[..., Any], inputs: Any) -> Runner:
    """Call a model in inference mode, with named rows arranged as its symbolic `inputs` are.

    Outputs are named by their keys or positions. The model's state, such as that of a stateful
    RNN, stays as it was.
    """

    def run(rows: Rows) -> Rows:
        tensors = keras.tree.map_structure(
            lambda x: keras.ops.convert_to_tensor(rows[x.name], x.dtype), inputs
        )
        with keras.StatelessScope():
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
        if _is_float(wanted.dtype):
            allowed = allowed + tolerance * _row_sizes(wanted)
        is_off = _distances(wanted, found) > allowed
        if is_off.any():
            cell = is_off.argmax()
            return f"{name!r} is {found.flat[cell]!s} where it should be {wanted.flat[cell]!s}"
    return None


def accepted_batches(
    source: Runner, inputs: Sequence[Any], sample: Rows | None = None
) -> Iterator[tuple[str, Rows, Rows]]:
    """Yield a description, the rows and the source's outputs, for each batch that it accepts."""
    candidates = (
        _random_rows(inputs, size, largest) for size in _FREE_SIZES for largest in _LARGEST_TOKENS
    )
    for ordinary in [sample] if sample else candidates:
        alone = _fitted({name: values[:1] for name, values in ordinary.items()}, inputs)
        if outputs := _answer(source, alone):
            yield "one row alone", alone, outputs
            break
    else:
        return

    # Most models accept every kind of row, so one batch usually does for all.
    kinds = {"ordinary rows": ordinary, **_awkward_rows(ordinary)}
    together = {name: np.concatenate([rows[name] for rows in kinds.values()]) for name in ordinary}
    has_free_batch = all(spec.shape[0] is None for spec in inputs)
    if has_free_batch and (outputs := _answer(source, together)):
        yield "a batch with padding, zeros and negatives", together, outputs
    else:
        for description, rows in kinds.items():
            if outputs := _answer(source, rows := _fitted(rows, inputs)):
                yield description, rows, outputs

    holed = _rows_with_nan(ordinary)
    if holed and (outputs := _answer(source, holed := _fitted(holed, inputs))):
        # Some ReLU kernels turn NaN into 0. Rows then lose all that set them apart, which is no
        # way of reading a missing value, and no other runtime need repeat it.
        tables = [values for values in outputs.values() if np.ndim(values) and len(values) > 1]
        if any(_distances(values[0], values[1]).any() for values in tables):
            yield "rows with NaN", holed, outputs


def _answer(source: Runner, rows: Rows) -> Rows | None:
    """Return the source's outputs, or None if it refuses the rows or has no number for any."""
    try:
        outputs = source(rows)
    except Exception:  # a model may refuse rows with any error
        return None
    floats = [np.asarray(y, float) for y in outputs.values() if _is_float(np.asarray(y).dtype)]
    return outputs if not floats or any(np.isfinite(y).any() for y in floats) else None


def _random_rows(inputs: Sequence[Any], free_size: int, largest_token: int) -> Rows:
    rng, rows = np.random.default_rng(0), {}
    for spec in inputs:
        shape = (2, *(size or free_size for size in spec.shape[1:]))
        dtype = getattr(spec.dtype, "name", spec.dtype)
        if dtype == "string":
            values = rng.choice(_WORDS, shape)
        elif dtype == "bool" or "mask" in spec.name:
            values = np.ones(shape, dtype)
        elif len(shape) >= 4:  # images, which come in 0-1 or in 0-255
            values = rng.random(shape)
            values[int(_is_float(dtype)) :] *= 255
        elif _is_float(dtype):
            values = 2 * rng.random(shape)
        else:
            values = rng.integers(1, largest_token + 1, shape)
        rows[spec.name] = values if dtype == "string" else values.astype(dtype)
    return rows


def _awkward_rows(ordinary: Rows) -> dict[str, Rows]:
    def blank(values: np.ndarray) -> np.ndarray:
        return np.full_like(values, "" if values.dtype.kind in "OSU" else 0)

    def padded(values: np.ndarray) -> np.ndarray:
        if values.ndim < 2:
            return values
        kept = (values.shape[1] + 1) // 2
        return np.concatenate([values[:, :kept], blank(values[:, kept:])], axis=1)

    def negative(values: np.ndarray) -> np.ndarray:
        return -values if _is_float(values.dtype) else values

    changes = {"a padded row": padded, "a row of zeros": blank, "a row of negatives": negative}
    return {
        description: {name: change(values[:1]) for name, values in ordinary.items()}
        for description, change in changes.items()
    }


def _rows_with_nan(ordinary: Rows) -> Rows | None:
    """Two rows that lack each table's first number, and differ only in the tables' other ones."""
    tables = [name for name, x in ordinary.items() if x.ndim <= 2 and _is_float(x.dtype)]
    if not tables:
        return None
    rows = {name: values[[0, -1 if name in tables else 0]] for name, values in ordinary.items()}
    wide = [name for name in tables if rows[name].size > 2]
    for name in wide or tables[:1]:
        rows[name].reshape(2, -1)[:, 0] = np.nan
    return rows


def _fitted(rows: Rows, inputs: Sequence[Any]) -> Rows:
    """Repeat the rows to fill the batch, where a model fixes its size."""
    size = next((spec.shape[0] for spec in inputs if spec.shape[0] is not None), None)
    return {name: x[np.arange(size) % len(x)] for name, x in rows.items()} if size else rows


def _noise(source: Runner, rows: Rows, expected: Rows) -> Rows:
    """Measure how far the source strays from itself, by chance or by rounding.

    An output that changes from call to call cannot be compared. One that moves far when its inputs
    move by a few units in the last place cannot be computed more exactly than that.
    """

    def strayed(factor: float) -> Rows:
        moved = {n: (x * factor).astype(x.dtype) for n, x in rows.items() if _is_float(x.dtype)}
        outputs = source(rows | moved)
        return {name: _row_maxima(_distances(y, outputs[name])) for name, y in expected.items()}

    again, below, above = strayed(1), strayed(1 - 1e-6), strayed(1 + 1e-6)
    return {
        name: np.where(
            again[name].max() > TOLERANCE * _row_sizes(y).max() if _is_float(y.dtype) else 0,
            np.inf,
            4 * np.maximum(below[name], above[name]),
        )
        for name, y in expected.items()
    }


def _distances(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    if not _is_float(np.asarray(expected).dtype):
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


def _is_float(dtype: Any) -> bool:
    return "float" in str(dtype)
