"""How an estimator's mean prediction moves with one column: its partial dependence."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from keras_boostres.data.frames import find_column
from keras_boostres.inspection.plots import AS_TEXT, shortened
from keras_boostres.tabular.rare_values import FEW_ROWS, blur_rare_values
from keras_boostres.tabular.repeats import row_hashes
from keras_boostres.tabular.rows import Encoded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VALUES, _ROWS, _CURVES = 12, 200, 6


def column_effect(estimator: Any, x: Any, name: str) -> pd.DataFrame:
    """By some of the column's values, the mean outputs if every row had that value.

    Those of a category are its most frequent; those of a number or date are spread over its range.
    A level of few rows is left out, and a number of few rows is averaged with its neighbours.
    """
    table, encoder = estimator.table_.encode(x), estimator.table_.encoder
    is_given = np.array([column.name == name for column in encoder.inputs])
    column = encoder.inputs[is_given.argmax()]
    rows, first = table[:_ROWS], encoder.first_features[name]
    feature = table.x[:, first]
    if column.num_codes is None:
        if column.kind != "category":  # an ordered one hides its own rare names
            feature, table = blur_rare_values(feature), dataclasses.replace(table, x=table.x.copy())
            table.x[:, first] = feature
        order = np.argsort(feature)[: np.count_nonzero(~np.isnan(feature))]
        spread = (
            order[(np.linspace(0.02, 0.98, _VALUES) * len(order)).astype(int)]
            if len(order)
            else order
        )
        donors = spread[np.unique(feature[spread], return_index=True)[1]]
        values = [column.format_cell(0, value) for value in feature[donors]]
    else:
        frame = estimator.table_.reader.align(x).frame
        cells = frame[find_column(name, list(frame))].reset_index(drop=True)
        levels = column.names_in(cells).where(~np.isnan(feature), "")
        is_copy = pd.Series(row_hashes(table.x, table.keys)).duplicated()
        counts = levels.value_counts()
        # Copies of one row do not make its level common, but the model's own names are.
        is_shared = levels[~is_copy].value_counts().reindex(counts.index) > FEW_ROWS
        frequent = counts.index[is_shared | counts.index.isin(["", *column.categories])][:_VALUES]
        donors = np.array([np.argmax(levels == level) for level in frequent])
        values = [str(cells[d]).strip() if levels[d] else "(missing)" for d in donors]
    if not len(donors):
        return pd.DataFrame()
    variants = Encoded.joined(
        [encoder.replace_cells(rows, table[donor : donor + 1], is_given) for donor in donors]
    )
    means = estimator.table_.predict(variants).reshape(len(donors), len(rows), -1).mean(axis=1)
    return pd.DataFrame(means, pd.Index(values, name=name))


def plot_effect(effect: pd.DataFrame, kind: str, class_names: Sequence[Any], ax: "Axes") -> None:
    """Of many classes, those that move most."""
    shown = [1] if len(class_names) == 2 else (effect.max() - effect.min()).nlargest(_CURVES).index
    labels = [shortened(value, 24) for value in effect.index]
    quantity = "mean probability" if class_names else "mean prediction"
    if len(class_names) == 2:
        quantity += f" of {shortened(str(class_names[1]), 20)}"
    name = shortened(effect.index.name, 50)
    if kind in ("number", "date"):
        places = pd.to_datetime(effect.index) if kind == "date" else effect.index.astype(float)
        lines = ax.plot(places, effect[shown].to_numpy(), ".-")
        ax.tick_params(axis="x", labelrotation=30 * (kind == "date"))
        ax.set_xlabel(name, **AS_TEXT)
        ax.set_ylabel(quantity, **AS_TEXT)
    else:
        lines = ax.plot(effect[shown].to_numpy(), range(len(effect)), "o")
        ax.set_yticks(range(len(effect)), labels, **AS_TEXT)
        ax.set_ylim(len(effect) - 0.5, -0.5)
        ax.grid(axis="y", color="0.9")
        ax.set_xlabel(quantity, **AS_TEXT)
        ax.set_ylabel(name, **AS_TEXT)
    if len(shown) > 1:
        names = [shortened(str(class_names[i] if class_names else i + 1), 24) for i in shown]
        for text in ax.legend(lines, names, fontsize="small").get_texts():
            text.set(**AS_TEXT)
