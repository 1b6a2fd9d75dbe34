"""A report on a model and some labelled rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.utils import resample

from keras_boostres import _subjects as subjects
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._typing import PathLike
from keras_boostres.inspection import outcomes, plots
from keras_boostres.inspection.diagnostics import module_edges, module_norms
from keras_boostres.inspection.effects import column_effect, plot_effect
from keras_boostres.inspection.importances import estimator_importances, permutation_importances
from keras_boostres.inspection.page import figure, table, write_page
from keras_boostres.inspection.rates import learned_rates
from keras_boostres.inspection.scores import Scored, raw_scores
from keras_boostres.inspection.tree_text import Wording, trees_in
from keras_boostres.stages import as_staged, staged_predict
from keras_boostres.tabular.ranker import BoostResRanker
from keras_boostres.tabular.scores import constant_like, mean_ndcg, summarise

_PLOTTED_ROWS, _MOST_MODULES, _SHUFFLED_ROWS, _LEADING_COLUMNS = 1000, 100, 100_000, 6

Sections = dict[str, Iterator[str] | list[str]]


def write_report(
    model: Any,
    x: Any,
    y: Any,
    path: PathLike,
    *,
    title: str = "Model report",
    class_names: Sequence[Any] | None = None,
    qid: Any = None,
) -> None:
    """Write a page of metrics and plots, atomically. It needs no network and runs no script.

    Metrics and curves use all the rows; columns and stages use about 1,000. Plots that do not
    apply are left out.

    Args:
        model: A fitted estimator, or a Keras classifier or regressor.
        x, y: Labelled rows, best held out from training.
        path: An .html file.
        title: The page's heading.
        class_names: For a Keras model; an estimator knows its own.
        qid: For a ranker: each row's query.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report's file name must end in .html. Received: {str(path)!r}.")
    if isinstance(model, BoostResRanker) != (qid is not None):
        raise ValueError("A report takes each row's query, `qid`, for a ranker and nothing else.")
    if qid is None:
        sections, count = _of_rows(model, x, y, class_names)
    else:
        sections, count = _of_queries(model, x, np.ravel(y), np.ravel(qid))
    write_page(path, title, sections, f"Columns and stages use {count:,} rows.")


