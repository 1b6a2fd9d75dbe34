"""Pickles of format 1, which hold an estimator's attributes and name modules that have moved."""

import inspect
import sys
import types
from typing import Any

import numpy as np

from keras_boostres.tabular.classifier import BoostResClassifier
from keras_boostres.tabular.fitted.table_model import TableModel
from keras_boostres.tabular.legacy import columns  # noqa: F401  (old files name its classes)
from keras_boostres.tabular.legacy.records import migrate
from keras_boostres.tabular.regressor import BoostResRegressor
from keras_boostres.tabular.storage import restore_table

_ESTIMATORS: dict[str, Any] = {k.__name__: k for k in (BoostResClassifier, BoostResRegressor)}


class _PickledEstimator:
    """Turns itself into today's estimator as it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = _ESTIMATORS[type(self).__name__]
        parameters = inspect.signature(kind).parameters.keys() & state.keys()
        self.__class__ = kind
        kind.__init__(self, **{name: state[name] for name in parameters})
        if (model := state.get("model_")) is None:
            return
        encoder = vars(state["encoder_"])
        record = state | {
            "format_version": 1,
            "estimator": kind.__name__,
            "parameters": {},
            "encoder": encoder | {"columns": [vars(column) for column in encoder["columns"]]},
            "arrays": {n: (v.dtype, v) for n, v in state.items() if isinstance(v, np.ndarray)},
        }
        self.table_ = restore_table(migrate(record, model.objective)["table"], model)


_MOVED: dict[str, dict[str, type]] = {
    "pointwise": {name: type(name, (_PickledEstimator,), {}) for name in _ESTIMATORS},
    "encoder": {"ColumnEncoder": types.SimpleNamespace, "Column": types.SimpleNamespace},
    "table_model": {"TableModel": TableModel},
}
for _name, _classes in _MOVED.items():
    _path = f"keras_boostres.tabular.{_name}"
    vars(sys.modules.setdefault(_path, types.ModuleType(_path))).update(_classes)
