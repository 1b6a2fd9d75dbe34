"""One self-contained HTML page about a model."""

import html
import io
import string
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.utils import resample

from keras_boostres._utils import subjects
from keras_boostres._utils.files import staged
from keras_boostres._utils.summary import summarise
from keras_boostres._utils.typing import PathLike
from keras_boostres.inspection import plots
from keras_boostres.inspection.diagnostics import module_edges, module_norms
from keras_boostres.inspection.rates import learned_rates
from keras_boostres.inspection.scores import Scored, raw_scores
from keras_boostres.inspection.tree_text import Wording, trees_in
from keras_boostres.stages import as_staged

_PLOTTED_ROWS, _MOST_MODULES, _SHUFFLED_ROWS = 1000, 100, 100_000
_TEMPLATE = Path(__file__).with_name("report.html")


def write_report(
    model: Any,
    x: Any,
    y: Any,
    path: PathLike,
    *,
    title: str = "Model report",
    class_names: Sequence[Any] | None = None,
) -> None:
    """Write a page of metrics and plots, atomically. It needs no network and runs no script.

    Metrics use all the rows, and plots a random 1,000. Plots that do not apply are left out.

    Args:
        model: A classifier or regressor: a Keras model or a fitted estimator.
        x, y: Labelled rows, best held out from training.
        path: An .html file.
        title: The page's heading.
        class_names: For a Keras model; an estimator knows its own.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report's file name must end in .html. Received: {str(path)!r}.")
    scored = Scored(model, x, y)
    predicted = scored.predictions(raw_scores(scored.model, scored.x))
    classes = scored.objective.num_classes
    names = getattr(model, "classes_", range(classes or 0) if class_names is None else class_names)
    truth, predicted = (subjects.in_target_units(model, each) for each in (scored.y, predicted))
    tables = [_table("Metrics", [], summarise(truth, predicted, bool(classes)).items())]
    if classes:
        tables.append(_class_table(scored.y[:, 0], predicted.argmax(axis=1), names))
    count = min(len(scored.x), _PLOTTED_ROWS)
    x, y = resample(x, y, n_samples=count, replace=False, random_state=0)
    page = string.Template(_TEMPLATE.read_text("utf-8")).substitute(
        title=html.escape(title),
        tables="\n".join(tables),
        figures="\n".join(_figures(model, scored, x, y, list(names))),
        plotted_rows=f"{count:,}",
    )
    with staged(path) as scratch:
        scratch.write_text(page, "utf-8")


def _figures(model: Any, scored: Scored, x: Any, y: Any, names: list[Any]) -> Iterator[str]:
    stages = as_staged(scored.model).count_stages()
    for metric in ["loss", "accuracy"][: 1 + bool(names)] if stages else []:
        caption = f"The {metric} of the model when it stops after each stage."
        yield _figure(caption, partial(plots.plot_stages, model, x, y, metric=metric))
    if learned_rates(model):
        caption = "What each stage learnt: its shrinkage of the sum so far, or its own weight."
        yield _figure(caption, partial(plots.plot_rates, model))
    if 0 < stages <= _MOST_MODULES:
        caption = "Each stage's edge as a weak learner. Above 0, its step points down the loss."
        yield _figure(caption, partial(plots.plot_by_stage, {"edge": module_edges(model, x, y)}))
        norms = module_norms(model, x)
        curves = {"largest norm": norms.max(axis=1), "median norm": np.median(norms, axis=1)}
        yield _figure("The size of each module's output.", partial(plots.plot_by_stage, curves))
    if scored.x.ndim == 2:
        count = min(len(y), max(_SHUFFLED_ROWS // (3 * scored.x.shape[1]), 100))
        draw = partial(plots.plot_importances, model, x[:count], y[:count])
        yield _figure(f"Permutation importance, on {count:,} rows.", draw)
    if next(trees_in(scored.model, Wording()), None):
        columns = list(getattr(x, "columns", ()))
        draw = partial(plots.plot_tree, model, feature_names=columns, class_names=names)
        yield _figure("The top of the first tree. Rows that pass a test go left.", draw, wide=True)


def _figure(caption: str, draw: Callable[..., Any], *, wide: bool = False) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    figure, svg = Figure((11, 5) if wide else (5.5, 3.8), layout="constrained"), io.StringIO()
    # Text is left to the browser, whose fonts have the letters that matplotlib's lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(ax=figure.subplots())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    drawing = svg.getvalue()[svg.getvalue().index("<svg") :]
    opening = '<figure class="wide">' if wide else "<figure>"
    return f"{opening}{drawing}<figcaption>{caption}</figcaption></figure>"


def _class_table(y: np.ndarray, predicted: np.ndarray, names: Sequence[Any]) -> str:
    precision, recall, _, rows = metrics.precision_recall_fscore_support(
        y, predicted, labels=range(len(names)), zero_division=np.nan
    )
    cells = zip(map(str, names), rows, precision, recall, strict=True)
    return _table("Classes", ["class", "rows", "precision", "recall"], cells)


def _table(caption: str, headings: list[str], rows: Any) -> str:
    lines = ["".join(f'<th scope="col">{heading}</th>' for heading in headings)] * bool(headings)
    for name, *numbers in rows:
        cells = "".join(f"<td>{_spelt(number)}</td>" for number in numbers)
        lines.append(f'<th scope="row">{html.escape(name)}</th>{cells}')
    return f"<table><caption>{caption}</caption><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _spelt(number: float) -> str:
    if np.isnan(number):
        return "none"
    return f"{number:,.0f}" if number % 1 == 0 or abs(number) >= 1000 else f"{number:.4g}"
