"""How the commands recognise a model file of another library, and the labels that it lacks."""

import json
import zipfile
from pathlib import Path
from typing import Annotated, Any

import typer

Categories = Annotated[
    str | None,
    typer.Option(
        help="For a LightGBM or XGBoost file that does not say which labels its columns have: a "
        'JSON file such as {"colour": ["red", "blue"]}.'
    ),
]


def is_tree_file(model: str, categories: str | None = None) -> bool:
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
