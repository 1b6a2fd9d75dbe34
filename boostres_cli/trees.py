"""What the commands do with a model file of LightGBM or XGBoost."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from boostres_cli import options

Categories = Annotated[
    str | None,
    typer.Option(
        help="For a LightGBM or XGBoost file that does not say which labels its columns have: a "
        'JSON file such as {"colour": ["red", "blue"]}.'
    ),
]


def is_tree_file(model: str, categories: str | None = None) -> bool:
    """Return whether MODEL names a file of LightGBM or XGBoost. No other takes --categories."""
    from keras_boostres.trees.importing import library_of

    is_trees = model.lower().endswith((".txt", ".json", ".ubj")) or bool(library_of(Path(model)))
    if categories and not is_trees:
        raise ValueError("--categories is for a model file of LightGBM or XGBoost.")
    return is_trees


def load(model: str, categories: str | None) -> Any:
    """Import the file as a Keras model."""
    import keras_boostres as kb

    return kb.from_trees(model, categories=_read_categories(categories))


def evaluate(
    model: str,
    categories: str | None,
    file: str,
    target: str | None,
    header: bool,
    encoding: str,
    weight: str | None,
) -> dict[str, Any]:
    """Return the trees' metrics on a labelled table."""
    from keras_boostres.tabular.files.imported_model import ImportedModel
    from keras_boostres.tabular.files.labelled import LabelledFile
    from keras_boostres.trees.importing import read_forest

    table = LabelledFile(file, _required(target), header, encoding)
    return ImportedModel(load(model, categories)).scores(
        table, read_forest(model).objective, weight
    )


def update(
    model: str,
    categories: str | None,
    file: str,
    target: str | None,
    header: bool,
    encoding: str,
    out: str | None,
    weight: str | None,
) -> None:
    """Fit an estimator on the table, with the trees as its `init_model`, and save it."""
    from keras_boostres.tabular.files.imported_model import estimator_from
    from keras_boostres.trees.encoding import settled_labels
    from keras_boostres.trees.importing import ensemble_of, read_forest

    if out is None:
        raise ValueError(f"The updated model cannot replace {model}. Pass --out, as in new.keras.")
    with options.training_file(file, _required(target), header, encoding, out) as table:
        forest = read_forest(model)
        forest.category_labels = settled_labels(ensemble_of(load(model, categories)))
        forest.unplaced_labels, forest.has_seen_rows = None, False
        estimator = estimator_from(forest, random_state=0, verbose=1)
        options.fit_on(estimator, table, weight=weight)
        estimator.set_params(verbose=0).save(out)


def _required(target: str | None) -> str:
    if target is None:
        raise ValueError("A file of trees does not know its target column. Pass --target.")
    return target


def _read_categories(path: str | None) -> Any:
    from keras_boostres._io.files import local_copy

    if path is None:
        return None
    with local_copy(path) as file:
        try:
            categories = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(
                f"--categories takes a JSON file, and {path} is none: {error}"
            ) from error
    if not isinstance(categories, dict | list):
        raise ValueError(f"{path} must hold each column's labels, or a list of columns.")
    return categories
