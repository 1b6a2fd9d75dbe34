"""`boostres train | predict | evaluate | update | export`."""

import enum
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from boostres_cli import options, runtime

app = typer.Typer()


class Format(enum.StrEnum):
    saved_model = "saved_model"
    onnx = "onnx"


@app.command()
def train(
    file: options.TableFile,
    target: options.Target,
    out: Annotated[Path, typer.Option(help="Where to save the model.")] = Path("model.keras"),
    model: Annotated[
        str, typer.Option(help="auto, resnet_dt, resnet_dt_shared, grownet, dndf or adanet_dt.")
    ] = "auto",
    task: options.TaskOption = options.Task.auto,
    header: options.Header = True,
    categorical: options.Categorical = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds to fit for, at most.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="Caps each member's steps.")] = None,
    seed: options.Seed = 0,
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
    precision: runtime.PrecisionOption = None,
) -> None:
    """Train a model on a table, which may be larger than memory."""
    with runtime.training(strategy, precision):
        from keras_boostres.tabular import fit_file, storage

        storage.check_model_path(out)
        estimator = options.new_estimator(
            file,
            target,
            header,
            task,
            model=model,
            categorical_features=categorical,
            time_limit=time_limit,
            max_steps=max_steps,
            random_state=seed,
            verbose=1,
        )
        fit_file(estimator, file, target, header=header).set_params(verbose=0).save(out)
    classes = getattr(estimator, "classes_", None)
    kind = "regression" if classes is None else f"{len(classes)} classes"
    print(
        f"{out}: {estimator.target_name_} ({kind}) from {len(estimator.encoder_.columns)} columns"
    )


@app.command()
def predict(
    model: options.ModelFile,
    file: options.TableFile,
    out: Annotated[Path | None, typer.Option(help="A .csv, .tsv or .parquet file.")] = None,
    header: options.Header = True,
) -> None:
    """Predict each row of a table, as CSV on standard output unless there is --out."""
    stdout = sys.stdout
    with runtime.library():
        from keras_boostres.data.table_files import read_chunks, write_chunks

        if out is not None and out.resolve() in (file.resolve(), model.resolve()):
            raise ValueError(f"--out would replace the input {out}. Choose another file.")
        estimator = options.load_estimator(model)
        chunks = read_chunks(file, header=header)
        write_chunks((_predictions(estimator, chunk) for chunk in chunks), out or stdout)


@app.command()
def evaluate(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    header: options.Header = True,
) -> None:
    """Score a model on a labelled table."""
    with runtime.library():
        from keras_boostres.tabular.scoring import scores

        estimator = options.load_estimator(model)
        results = scores(estimator, _labelled(estimator, file, target, header))
    for name, value in results.items():
        print(f"{name}: {value:.7g}")


@app.command()
def update(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    out: Annotated[Path | None, typer.Option(help="Defaults to replacing MODEL.")] = None,
    header: options.Header = True,
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
) -> None:
    """Let a model learn from new rows, in one pass and in file order."""
    with runtime.training(strategy):
        estimator, rows = options.load_estimator(model), 0
        for x, y in _labelled(estimator, file, target, header):
            estimator.partial_fit(x, y)
            rows += len(y)
        estimator.save(out or model)
    print(f"{out or model}: learnt from {rows} rows")


@app.command()
def export(
    model: options.ModelFile,
    path: Annotated[Path, typer.Argument(help="saved_models/NAME takes the next version.")],
    format: Annotated[Format, typer.Option(help="What to write.")] = Format.saved_model,
) -> None:
    """Export any saved model for serving."""
    with runtime.library():
        import keras_boostres as kb

        loaded = kb.load(model)
        is_estimator = hasattr(loaded, "encoder_")
        written = loaded.export(path, format) if is_estimator else kb.export(loaded, path, format)
    print(written)


def _labelled(estimator: Any, file: Path, target: str | None, header: bool) -> Iterator[Any]:
    import keras_boostres as kb
    from keras_boostres.tabular.streaming import labelled_chunks, labels_for

    if isinstance(estimator, kb.BoostResRanker):
        raise ValueError("A ranker needs queries: use its `score` and `partial_fit` in Python.")
    target = target or estimator.target_name_
    if target is None:
        raise ValueError("This model does not know its target column. Pass --target.")
    for x, y in labelled_chunks(file, target, header=header):
        yield x, labels_for(estimator, y)


def _predictions(estimator: Any, x: Any) -> Any:
    import pandas as pd

    if not hasattr(estimator, "classes_"):
        values = pd.DataFrame(estimator.predict(x))
        names = ["prediction"] if values.shape[1] == 1 else [f"prediction_{i + 1}" for i in values]
        return values.set_axis(names, axis=1)
    probabilities = estimator.predict_proba(x)
    table = pd.DataFrame(probabilities, columns=estimator.classes_).add_prefix("probability_")
    table.insert(0, "label", estimator.classes_[probabilities.argmax(axis=1)])
    return table
