"""The modules that pickles of format 1 name, and that have since moved."""

import sys
import types
from typing import Any

from keras_boostres._legacy import columns  # noqa: F401  (old files name its classes)
from keras_boostres._legacy.records import migrate_encoder
from keras_boostres.tabular import BoostResClassifier, BoostResRegressor
from keras_boostres.tabular.blend.table_model import TableModel
from keras_boostres.tabular.columns.encoder import ColumnEncoder


class _PickledEncoder(ColumnEncoder):
    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state | {"columns": [vars(column) for column in state["columns"]]}
        vars(self).update(vars(ColumnEncoder.from_dict(migrate_encoder(stored))))
        self.__class__ = ColumnEncoder  # type: ignore[assignment]


_MOVED: dict[str, dict[str, type]] = {
    "pointwise": {"BoostResClassifier": BoostResClassifier, "BoostResRegressor": BoostResRegressor},
    "table_model": {"TableModel": TableModel},
    "encoder": {"ColumnEncoder": _PickledEncoder, "Column": types.SimpleNamespace},
}
for _name, _classes in _MOVED.items():
    _path = f"keras_boostres.tabular.{_name}"
    vars(sys.modules.setdefault(_path, types.ModuleType(_path))).update(_classes)
