"""A report on a model and some labelled rows, as one HTML page."""

import html
import io
import string
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.utils import resample
from sklearn.utils.validation import check_is_fitted

from keras_boostres._display import format_number
from keras_boostres._io.files import staged
from keras_boostres._typing import PathLike
from keras_boostres.diagnostics import plots
from keras_boostres.diagnostics.losses import LabelledRows, raw_scores
from keras_boostres.diagnostics.theory import edges_on, learned_rates, norms_on
from keras_boostres.stages import as_staged, staged_predict
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.fitted.explanations import permutation_importances
from keras_boostres.tabular.fitted.scores import check_weights, compare_with_constant, mean_ndcg
from keras_boostres.tabular.fitted.table import FittedTable
from keras_boostres.tabular.inspection import outcomes
from keras_boostres.tabular.inspection.columns import (
    loss_rises,
    partial_dependence,
)
from keras_boostres.tabular.inspection.plots import plot_loss_rises, plot_tree
from keras_boostres.tabular.inspection.tree_text import Wording, trees_in
from keras_boostres.tabular.ranker import BoostResRanker
from keras_boostres.trees.frames import Table

# These keep a report quick: each stage and each shuffled column costs a pass over the rows.
_SAMPLE_ROWS, _MAX_MODULES = 1000, 100
_SHUFFLED_PREDICTIONS, _MIN_SHUFFLED_ROWS, _REPEATS = 100_000, 100, 3
_LEADING_COLUMNS = 6  # so many get a plot of their partial dependence
# The low thresholds serve rare classes, whose probabilities seldom reach 0.1.
_THRESHOLDS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]

Sections = dict[str, Iterable[str]]


