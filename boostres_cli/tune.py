"""`boostres tune`, which searches the settings of one model for a table."""

from typing import Annotated

import typer

from boostres_cli import options, runtime

app = typer.Typer()


@app.command()
def tune(
    file: options.TableFile,
    target: options.Target,
    out: Annotated[str, typer.Option(help="Where to save the best model.")] = "model.keras",
    model: Annotated[str, typer.Option(help="resnet_dt or grownet.")] = "resnet_dt",
    trials: Annotated[int, typer.Option(min=1, help="How many settings to try.")] = 20,
    tuner: Annotated[str, typer.Option(help="bayesian, random or hyperband.")] = "bayesian",
    folder: Annotated[
        str, typer.Option(help="Where the trials are kept, so that a search can resume.")
    ] = "runs/tune",
    task: options.Task = "auto",
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categorical: options.Categorical = None,
    drop: options.Drop = None,
    weight: options.Weight = None,
    group: options.Group = None,
    time_column: options.TimeColumn = None,
    validation: options.Validation = None,
    max_steps: Annotated[
        int | None, typer.Option(help="The most training steps of a trial.")
    ] = None,
    seed: options.Seed = 0,
    strategy: runtime.StrategyOption = "auto",
    precision: runtime.PrecisionOption = None,
) -> None:
    """Search one model's settings on held-out rows, then train the best on the whole table."""
    with (
        runtime.training(strategy, precision),
        options.training_file(file, target, header, encoding, out) as table,
    ):
        from keras_boostres.tabular.files.labelled import SideColumns
        from keras_boostres.tabular.files.training import fit_labelled
        from keras_boostres.tabular.tuning import search

        estimator = options.new_estimator(
            table,
            task,
            model=model,
            categorical_features=categorical,
            max_steps=max_steps,
            random_state=seed,
        )
        side = SideColumns(drop or (), weight, group, time_column)
        held_out = table.validation_rows(validation, estimator)
        best, metric, score = search(
            estimator,
            table.sample(estimator),
            side,
            held_out,
            tuner=tuner,
            trials=trials,
            folder=folder,
        )
        fit_labelled(estimator.set_params(model_options=best), table, side, held_out)
        estimator.save(out)
    for name, value in {**best, f"held-out {metric}": f"{score:.5g}", "model": out}.items():
        print(f"{name}: {value}")