def _of_rows(model: Any, x: Any, y: Any, class_names: Sequence[Any] | None) -> tuple[Sections, int]:
    scored = Scored(model, x, y)
    predicted = scored.predictions(raw_scores(scored.model, scored.x))
    classes = scored.objective.num_classes
    names = list(
        getattr(model, "classes_", range(classes or 0) if class_names is None else class_names)
    )
    labels = scored.y.argmax(axis=1)[:, None] if classes and scored.y.shape[1] > 1 else scored.y
    constant = constant_like(labels, predicted, bool(classes), scored.weights)
    truth, predicted, constant = (
        subjects.in_target_units(model, each, scored.exposure)
        for each in (labels, predicted, constant)
    )
    ours, baseline = (summarise(truth, each, bool(classes)) for each in (predicted, constant))
    rows = zip(ours, ours.values(), baseline.values(), strict=True)
    tables = [
        table(
            "Metrics, beside the best constant for these rows",
            ["metric", "model", "constant"],
            rows,
        )
    ]
    if classes:
        tables.append(_class_table(truth[:, 0], predicted.argmax(axis=1), names))
    count = min(len(truth), _PLOTTED_ROWS)
    x, y = resample(x, y, n_samples=count, replace=False, random_state=0)
    sections: Sections = {
        "Scores": tables,
        "Predictions": _of_classes(truth[:, 0], predicted, names)
        if classes
        else _of_amounts(truth, predicted),
    }
    if scored.x.ndim == 2:
        few = min(count, max(_SHUFFLED_ROWS // (3 * scored.x.shape[1]), 100))
        rises = permutation_importances(model, x[:few], y[:few], None, 3)
        sections["Columns"] = _of_columns(model, x, *rises, names)
    return sections | {"Stages": _of_stages(model, x, y, names)}, count


def _of_queries(ranker: Any, x: Any, y: np.ndarray, qid: np.ndarray) -> tuple[Sections, int]:
    scores, at = ranker.predict(x), ranker.eval_at
    chance = np.random.default_rng(0).random(len(y))
    rows = [
        (f"ndcg@{k}", *(mean_ndcg(each, y, qid, k) for each in (scores, chance)))
        for k in sorted({1, 3, 10, at})
    ]
    queries = pd.factorize(qid)[0]
    caption = f"Metrics of {queries.max() + 1:,} queries, beside a random order"
    few = np.flatnonzero(np.isin(queries, queries[:_PLOTTED_ROWS]))
    some, ndcg = (
        ranker.table_.reader.align(x).frame.iloc[few],
        partial(mean_ndcg, grades=y[few], queries=qid[few], at=at),
    )
    rises = estimator_importances(
        ranker, some, lambda f: -ndcg(in_chunks(ranker.model_, f)[:, 0]), 1
    )
    by_stage = {f"ndcg@{at}": [ndcg(each[:, 0]) for each in staged_predict(ranker, some)]}
    means = partial(outcomes.plot_means, y, scores, is_calibrated=False)
    return {
        "Scores": [table(caption, ["metric", "model", "random"], rows)],
        "Predictions": [figure("The mean grade of each tenth of the rows, by score.", means)],
        "Columns": _of_columns(ranker, some, *rises, []),
        "Stages": [
            figure(
                "The ranker when it stops after each stage.", partial(plots.plot_by_stage, by_stage)
            )
        ],
    }, len(few)


def _of_classes(y: np.ndarray, probabilities: np.ndarray, names: list[Any]) -> Iterator[str]:
    if curves := outcomes.class_curves(y, probabilities, names):
        yield figure("ROC curve. The dashed line is chance.", partial(outcomes.plot_roc, curves))
        yield figure("Precision against recall.", partial(outcomes.plot_precision_recall, curves))
        caption = "Calibration, in ten equal groups. On the dashed line, probabilities come true."
        yield figure(caption, partial(outcomes.plot_calibration, curves))
    part = f" of the {outcomes.MOST_CLASSES} commonest classes" * (
        len(names) > outcomes.MOST_CLASSES
    )
    draw = partial(outcomes.plot_confusion, y, probabilities.argmax(axis=1), names)
    yield figure(f"Confusion matrix{part}, shaded by row.", draw)


def _of_amounts(y: np.ndarray, predicted: np.ndarray) -> Iterator[str]:
    which, first = " of the first target" * (y.shape[1] > 1), (y[:, 0], predicted[:, 0])
    caption = f"Residuals{which}: their mean and standard deviation in equal groups."
    yield figure(caption, partial(outcomes.plot_residuals, *first))
    caption = f"Calibration{which}, in ten equal groups. On the dashed line, means come true."
    yield figure(caption, partial(outcomes.plot_means, *first))


def _of_columns(
    model: Any, x: Any, columns: list[str], rises: np.ndarray, names: list[Any]
) -> Iterator[str]:
    yield figure("Permutation importance.", partial(plots.plot_rises, columns, rises))
    if model is subjects.keras_model(model):
        return
    kinds = {column.name: column.kind for column in model.table_.encoder.columns}
    for index in np.argsort(-rises.mean(axis=1))[:_LEADING_COLUMNS]:
        if len(effect := column_effect(model, x, name := columns[index])) > 1:
            caption = f"The effect of {name}: as if every row had each value."
            yield figure(caption, partial(plot_effect, effect, kinds[name], names))


def _of_stages(model: Any, x: Any, y: Any, names: list[Any]) -> Iterator[str]:
    inner = subjects.keras_model(model)
    stages = as_staged(inner).count_stages()
    for metric in ["loss", "accuracy"][: 1 + bool(names)] if stages else []:
        caption = f"The {metric} of the model when it stops after each stage."
        yield figure(caption, partial(plots.plot_stages, model, x, y, metric=metric))
    if learned_rates(model):
        caption = "What each stage learnt: its shrinkage of the sum so far, or its own weight."
        yield figure(caption, partial(plots.plot_rates, model))
    if 0 < stages <= _MOST_MODULES:
        caption = "Each stage's edge as a weak learner. Above 0, its step points down the loss."
        yield figure(caption, partial(plots.plot_by_stage, {"edge": module_edges(model, x, y)}))
        norms = module_norms(model, x)
        curves = {"largest norm": norms.max(axis=1), "median norm": np.median(norms, axis=1)}
        yield figure("The size of each module's output.", partial(plots.plot_by_stage, curves))
    if next(trees_in(inner, Wording()), None):
        columns = list(getattr(x, "columns", ()))
        draw = partial(plots.plot_tree, model, feature_names=columns, class_names=names)
        yield figure("The top of the first tree. Rows that pass a test go left.", draw, wide=True)


def _class_table(y: np.ndarray, predicted: np.ndarray, names: Sequence[Any]) -> str:
    precision, recall, _, rows = metrics.precision_recall_fscore_support(
        y, predicted, labels=range(len(names)), zero_division=np.nan
    )
    cells = zip(map(str, names), rows, precision, recall, strict=True)
    return table("Classes", ["class", "rows", "precision", "recall"], cells)
