"""What a fitted estimator read, built and scored, as a few tables."""

import dataclasses
import html
from typing import Any

import numpy as np
import pandas as pd

from keras_boostres._display import format_number
from keras_boostres.tabular.fitted import FittedTable
from keras_boostres.tabular.table_model import TableModel, count_predictors

_DIRECTIONS = {1: ", constrained to be increasing", -1: ", constrained to be decreasing"}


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
    encoder, target_encoder = fitted.encoder, fitted.target_encoder
    importances = pd.Series(fitted.importances, fitted.reader.names)
    slots, terms = encoder.key_slots, target_encoder.means.terms if target_encoder else []
    notes = {slots[a].name: ", with target encoding" for a, b in terms if a == b}
    notes |= {name: _DIRECTIONS[sign] for name, sign in fitted.monotonic.items()}
    columns = [
        (
            column.name,
            "exposure"
            if column is encoder.exposure
            else column.describe() + notes.get(column.name, ""),
            f"{importances[column.name]:.1%}",
        )
        for column in encoder.inputs
    ]
    tables = {
        "Columns": pd.DataFrame(columns, columns=["column", "read as", "importance"]),
        "Pairs with target encoding": pd.DataFrame(
            [(slots[a].name, slots[b].name) for a, b in terms if a != b], columns=["column", "with"]
        ),
        "Left out": pd.DataFrame(encoder.left_out.items(), columns=["column", "because"]),
        "Plan": pd.DataFrame(fitted.plan.items(), columns=["member", "settings"]),
        "Members": _members(fitted.model),
    }
    if scores := fitted.validation_scores:
        title = f"Validation in fit, on {scores['model']['rows']:,} held-out rows"
        tables[title] = pd.DataFrame(scores).drop("rows").reset_index(names="metric")
        tables["About these scores"] = pd.DataFrame({"note": fitted.validation_notes})
    return Summary({title: table for title, table in tables.items() if len(table)})


def _members(model: TableModel) -> pd.DataFrame:
    counts = [count_predictors(layer) for layer in model.members]
    weights = np.add.reduceat(model.blend_weights.numpy(), np.cumsum([0, *counts[:-1]]))
    return pd.DataFrame(
        {
            "member": [layer.name for layer in model.members],
            "weight": weights.astype(float).round(3),
        }
    )


def _as_text(table: pd.DataFrame) -> str:
    lines = [list(table.columns), *table.map(_format_cell).to_numpy().tolist()]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _format_cell(cell: Any) -> str:
    return format_number(cell) if isinstance(cell, float) else " ".join(str(cell).split())
