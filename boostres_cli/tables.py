"""`boostres train | evaluate | update`: for tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from boostres_cli import options, runtime

app = typer.Typer()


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


def _labelled(estimator: Any, file: Path, target: str | None, header: bool) -> Iterator[Any]:
    from keras_boostres.tabular.streaming import labelled_chunks, labels_for

    for x, y in labelled_chunks(file, options.target_of(estimator, target), header=header):
        yield x, labels_for(estimator, y)