def write_report(
    model: keras.Model | TableEstimator,
    x: Any,
    y: Any,
    path: PathLike,
    *,
    title: str = "Model report",
    class_names: Sequence[Any] | None = None,
    sample_weight: Any = None,
    qid: Any = None,
) -> None:
    """Write one HTML page of metrics and plots, atomically. It needs no network and runs no script.

    The scores and the plots of predictions use all the rows, and those of columns and stages use
    about 1,000. Whatever does not apply to the model is left out.

    Args:
        model: A fitted estimator, or a Keras classifier or regressor.
        x: The model's inputs, best of rows that it was not trained on.
        y: Their labels.
        path: The name of the page, which ends in ".html".
        title: The page's heading.
        class_names: The names of a Keras model's classes. An estimator knows its own.
        sample_weight: A weight for each row, by which it counts in the tables of scores. The
            plots count every row once.
        qid: Each row's query, which a ranker needs.

    Example:
        ```py
        kb.inspection.write_report(estimator, x_test, y_test, "report.html", title="Churn")
        ```
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report's file name must end in .html. Received: {str(path)!r}.")
    if isinstance(model, BoostResRanker) != (qid is not None):
        raise ValueError("A report takes each row's query, `qid`, for a ranker and nothing else.")
    if isinstance(model, TableEstimator):
        check_is_fitted(model)
        x = model.table_.reader.align(x)
    if not isinstance(model, BoostResRanker):
        sections, count = _pointwise_sections(model, x, y, class_names, sample_weight)
    elif sample_weight is None:
        sections, count = _ranking_sections(model, x, np.ravel(y), np.ravel(qid))
    else:
        raise ValueError("A ranker's report counts every query once, and takes no weights.")
    footer = f"The plots of columns and stages use {count:,} rows."
    if sample_weight is not None:
        footer += " Rows count by their weights in the tables of scores, and once in the plots."
    _write_page(path, title, sections, footer)


def _pointwise_sections(
    model: keras.Model | TableEstimator,
    x: Any,
    y: Any,
    class_names: Sequence[Any] | None,
    sample_weight: Any,
) -> tuple[Sections, int]:
    """Return the sections for a classifier or a regressor, and the size of their sample."""
    rows = LabelledRows(model, x, y)
    fitted = model.table_ if isinstance(model, TableEstimator) else None
    classes, weights = rows.objective.num_classes, check_weights(sample_weight, len(rows.y))
    names = range(classes or 0) if class_names is None else class_names
    names = list(getattr(model, "classes_", names))
    labels = rows.y.argmax(axis=1)[:, None] if classes and rows.y.shape[1] > 1 else rows.y
    truth = rows.adapter.in_user_units(x, labels)
    predicted = rows.adapter.in_user_units(x, rows.predictions(raw_scores(rows.model, rows.x)))
    objective = fitted.objective if fitted else rows.objective
    exposure = rows.adapter.labels_and_weights(x, y)[1]
    scores = pd.DataFrame(compare_with_constant(objective, truth, predicted, weights, exposure))
    caption = "Metrics, beside those of the best constant for these rows"
    tables = [_table(caption, ["metric", "model", "constant"], scores.itertuples())]
    if classes:
        tables.append(_class_table(truth[:, 0], predicted.argmax(axis=1), weights, names))
        tables.append(_threshold_table(truth[:, 0], predicted, weights, names))
        figures = _class_figures(truth[:, 0], predicted, names)
    else:
        figures = _regression_figures(truth, predicted)
    sections: Sections = {"Scores": tables, "Predictions": figures}

    count = min(len(truth), _SAMPLE_ROWS)
    if rows.x.ndim == 2:
        affordable = _SHUFFLED_PREDICTIONS // (_REPEATS * rows.x.shape[1])
        shuffled = _sample(x, y, min(count, max(affordable, _MIN_SHUFFLED_ROWS)))
        importances = loss_rises(model, *shuffled, None, _REPEATS)
        sections["Columns"] = _column_parts(fitted, _sample(x, y, count)[0], *importances, names)
    sections["Inside the boosting"] = _stage_figures(model, *_sample(x, y, count), names)
    return sections, count


def _ranking_sections(
    ranker: BoostResRanker, x: Table, y: np.ndarray, qid: np.ndarray
) -> tuple[Sections, int]:
    """Return the sections for a ranker, and the size of their sample."""
    scores, at, fitted = ranker.predict(x), ranker.eval_at, ranker.table_
    chance, queries = np.random.default_rng(0).random(len(y)), pd.factorize(qid)[0]
    ndcgs = [
        (f"ndcg@{k}", *(mean_ndcg(each, y, qid, k) for each in (scores, chance)))
        for k in sorted({1, 3, 10, at})
    ]
    caption = f"Metrics of {queries.max() + 1:,} queries, beside those of a random order"
    means = partial(outcomes.plot_means, y, scores, is_calibrated=False)

    chosen = np.flatnonzero(np.isin(queries, queries[:_SAMPLE_ROWS]))  # whole queries
    sample, ndcg = x.rows(chosen), partial(mean_ndcg, grades=y[chosen], queries=qid[chosen], at=at)
    rows = fitted.encode(sample)
    falls = permutation_importances(
        fitted.predict,
        lambda before, after: ndcg(before[:, 0]) - ndcg(after[:, 0]),
        rows,
        rows[np.random.default_rng(0).permutation(len(rows))],
        fitted.encoder,
    )
    columns = [column.name for column in fitted.encoder.inputs]
    by_stage = {f"ndcg@{at}": [ndcg(each[:, 0]) for each in staged_predict(ranker, sample)]}
    stages = partial(plots.plot_by_stage, by_stage)
    return {
        "Scores": [_table(caption, ["metric", "model", "random"], ndcgs)],
        "Predictions": [_figure("The mean grade of each tenth of the rows, by score.", means)],
        "Columns": _column_parts(fitted, sample, columns, falls[:, None], []),
        "Inside the boosting": [_figure("The ranker when it stops after each stage.", stages)],
    }, len(chosen)


def _sample(x: Any, y: Any, count: int) -> tuple[Any, Any]:
    """Return so many random rows, and their labels."""
    cells = x.frame if isinstance(x, Table) else x
    cells, y = resample(cells, y, n_samples=count, replace=False, random_state=0)
    return x._replace(frame=cells) if isinstance(x, Table) else cells, y


def _class_table(
    y: np.ndarray, predicted: np.ndarray, weights: np.ndarray, names: Sequence[Any]
) -> str:
    precision, recall, _, _ = metrics.precision_recall_fscore_support(
        y, predicted, labels=range(len(names)), sample_weight=weights, zero_division=np.nan
    )
    counts = np.bincount(y.astype(int), minlength=len(names))
    cells = zip(map(str, names), counts, precision, recall, strict=True)
    return _table("Classes", ["class", "rows", "precision", "recall"], cells)


def _threshold_table(
    y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, names: Sequence[Any]
) -> str:
    """Show what follows from acting only on the rows whose probability reaches each threshold."""
    if is_binary := len(names) == 2:
        confidence, is_right = probabilities[:, 1], y == 1
    else:
        confidence, is_right = probabilities.max(axis=1), y == probabilities.argmax(axis=1)
    lines, counts = [], set[int]()
    # Of thresholds that select the same rows, the one that is nearest to 0.5 is shown.
    for threshold in sorted(_THRESHOLDS, key=lambda each: abs(each - 0.5)):
        is_selected = confidence >= threshold
        if is_selected.sum() not in counts:
            counts.add(is_selected.sum())
            shares = [(is_selected, np.ones(len(y), bool)), (is_right, is_selected)]
            shares += [(is_selected, is_right), (is_selected, ~is_right)] * is_binary
            lines.append((threshold, *(_share(*each, weights) for each in shares)))
    if is_binary:
        caption = f"Thresholds: predicting {names[1]} from each probability upwards"
        headings = ["threshold", "share of rows", "precision", "recall", "false positive rate"]
    else:
        caption = "Thresholds: answering only where the likeliest class reaches each probability"
        headings = ["threshold", "share of rows", "accuracy"]
    return _table(caption, headings, sorted(lines))


def _share(is_counted: np.ndarray, among: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted share of the rows `among` that are counted, or NaN if there are none."""
    total = weights[among].sum()
    return weights[among & is_counted].sum() / total if total else np.nan


