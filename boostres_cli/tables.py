"""`boostres train | evaluate | update`: for tables."""

import contextlib
from typing import Annotated

import typer

from boostres_cli import options, runtime, trees

app = typer.Typer()

Weight = Annotated[str | None, typer.Option(help="The column of each row's weight.")]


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
    text: Annotated[
        list[str] | None, typer.Option(help="A column whose words count. May be repeated.")
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. May be repeated.")
    ] = None,
    weight: Weight = None,
    group: Annotated[
        str | None, typer.Option(help="Hold out rows by this column, such as a customer.")
    ] = None,
    time_column: Annotated[
        str | None, typer.Option(help="Validate on later rows, by this column.")
    ] = None,
    validation: Annotated[str | None, typer.Option(help="A second table, to validate on.")] = None,
    objective: Annotated[
        str | None,
        typer.Option(
            help="Of a regression: squared_error, huber, quantile, poisson, tweedie or gamma."
        ),
    ] = None,
    exposure: Annotated[
        str | None, typer.Option(help="The column that a regression's target is proportional to.")
    ] = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds to fit for, at most.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="Caps each member's steps.")] = None,
    seed: options.Seed = 0,
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
    precision: runtime.PrecisionOption = None,
) -> None:
    """Train a model on a table, which may be larger than memory."""
    of_regression = {name: v for name, v in [("objective", objective), ("exposure", exposure)] if v}
    if of_regression and task is options.Task.classification:
        raise typer.BadParameter(f"--{next(iter(of_regression))} needs a regression.")
    with (
        runtime.training(strategy, precision),
        options.training_file(file, target, header, encoding, out) as table,
    ):
        estimator = options.new_estimator(
            table,
            options.Task.regression if of_regression else task,
            model=model,
            categorical_features=categorical,
            text_features=text,
            time_limit=time_limit,
            max_steps=max_steps,
            random_state=seed,
            verbose=1,
            **of_regression,
        )
        options.fit_on(
            estimator,
            table,
            drop=drop or (),
            weight=weight,
            group=group,
            time_column=time_column,
            validation=validation,
        )
        estimator.set_params(verbose=0).save(out)
    estimator.summary()
    classes = getattr(estimator, "classes_", None)
    kind = "regression" if classes is None else f"{len(classes)} classes"
    print(
        f"\n{out}: {estimator.table_.targets.name} ({kind}) "
        f"from {len(estimator.table_.encoder.columns)} columns"
    )


@app.command()
def evaluate(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categories: trees.Categories = None,
) -> None:
    """Score a model on a labelled table."""
    with runtime.library():
        from keras_boostres.tabular.scoring import scores

        if trees.is_tree_file(model, categories):
            results = trees.evaluate(model, categories, file, target, header, encoding)
        else:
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
    weight: Weight = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
    categories: trees.Categories = None,
) -> None:
    """Let a model learn from new rows, in one pass and in file order.

    A LightGBM or XGBoost file is blended with networks that learn from the rows, and needs --out.
    """
    with runtime.library():
        is_tree_file = trees.is_tree_file(model, categories)
    if is_tree_file:
        with runtime.training(strategy):
            trees.update(model, categories, file, target, header, encoding, out, weight)
        print(f"{out}: {model}, blended with networks that learnt from {file}")
        return
    out = out or model
    with runtime.training(strategy), contextlib.ExitStack() as stack:
        from keras_boostres._io.files import exclusive
        from keras_boostres.distribute import is_chief
        from keras_boostres.tabular.odd_rows import errors_with_line_numbers
        from keras_boostres.tabular.side_columns import SideColumns

        options.check_out(out)
        if is_chief():
            check_unchanged = stack.enter_context(exclusive(out))
        estimator, rows = options.load_estimator(model), 0
        table = options.labelled_file(estimator, file, target, header, encoding)
        side = SideColumns(weight=weight)
        for x, y in table.labelled_for(estimator):
            with errors_with_line_numbers(x):
                estimator.partial_fit(x, y, sample_weight=side.weights(x))
            rows += len(y)
        if is_chief():
            check_unchanged()
        estimator.save(out)
    print(f"{out}: learnt from {rows} rows")
