"""`boostres predict | export | report`, for models of tables and of images alike."""

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from boostres_cli import options, runtime

app = typer.Typer()

AnyModel = Annotated[
    str,
    typer.Argument(
        help="A .keras file; a model file of LightGBM (.txt) or XGBoost (.json, .ubj); or the name "
        "of a zoo ResNet, which has its pretrained weights."
    ),
]


@app.command()
def predict(
    model: AnyModel,
    files: Annotated[list[str], typer.Argument(help="Tables, or image files or folders of them.")],
    out: Annotated[str | None, typer.Option(help="A .csv, .tsv or .parquet file.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy to the output. May be repeated.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each column's contribution.")
    ] = False,
    interval: Annotated[
        float | None, typer.Option(help="Add a regression's bounds of this coverage, such as 0.9.")
    ] = None,
    quantiles: Annotated[
        str | None, typer.Option(help="Add a regression's quantiles, such as 0.1,0.5,0.9.")
    ] = None,
    activation: options.Activation = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categories: options.Categories = None,
) -> None:
    """Predict each row or image, as CSV on standard output unless there is --out."""
    stdout, levels = sys.stdout, options.parse_levels(quantiles)
    with runtime.library():
        import pandas as pd

        from keras_boostres._io.paths import is_same
        from keras_boostres.experiments.labelling import label_images
        from keras_boostres.tabular.files.imported_model import ImportedModel
        from keras_boostres.tabular.files.predicting import prediction_tables
        from keras_boostres.tabular.files.table_files import read_chunks, write_chunks
        from keras_boostres.trees.importing import ImportedTrees, ensemble_of

        if out is not None and any(is_same(out, path) for path in (model, *files)):
            raise ValueError(f"--out would replace the input {out}. Choose another file.")
        loaded, class_names = _load(model, categories)
        readers = (read_chunks(file, header=header, encoding=encoding) for file in files)
        if not _is_estimator(loaded) and (explain or levels or interval is not None):
            raise ValueError(
                "--explain, --interval and --quantiles need a model from `boostres train`."
            )
        if isinstance(loaded, ImportedTrees):
            loaded = ImportedModel(ensemble_of(loaded))
        if _is_estimator(loaded) or isinstance(loaded, ImportedModel):
            tables: Iterator[Any] = itertools.chain.from_iterable(
                prediction_tables(
                    loaded, chunks, keep or (), explain=explain, coverage=interval, quantiles=levels
                )
                for chunks in readers
            )
        elif keep:
            raise ValueError("--keep needs a model of a table.")
        else:
            tables = map(pd.DataFrame, label_images(loaded, files, class_names, activation))
        write_chunks(tables, out or stdout)


@app.command()
def export(
    model: AnyModel,
    path: Annotated[
        str,
        typer.Argument(
            help="saved_models/NAME takes the next version; or a .onnx or .tflite file."
        ),
    ],
    format: Annotated[
        Literal["saved_model", "onnx", "litert"],
        typer.Option(help="What to write in a version folder."),
    ] = "saved_model",
    activation: options.Activation = None,
    categories: options.Categories = None,
) -> None:
    """Export any saved model for serving."""
    with runtime.library():
        import keras_boostres as kb

        loaded, class_names = _load(model, categories)
        if class_names and not hasattr(loaded, "class_names"):  # They came from a run's results.
            loaded.class_names = tuple(class_names)
        written = kb.export(loaded, path, format, activation=activation)
    print(written)


@app.command()
def report(
    model: AnyModel,
    data: Annotated[str, typer.Argument(help="A labelled table, or images as `zoo run` takes.")],
    out: Annotated[str, typer.Option(help="The page to write.")] = "report.html",
    target: options.KnownTarget = None,
    group: options.Group = None,
    weight: options.Weight = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Write one HTML page of metrics and plots. Of split images it takes the test split."""
    with runtime.library():
        import keras_boostres as kb
        from keras_boostres.experiments.labelling import labelled_images
        from keras_boostres.tabular.files.labelled import LabelledFile, SideColumns
        from keras_boostres.tabular.files.predicting import check_queries
        from keras_boostres.trees.importing import ImportedTrees

        loaded, class_names = _load(model)
        if isinstance(loaded, ImportedTrees):
            raise ValueError(
                "Imported trees have no report. `boostres evaluate` scores their file."
            )
        x: Any
        qid = weights = None
        if _is_estimator(loaded):
            side = SideColumns(weight=weight, group=group)
            check_queries(loaded, side)
            table = LabelledFile(data, options.target_of(loaded, target), header, encoding)
            rows = table.whole() if group else table.sample(loaded)
            x, y = rows.x, rows.read_labels(loaded.table_.targets)
            qid, weights = side.groups(x), side.weights(x)
        elif weight:
            raise ValueError("--weight needs a model of a table.")
        else:
            images = labelled_images(loaded, data, class_names)
            x, y, class_names = images.pixels, images.labels, images.class_names
        title = f"{Path(model).name} on {Path(data).name}"
        kb.inspection.write_report(
            loaded, x, y, out, title=title, class_names=class_names, sample_weight=weights, qid=qid
        )
    print(out)


def _load(model: str, categories: str | None = None) -> tuple[Any, list[str] | None]:
    """Return an estimator or a Keras model, and the latter's class names if they are known."""
    import keras_boostres as kb
    from keras_boostres.experiments.runner import recorded_class_names
    from keras_boostres.layers.image_input import class_names_of
    from keras_boostres.zoo.image_model import ImageModel

    if options.is_tree_file(model, categories):
        return kb.from_trees(model, categories=options.read_categories(categories)), None
    if (zoo_name := re.fullmatch(r"resnet(18|20|50)\w*", model)) and not Path(model).exists():
        loaded = kb.zoo.create(model, weights="cifar10" if zoo_name[1] == "20" else "imagenet")
    else:
        loaded = kb.load(model)
    if _is_estimator(loaded):
        return loaded, None
    if (class_names := class_names_of(loaded)) or isinstance(loaded, ImageModel):
        return loaded, list(class_names) if class_names else None
    return loaded, recorded_class_names(model)


def _is_estimator(model: Any) -> bool:
    return hasattr(model, "table_")
