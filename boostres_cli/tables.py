"""`boostres train | evaluate | update`, for models of tables."""

import contextlib
import enum
from typing import Annotated, Any

import typer

from boostres_cli import options, runtime, trees

app = typer.Typer()


class ClassWeight(enum.StrEnum):
    balanced = "balanced"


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
    weight: options.Weight = None,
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
            help="A regression's loss: squared_error, huber, quantile, poisson, tweedie or gamma."
        ),
    ] = None,
    exposure: Annotated[
        str | None, typer.Option(help="The column that a regression's target is proportional to.")
    ] = None,
    increasing: Annotated[
        list[str] | None,
        typer.Option(
            help="As this column rises, the prediction may never fall: for two classes, the "
            "probability of the label that sorts last. May be repeated."
        ),
    ] = None,
    decreasing: Annotated[
        list[str] | None,
        typer.Option(help="As this column rises, predictions may never rise. May be repeated."),
    ] = None,
    class_weight: Annotated[
        ClassWeight | None, typer.Option(help="Give every class the same total weight.")
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="What weighs the members: log_loss, brier, error or auc; or for a regression, "
            "rmse or mae. By default it is the model's own loss."
        ),
    ] = None,
    time_limit: Annotated[float | None, typer.Option(help="The most seconds to fit for.")] = None,
    max_steps: Annotated[
        int | None, typer.Option(help="The most steps or trees of a member.")
    ] = None,
    seed: options.Seed = 0,
    strategy: runtime.StrategyOption = runtime.Strategy.auto,
    precision: runtime.PrecisionOption = None,
) -> None:
    """Train a model on a table, which may be larger than memory."""
    weighting = class_weight and class_weight.value
    task, of_task = _task_of(task, objective=objective, exposure=exposure, class_weight=weighting)
    if both := sorted(set(increasing or ()) & set(decreasing or ())):
        raise ValueError(f"{both[0]!r} cannot be both --increasing and --decreasing.")
    signs = dict.fromkeys(increasing or (), 1) | dict.fromkeys(decreasing or (), -1)
    with (
        runtime.training(strategy, precision),
        options.training_file(file, target, header, encoding, out) as table,
    ):
        estimator = options.new_estimator(
            table,
            task,
            model=model,
            categorical_features=categorical,
            text_features=text,
            monotonic_cst=signs or None,
            eval_metric=metric,
            time_limit=time_limit,
            max_steps=max_steps,
            random_state=seed,
            verbose=1,
            **of_task,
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
    targets, columns = estimator.table_.targets, estimator.table_.encoder.columns
    kind = "regression" if targets.classes is None else f"{len(targets.classes)} classes"
    print(f"\n{out}: {targets.name} ({kind}) from {len(columns)} columns")


@app.command()
def evaluate(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    weight: options.Weight = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categories: trees.Categories = None,
) -> None:
    """Score a model on a labelled table, first by its own loss."""
    with runtime.library():
        from keras_boostres.tabular.files.predicting import score_chunks

        if trees.is_tree_file(model, categories):
            results = trees.evaluate(model, categories, file, target, header, encoding, weight)
        else:
            estimator = options.load_estimator(model)
            table = options.labelled_file(estimator, file, target, header, encoding)
            results = score_chunks(
                estimator.table_, table.labelled(estimator.table_.targets, weight)
            )
    for name, value in results.items():
        print(f"{name}: {value:.7g}")


@app.command()
def update(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    out: Annotated[str | None, typer.Option(help="By default, MODEL is replaced.")] = None,
    weight: options.Weight = None,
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
        from keras_boostres.tabular.files.odd_rows import errors_with_line_numbers

        options.check_out(out)
        if is_chief():
            check_unchanged = stack.enter_context(exclusive(out))
        estimator, rows = options.load_estimator(model), 0
        table = options.labelled_file(estimator, file, target, header, encoding)
        for chunk in table.labelled(estimator.table_.targets, weight):
            with errors_with_line_numbers(chunk.x.frame):
                estimator.partial_fit(chunk.x, chunk.y, sample_weight=chunk.sample_weight)
            rows += len(chunk.y)
        if is_chief():
            check_unchanged()
        estimator.save(out)
    print(f"{out}: learnt from {rows} rows")


def _task_of(task: options.Task, **parameters: Any) -> tuple[options.Task, dict[str, Any]]:
    """Return the task that these parameters of one task imply, and those that were given."""
    given = {name: value for name, value in parameters.items() if value}
    for name in given:
        needed = options.Task.classification if name == "class_weight" else options.Task.regression
        if task not in (options.Task.auto, needed):
            raise ValueError(f"--{name.replace('_', '-')} needs a {needed}, and this is a {task}.")
        task = needed
    return task, given