def _class_figures(y: np.ndarray, probabilities: np.ndarray, names: list[Any]) -> Iterator[str]:
    if curves := outcomes.class_curves(y, probabilities, names):
        yield _figure("ROC curve. The dashed line is chance.", partial(outcomes.plot_roc, curves))
        yield _figure("Precision against recall.", partial(outcomes.plot_precision_recall, curves))
        caption = "Calibration, in ten equal groups. On the dashed line, probabilities come true."
        yield _figure(caption, partial(outcomes.plot_calibration, curves))
    is_cut = len(names) > outcomes.MAX_CLASSES
    which = f" of the {outcomes.MAX_CLASSES} commonest classes" if is_cut else ""
    draw = partial(outcomes.plot_confusion, y, probabilities.argmax(axis=1), names)
    yield _figure(f"Confusion matrix{which}, shaded by row.", draw)


def _regression_figures(y: np.ndarray, predicted: np.ndarray) -> Iterator[str]:
    which, first = " of the first target" if y.shape[1] > 1 else "", (y[:, 0], predicted[:, 0])
    caption = f"Residuals{which}: their mean and standard deviation in equal groups."
    yield _figure(caption, partial(outcomes.plot_residuals, *first))
    caption = f"Calibration{which}, in ten equal groups. On the dashed line, means come true."
    yield _figure(caption, partial(outcomes.plot_means, *first))


