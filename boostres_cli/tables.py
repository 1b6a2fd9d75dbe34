"""`boostres train | evaluate | update`: for tables."""

import contextlib
from typing import Annotated

import typer

from boostres_cli import options, runtime

app = typer.Typer()


@app.command()
def train(
    file: options.TableFile,
    target: options.Target,
    out: Annotated[str, typer.Option(help="Where to save the model.")] = "model.keras",
    model: Annotated[
        str, typer.Option(help="auto, resnet_dt, resnet_dt_shared, grownet, dndf or adanet_dt.")
    ] = "auto",
    task: options.TaskOption = options.Task.auto,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categorical: options.Categorical = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds to fit for, at most.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="Caps each member's steps.")] = None,
    seed: options.Seed = 0,
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
    precision: runtime.PrecisionOption = None,
) -> None:
    """Train a model on a table, which may be larger than memory."""
    with (
        runtime.training(strategy, precision),
        options.training_file(file, target, header, encoding, out) as table,
    ):
        estimator = options.new_estimator(
            table,
            task,
            model=model,
            categorical_features=categorical,
            time_limit=time_limit,
            max_steps=max_steps,
            random_state=seed,
            verbose=1,
        )
        options.fit_on(estimator, table).set_params(verbose=0).save(out)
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
    encoding: options.Encoding = "utf-8",
) -> None:
    """Score a model on a labelled table."""
    with runtime.library():
        from keras_boostres.tabular.scoring import scores

        estimator = options.load_estimator(model)
        table = options.labelled_file(estimator, file, target, header, encoding)
        results = scores(estimator, table.labelled_for(estimator))
    for name, value in results.items():
        print(f"{name}: {value:.7g}")


@app.command()
def update(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    out: Annotated[str | None, typer.Option(help="Defaults to replacing MODEL.")] = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
) -> None:
    """Let a model learn from new rows, in one pass and in file order."""
    out = out or model
    with runtime.training(strategy), contextlib.ExitStack() as stack:
        from keras_boostres._utils.files import exclusive
        from keras_boostres.distribute import is_chief

        options.check_out(out)
        if is_chief():
            check_unchanged = stack.enter_context(exclusive(out))
        estimator, rows = options.load_estimator(model), 0
        table = options.labelled_file(estimator, file, target, header, encoding)
        for x, y in table.labelled_for(estimator):
            estimator.partial_fit(x, y)
            rows += len(y)
        if is_chief():
            check_unchanged()
        estimator.save(out)
    print(f"{out}: learnt from {rows} rows")
