"""Lets the library's `truncate`, `staged_predict` and plots work on an estimator and raw rows."""

from typing import Any

import keras
import numpy as np

from keras_boostres.adapters import Adapter
from keras_boostres.tabular.fitted.table import FittedTable


class TableAdapter(Adapter):
    """Encodes a table's columns, and converts between totals and the rates that a model learns."""

    def __init__(self, estimator: Any, table: FittedTable) -> None:
        super().__init__(table.model)
        self.estimator = estimator
        self.table = table

    def inputs(self, x: Any) -> np.ndarray:
        return np.asarray(self.estimator.encode(x), "float32")

    def labels_and_weights(self, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        totals = self.table.targets.encode(y)
        exposure = self._exposure(x, len(totals))
        rates = totals / np.where(exposure > 0, exposure, 1)[:, None]
        return self.table.targets.scale.to_model(rates).astype("float32"), exposure

    def in_user_units(self, x: Any, outputs: np.ndarray) -> np.ndarray:
        return self.table.targets.totals(outputs, self._exposure(x, outputs.shape[-2]))

    def with_model(self, model: keras.Layer) -> Any:
        other = object.__new__(type(self.estimator))  # `copy.copy` would save and load the model
        vars(other).update(vars(self.estimator), table_=self.table.with_model(model))
        return other

    def _exposure(self, x: Any, rows: int) -> np.ndarray:
        return self.table.encode(x).exposure if self.table.encoder.exposure else np.ones(rows)
