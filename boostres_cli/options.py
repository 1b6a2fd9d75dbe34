"""Arguments that several commands share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer


class Task(enum.StrEnum):
    auto = "auto"
    classification = "classification"
    regression = "regression"


ModelFile = Annotated[Path, typer.Argument(help="A .keras file.")]
TableFile = Annotated[Path, typer.Argument(help="A CSV, TSV or Parquet file.")]
Target = Annotated[str, typer.Option(help="The column to predict.")]
KnownTarget = Annotated[str | None, typer.Option(help="Defaults to the model's target column.")]
Header = Annotated[
    bool, typer.Option(help="Without a header row, columns are column_1, column_2 and so on.")
]
TaskOption = Annotated[
    Task, typer.Option(help="auto: regression for fractions, or for more than 20 numbers.")
]
Categorical = Annotated[
    list[str] | None, typer.Option(help="A column to read as categories. May be repeated.")
]
Seed = Annotated[int, typer.Option(min=0, help="Decides the result.")]


def new_estimator(file: Path, target: str, header: bool, task: Task, **parameters: Any) -> Any:
    import keras_boostres as kb
    from keras_boostres.tabular.streaming import looks_continuous

    is_regression = task is Task.regression or (
        task is Task.auto and looks_continuous(file, target, header=header)
    )
    return (kb.BoostResRegressor if is_regression else kb.BoostResClassifier)(**parameters)


def load_estimator(path: Path) -> Any:
    import keras_boostres as kb

    estimator = kb.load(path)
    if not hasattr(estimator, "encoder_"):
        raise ValueError(f"{path} is a plain Keras model, not one that was trained on a table.")
    return estimator


def target_of(estimator: Any, target: str | None) -> str:
    import keras_boostres as kb

    if isinstance(estimator, kb.BoostResRanker):
        raise ValueError("A ranker needs queries: use its `score` and `partial_fit` in Python.")
    target = target or estimator.target_name_
    if target is None:
        raise ValueError("This model does not know its target column. Pass --target.")
    return target