def _column_parts(
    fitted: FittedTable | None, x: Any, columns: list[str], rises: np.ndarray, names: list[Any]
) -> Iterator[str]:
    """Yield the constraints, the importances, and the leading columns' partial dependence."""
    if fitted and fitted.monotonic:
        subject = f"the probability of {names[1]}" if names else "the prediction"
        rules = [
            (c, "never falls" if s > 0 else "never rises") for c, s in fitted.monotonic.items()
        ]
        yield _table("Monotone constraints", ["as this column rises", subject], rules)
    yield _figure("Permutation importance.", partial(plot_loss_rises, columns, rises))
    if fitted is None:
        return
    kinds = {column.name: column.kind for column in fitted.encoder.columns}
    for name in (columns[index] for index in np.argsort(-rises.mean(axis=1))[:_LEADING_COLUMNS]):
        if len(means := partial_dependence(fitted, x, name)) > 1:
            caption = f"The effect of {name}: as if every row had each value."
            yield _figure(caption, partial(outcomes.plot_dependence, means, kinds[name], names))


def _stage_figures(
    model: keras.Model | TableEstimator, x: Any, y: Any, names: list[Any]
) -> Iterator[str]:
    rows = LabelledRows(model, x, y)
    if stages := as_staged(rows.model).count_stages():
        for metric in ["loss", "accuracy"] if names else ["loss"]:
            caption = f"The {metric} of the model when it stops after each stage."
            yield _figure(caption, partial(plots.plot_metric_by_stage, rows, metric))
    if learned_rates(model):
        caption = "What each stage learnt: its shrinkage of the sum so far, or its own weight."
        yield _figure(caption, partial(plots.plot_rates, model))
    if 0 < stages <= _MAX_MODULES:
        caption = "Each stage's edge as a weak learner. Above 0, its step points down the loss."
        yield _figure(caption, partial(plots.plot_by_stage, {"edge": edges_on(rows)}))
        norms = norms_on(rows)
        curves = {"largest norm": norms.max(axis=1), "median norm": np.median(norms, axis=1)}
        yield _figure("The size of each module's output.", partial(plots.plot_by_stage, curves))
    if next(trees_in(rows.model, Wording()), None):
        columns = list(getattr(x, "columns", ()))
        draw = partial(plot_tree, model, feature_names=columns, class_names=names)
        yield _figure("The top of the first tree. Rows that pass a test go left.", draw, wide=True)


def _write_page(path: PathLike, title: str, sections: Sections, footer: str) -> None:
    """Write the page atomically, with a heading for each section that has any parts."""
    contents = {heading: "\n".join(parts) for heading, parts in sections.items()}
    body = "\n".join(f"<h2>{h}</h2>\n<section>\n{c}\n</section>" for h, c in contents.items() if c)
    template = string.Template(Path(__file__).with_name("report.html").read_text("utf-8"))
    page = template.substitute(title=html.escape(title), sections=body, footer=footer)
    with staged(path) as scratch:
        scratch.write_text(page, "utf-8")


def _figure(caption: str, draw: Callable[..., Any], *, wide: bool = False) -> str:
    """Return, as inline SVG with a caption, what `draw(ax=...)` draws."""
    import matplotlib
    from matplotlib.figure import Figure

    drawn, svg = Figure((11, 5) if wide else (5.5, 3.8), layout="constrained"), io.StringIO()
    # Text is left to the browser, whose fonts have the letters that matplotlib's lacks.
    # A dollar sign in a name starts no formula.
    style: Any = {"svg.fonttype": "none", "text.parse_math": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(ax=drawn.subplots())
        drawn.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    drawing = svg.getvalue()[svg.getvalue().index("<svg") :]
    opening = '<figure class="wide">' if wide else "<figure>"
    return f"{opening}{drawing}<figcaption>{html.escape(caption)}</figcaption></figure>"


def _table(caption: str, headings: list[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a table of texts and numbers. The first cell of each row is its heading."""
    lines = ["".join(f'<th scope="col">{_cell(heading)}</th>' for heading in headings)]
    for first, *others in rows:
        cells = "".join(f"<td>{_cell(each)}</td>" for each in others)
        lines.append(f'<th scope="row">{_cell(first)}</th>{cells}')
    return f"<table><caption>{_cell(caption)}</caption><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _cell(value: Any) -> str:
    return html.escape(value) if isinstance(value, str) else format_number(value)
