"""`FittedTable`: all that `fit` learns from a table, as one value."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from keras_boostres.objectives import Objective
from keras_boostres.tabular.columns.encoder import ColumnEncoder
from keras_boostres.tabular.columns.rows import AnyRows, Encoded, Rows
from keras_boostres.tabular.columns.targets import Targets
from keras_boostres.tabular.config import AutoConfig, QuantileConfig
from keras_boostres.tabular.fitted.quantiles import ErrorDistribution
from keras_boostres.tabular.fitted.scores import Scores, compare_with_constant
from keras_boostres.tabular.fitted.seen_rows import SeenRows
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.fitted.traced import traced_outputs
from keras_boostres.tabular.folds import group_numbers
from keras_boostres.tabular.target_encoding import TargetEncoder
from keras_boostres.trees.frames import Table, align_columns, as_table


class Labelled(NamedTuple):
    """Rows as the user passes them to `fit`."""

    x: Any
    y: Any
    sample_weight: Any = None
    qid: Any = None
    groups: Any = None


@dataclasses.dataclass(frozen=True)
class TableReader:
    """Turns the user's tables and labels into rows of numbers.

    Attributes:
        encoder: Reads the columns that the model uses.
        targets: Reads the labels.
        names: The training table's column names, or x0, x1 and so on if it had none.
        has_names: Whether the training table had a column with a string for its label.
        labels: The training table's column labels as text, or None if it was an array.
        weight_unit: The mean weight in training. Later weights are relative to it, so that a
            batch of heavy rows stays heavy.
    """

    encoder: ColumnEncoder
    targets: Targets
    names: list[str]
    has_names: bool
    labels: list[str] | None
    weight_unit: float = 1.0

    def align(self, x: Any) -> Table:
        """Return any table under the training table's names, matched by label or by position."""
        table = as_table(x)
        frame = align_columns(table, self.names, self.labels, self.has_names)
        if frame is None and table.frame.shape[1] != len(self.names):
            raise ValueError(
                f"X has {table.frame.shape[1]} features, but BoostRes is expecting "
                f"{len(self.names)} features as input."
            )
        frame = table.frame.set_axis(self.names, axis=1) if frame is None else frame
        return table._replace(frame=frame)

    def encode(self, x: Any, keyed: Collection[str], *, warn: bool = True) -> Encoded:
        """Encode a table, with keys for the target encoding of the `keyed` columns."""
        table = self.align(x)
        return self.encoder.encode(table.frame, keyed, warn=warn, source=table.source)

    def read(self, data: Labelled, *, warn: bool = True) -> Rows:
        """Return labelled rows, including those that have no weight.

        Args:
            warn: Whether to warn of columns that have far more gaps than in training.
        """
        keyed = [column.name for column in self.encoder.key_slots.values()]
        encoded, y = self.encode(data.x, keyed, warn=warn), self.targets.encode(data.y)
        count, exposure = len(encoded), encoded.exposure
        given = np.ones(count) if data.sample_weight is None else data.sample_weight
        weights = np.asarray(given, float)
        if len(y) != count or weights.shape != (count,):
            raise ValueError(
                f"X, y and sample_weight need one entry a row. Received {count} rows, "
                f"{len(y)} labels and weights of shape {weights.shape}."
            )
        if y[exposure == 0].any():
            raise ValueError("A row with no exposure must have a target of 0.")
        weights = weights * self.targets.weights_of(y) * exposure
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ValueError("Sample weights must be finite, non-negative and not all zero.")
        rates = self.targets.scale.to_model(y / np.where(exposure > 0, exposure, 1)[:, None])
        groups = group_numbers(data.qid if data.groups is None else data.groups, count)
        weights = weights / self.weight_unit
        return Rows(encoded.x, encoded.keys, exposure, rates, weights, data.qid, groups)


