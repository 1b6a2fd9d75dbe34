"""`boostres train | evaluate | update`, for models of tables."""

import contextlib
from typing import Annotated, Any, Literal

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
    task: options.Task = "auto",
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categorical: options.Categorical = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A column whose words count. May be repeated.")
    ] = None,
    drop: options.Drop = None,
    weight: options.Weight = None,
    group: options.Group = None,
    time_column: options.TimeColumn = None,
    validation: options.Validation = None,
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
        Literal["balanced"] | None, typer.Option(help="Give every class the same total weight.")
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
    strategy: runtime.StrategyOption = "auto",
    precision: runtime.PrecisionOption = None,
) -> None:
    """Train a model on a table, which may be larger than memory."""
    task, own = _task_of(task, objective=objective, exposure=exposure, class_weight=class_weight)
    if both := sorted(set(increasing or ()) & set(decreasing or ())):
        raise ValueError(f"{both[0]!r} cannot be both --increasing and --decreasing.")
    signs = dict.fromkeys(increasing or (), 1) | dict.fromkeys(decreasing or (), -1)
    with (
        runtime.training(strategy, precision),
        options.training_file(file, target, header, encoding, out) as table,
    ):
        from keras_boostres.tabular.files.labelled import SideColumns
        from keras_boostres.tabular.files.training import fit_labelled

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
            **own,
        )
        side = SideColumns(drop or (), weight, group, time_column)
        fit_labelled(estimator, table, side, table.validation_rows(validation, estimator))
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
    group: options.Group = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    categories: options.Categories = None,
) -> None:
    """Score a model on a labelled table, first by its own loss. A ranker needs --group."""
    with runtime.library():
        from keras_boostres.tabular.files.imported_model import ImportedModel
        from keras_boostres.tabular.files.labelled import LabelledFile, SideColumns
        from keras_boostres.tabular.files.predicting import ndcg_cutoff, score_chunks
        from keras_boostres.trees.importing import import_trees

        side = SideColumns(weight=weight, group=group)
        if options.is_tree_file(model, categories):
            forest, layer = import_trees(model, options.read_categories(categories))
            loaded, side.features = ImportedModel(layer, forest), forest.feature_names
        else:
            loaded = options.load_estimator(model)
        if weight and ndcg_cutoff(loaded):
            raise ValueError("A ranker's queries count equally, so its score takes no --weight.")
        table = LabelledFile(file, options.target_of(loaded, target), header, encoding)
        results = score_chunks(loaded, table.chunks(), side)
    for name, value in results.items():
        print(f"{name}: {value:.7g}")


@app.command()
def update(
    model: options.ModelFile,
    file: options.TableFile,
    target: options.KnownTarget = None,
    out: Annotated[str | None, typer.Option(help="By default, MODEL is replaced.")] = None,
    weight: options.Weight = None,
    group: options.Group = None,
    header: options.Header = True,
    encoding: options.Encoding = "utf-8",
    strategy: runtime.StrategyOption = "auto",
    categories: options.Categories = None,
) -> None:
    """Let a model learn from new rows, and print its old and new scores on some of them.

    A LightGBM or XGBoost file is blended with networks that learn from the rows, and needs --out.
    """
    with runtime.training(strategy), contextlib.ExitStack() as stack:
        from keras_boostres._io.files import exclusive, local_copy
        from keras_boostres.distribute import is_chief
        from keras_boostres.tabular.files.labelled import LabelledFile, SideColumns
        from keras_boostres.tabular.files.updating import update_estimator, update_trees
        from keras_boostres.trees.importing import read_forest

        forest = None
        if options.is_tree_file(model, categories):
            forest = read_forest(model, options.read_categories(categories))
        if forest and out is None:
            raise ValueError(f"The updated model cannot replace {model}. Pass --out new.keras.")
        out = out or model
        options.check_out(out)
        if is_chief():
            check_unchanged = stack.enter_context(exclusive(out))
        old: Any = forest or options.load_estimator(model)
        copy = stack.enter_context(local_copy(file))
        table = LabelledFile(copy, options.target_of(old, target), header, encoding)
        update_model = update_trees if forest else update_estimator
        estimator, scores = update_model(old, table, SideColumns(weight=weight, group=group))
        if is_chief():
            check_unchanged()
        estimator.save(out)
    _print_comparison(scores)
    for name, sign in estimator.table_.monotonic.items():
        print(f"monotone in {name}: {'increasing' if sign > 0 else 'decreasing'}")
    print(f"{out}: learnt from {table.rows_read} rows")


def _print_comparison(scores: dict[str, dict[str, float]]) -> None:
    if not scores:
        print("There are too few rows to hold any out, so the update has no scores.")
    for name, old in scores.get("old", {}).items():
        if name in ("rows", "queries"):
            print(f"held-out {name}: {old}")
        else:
            print(f"{name}: old {old:.5g}, new {scores['new'][name]:.5g}")


def _task_of(task: options.Task, **parameters: Any) -> tuple[options.Task, dict[str, Any]]:
    """Return the task that these parameters of one task imply, and those that were given."""
    given = {name: value for name, value in parameters.items() if value}
    for name in given:
        needed: options.Task = "classification" if name == "class_weight" else "regression"
        if task not in ("auto", needed):
            raise ValueError(f"--{name.replace('_', '-')} needs a {needed}, and this is a {task}.")
        task = needed
    return task, given
