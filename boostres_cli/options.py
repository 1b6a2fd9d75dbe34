"""The arguments and the steps that several commands share."""

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

# Paths are strings, because pathlib would rewrite gs://bucket.
ModelFile = Annotated[str, typer.Argument(help="A .keras file, or one of LightGBM or XGBoost.")]
TableFile = Annotated[str, typer.Argument(help="A CSV, TSV, Excel or Parquet file.")]
Encoding = Annotated[
    str, typer.Option(help="The encoding of a text file, such as cp1252 or utf-16.")
]
Target = Annotated[str, typer.Option(help="The column to predict.")]
KnownTarget = Annotated[
    str | None, typer.Option(help="The target column, if it is not the model's own.")
]
Header = Annotated[
    bool, typer.Option(help="Without a header row, columns are column_1, column_2 and so on.")
]
Task = Annotated[
    Literal["auto", "classification", "regression"],
    typer.Option(help="Needed only if the target could be counts as well as classes."),
]
Categorical = Annotated[
    list[str] | None, typer.Option(help="A column to read as categories. May be repeated.")
]
Weight = Annotated[str | None, typer.Option(help="The column of each row's weight.")]
Drop = Annotated[list[str] | None, typer.Option(help="A column to leave out. May be repeated.")]
Group = Annotated[
    str | None,
    typer.Option(
        help="The column whose rows are held out together: a customer, or a ranker's query."
    ),
]
TimeColumn = Annotated[str | None, typer.Option(help="Validate on later rows, by this column.")]
Validation = Annotated[str | None, typer.Option(help="A second table, to validate on.")]
Activation = Annotated[
    str | None, typer.Option(help="softmax or sigmoid: declares that a linear output is logits.")
]
Categories = Annotated[
    str | None,
    typer.Option(
        help="For a LightGBM or XGBoost file that does not say which labels its columns have: a "
        'JSON file such as {"colour": ["red", "blue"]}.'
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]


def parse_levels(quantiles: str | None) -> list[float]:
    """Return the numbers of `--quantiles`."""
    try:
        return [] if quantiles is None else [float(level) for level in quantiles.split(",")]
    except ValueError:
        raise ValueError(
            f"--quantiles takes levels such as 0.1,0.5,0.9. Received: {quantiles!r}."
        ) from None


def check_out(out: str) -> None:
    """Refuse a place where the model could not be saved, before time is spent on training."""
    from keras_boostres._io.files import check_writable
    from keras_boostres.distribute import is_chief
    from keras_boostres.tabular.storage import check_model_path

    check_model_path(out)
    if is_chief():
        check_writable(out)


@contextlib.contextmanager
def training_file(file: str, target: str, header: bool, encoding: str, out: str) -> Iterator[Any]:
    """Check `out`, and yield a `LabelledFile` that can be read many times, even from a pipe."""
    from keras_boostres._io.files import local_copy
    from keras_boostres.tabular.files.labelled import LabelledFile

    check_out(out)
    with local_copy(file) as copy:
        yield LabelledFile(copy, target, header, encoding)


def new_estimator(table: Any, task: str, **parameters: Any) -> Any:
    """Return a classifier or a regressor, as the task or else the file's target asks."""
    import keras_boostres as kb

    is_regression = task == "regression" or (task == "auto" and table.looks_continuous())
    return (kb.BoostResRegressor if is_regression else kb.BoostResClassifier)(**parameters)


def load_estimator(path: str) -> Any:
    import keras_boostres as kb

    estimator = kb.load(path)
    if not hasattr(estimator, "table_"):
        raise ValueError(f"{path} is a plain Keras model, not one that was trained on a table.")
    return estimator


def target_of(model: Any, target: str | None) -> str:
    """Return the column on which a model is to be scored or updated."""
    if target is None and hasattr(model, "table_"):
        target = model.table_.targets.name
    if target is None:
        raise ValueError("This model does not know its target column. Pass --target.")
    return target


def is_tree_file(model: str, categories: str | None) -> bool:
    """Return whether MODEL is for `kb.from_trees`, which says what it does not support."""
    path = Path(model)
    if path.is_file() or path.is_dir():
        is_trees = path.suffix != ".keras" and not zipfile.is_zipfile(path)
    else:  # a store's file, a pipe or the name of a zoo model
        is_trees = path.suffix.lower() in (".txt", ".json", ".ubj")
    if categories and not is_trees:
        raise ValueError("--categories is for a model file of LightGBM or XGBoost.")
    return is_trees


def read_categories(path: str | None) -> Any:
    """Return the value of `categories` that the file of --categories holds."""
    from keras_boostres._io.files import local_copy

    if path is None:
        return None
    with local_copy(path) as file:
        try:
            categories = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"--categories takes a JSON file. In {path}: {error}") from error
    if not isinstance(categories, dict | list):
        raise ValueError(f"{path} must hold each column's labels, or a list of columns.")
    return categories