@dataclasses.dataclass(frozen=True)
class FittedTable:
    """A fitted estimator's state. Saving, exporting, explaining and updating are functions of it.

    A row goes through `reader`, then `target_encoder`, then `model`. What a model of an earlier
    format or of too few rows lacks is None.

    Attributes:
        reader: Encodes the raw columns.
        target_encoder: Adds features for many-valued categories and text, if there are any.
        model: The Keras model, with its calibration of probabilities.
        importances: For each of `reader.names`, its share of the effect on predictions.
        validation_scores: The scores of the "model" and of a "constant" on held-out rows.
        validation_notes: Whatever sets those scores apart from plain scores of `predict`.
        error_distributions: One for each target of a regression, from which quantiles come.
        background: The made-up rows against which `explain` measures a row.
        seen_rows: Tells whether an update repeats earlier rows.
        plan: For each member that `fit` tried, its name and its settings in words.
        monotonic: The sign of each column that predictions are monotone in.
        init_schema: What the export of an `init_model` would take and give. See `InitTrees`.
    """

    reader: TableReader
    target_encoder: TargetEncoder | None
    model: TableModel
    importances: np.ndarray | None = None
    validation_scores: dict[str, Scores] | None = None
    validation_notes: list[str] = dataclasses.field(default_factory=list)
    error_distributions: list[ErrorDistribution] | None = None
    background: Encoded | None = None
    seen_rows: SeenRows | None = None
    plan: dict[str, str] = dataclasses.field(default_factory=dict)
    monotonic: dict[str, int] = dataclasses.field(default_factory=dict)
    init_schema: dict[str, Any] | None = None

    @property
    def encoder(self) -> ColumnEncoder:
        """The encoder of the columns."""
        return self.reader.encoder

    @property
    def targets(self) -> Targets:
        """What `fit` inferred from the labels."""
        return self.reader.targets

    @property
    def objective(self) -> Objective:
        """The model's objective, in the targets' own units."""
        unit = np.array(self.targets.scale.unit)
        return self.model.objective.in_units_of(1 / unit) or self.model.objective

    def encode(self, x: Any) -> Encoded:
        """Return a table's rows as its columns encode them, before any target encoding."""
        return self.reader.encode(x, self.target_encoder.columns if self.target_encoder else [])

    def with_target_encoding(self, rows: AnyRows) -> AnyRows:
        """Return encoded rows with all the features that the model takes."""
        return self.target_encoder.transform(rows) if self.target_encoder else rows

    def model_outputs(self, features: np.ndarray) -> np.ndarray:
        """Return what the model gives: in its own units, and for a unit of exposure."""
        return traced_outputs(self.model, features).astype(float)

    def predict(self, rows: Encoded) -> np.ndarray:
        """Return `(rows, outputs)` probabilities, or predictions in the targets' own units."""
        outputs = self.model_outputs(self.with_target_encoding(rows).x)
        if self.targets.classes is None:
            return self.targets.totals(outputs, rows.exposure)
        return outputs / outputs.sum(axis=1, keepdims=True)  # to 1 in float64 too

    def score(self, rows: Rows, outputs: np.ndarray) -> dict[str, Scores]:
        """Return the scores of the model's `outputs` for these rows, and those of a constant."""
        y, predicted = (self.targets.totals(each, rows.exposure) for each in (rows.y, outputs))
        weights, exposure = rows.weights / rows.exposure, rows.exposure
        return compare_with_constant(self.objective, y, predicted, weights, exposure)

    def were_seen(self, rows: Rows) -> np.ndarray:
        """Return which rows have the features of rows that the model has learnt."""
        if self.seen_rows is None:
            return np.zeros(len(rows), bool)
        return self.seen_rows.recognise(self.encoder, rows)

    def quantile_config(self, config: AutoConfig, max_steps: int | None) -> QuantileConfig:
        """Return the settings with which each target's errors are learnt."""
        targets = self.model.objective.num_outputs
        return config.quantiles.for_model(targets, max_steps)

    def with_own_encoder(self) -> Self:
        """Return a copy whose encoder can learn new categories without changing this one's."""
        reader = dataclasses.replace(self.reader, encoder=copy.deepcopy(self.encoder))
        return dataclasses.replace(self, reader=reader)

    def with_model(self, model: TableModel) -> Self:
        """Return a copy that predicts with another model, which has not been validated."""
        return dataclasses.replace(
            self.with_own_encoder(), model=model, validation_scores=None, error_distributions=None
        )
