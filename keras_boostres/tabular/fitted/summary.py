"""What a fitted estimator read, built and scored, as a few tables."""

import dataclasses
import html
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres._display import format_number
from keras_boostres.tabular.fitted.table import FittedTable
from keras_boostres.tabular.fitted.table_model import TableModel, count_predictors

_DIRECTIONS = {1: "never falls", -1: "never rises"}


@dataclasses.dataclass(repr=False)
class Summary:
    """A few tables that print as text and render as HTML. `tables` holds them by title."""

    tables: dict[str, pd.DataFrame]

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{_as_text(table)}" for title, table in self.tables.items())

    def _repr_html_(self) -> str:
        return "".join(
            f"<h4>{html.escape(title)}</h4>{table.map(_format_cell).to_html(index=False)}"
            for title, table in self.tables.items()
        )


def summarise_table(fitted: FittedTable) -> Summary:
    """Return the tables of `summary`, leaving out the empty ones."""
    encoder, terms = fitted.encoder, _target_encoded(fitted)
    pairs = [(first, second) for first, second in terms if first != second]
    tables = {
        "Columns": _columns(fitted, [first for first, second in terms if first == second]),
        "Pairs with target encoding": pd.DataFrame(pairs, columns=["column", "with"]),
        "Left out": pd.DataFrame(encoder.left_out.items(), columns=["column", "because"]),
        "Plan": pd.DataFrame(fitted.plan.items(), columns=["member", "settings"]),
        "Members": _members(fitted.model),
    }
    if scores := fitted.validation_scores:
        title = f"Validation in fit, on {scores['model']['rows']:,} held-out rows"
        tables[title] = pd.DataFrame(scores).drop("rows").reset_index(names="metric")
        tables["About these scores"] = pd.DataFrame({"note": fitted.validation_notes})
    return Summary({title: table for title, table in tables.items() if len(table)})


def _target_encoded(fitted: FittedTable) -> list[tuple[str, str]]:
    """Return the pairs of columns that have target means. A single column is paired with itself."""
    slots = fitted.encoder.key_slots
    terms = fitted.target_encoder.means.terms if fitted.target_encoder else []
    return [(slots[first].name, slots[second].name) for first, second in terms]


def _columns(fitted: FittedTable, target_encoded: list[str]) -> pd.DataFrame:
    """Return how each column that the model needs is read, and its importance."""
    importances, rows = pd.Series(fitted.importances, fitted.reader.names), []
    notes = dict.fromkeys(target_encoded, ", with target encoding")
    classes = fitted.targets.classes
    output = "the prediction" if classes is None else f"P({classes[-1]})"
    for name, sign in fitted.monotonic.items():
        notes[name] = f"; as it rises, {output} {_DIRECTIONS[sign]}"
    for column in fitted.encoder.inputs:
        kind = "exposure" if column is fitted.encoder.exposure else column.describe()
        name = column.name
        rows.append((name, kind + notes.get(name, ""), f"{importances[name]:.1%}"))
    return pd.DataFrame(rows, columns=["column", "read as", "importance"])


def _members(model: TableModel) -> pd.DataFrame:
    """Return each member's blend weight, which for a batched ensemble is that of its networks."""
    counts = [count_predictors(layer) for layer in model.members]
    weights = np.add.reduceat(model.blend_weights.numpy(), np.cumsum([0, *counts[:-1]]))
    names = [layer.name for layer in model.members]
    return pd.DataFrame({"member": names, "weight": weights.astype(float).round(3)})


def _as_text(table: pd.DataFrame) -> str:
    """Return the table as indented lines, with its columns aligned on the left."""
    lines = [list(table.columns), *table.map(_format_cell).to_numpy().tolist()]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _format_cell(cell: Any) -> str:
    """Return a number rounded, or any other cell as text on one line."""
    return format_number(cell) if isinstance(cell, float) else " ".join(str(cell).split())
