"""A run's state after an epoch, in one file that is replaced atomically."""

import json
from typing import Any

import keras
import numpy as np

from keras_boostres._io import paths
from keras_boostres._io.files import local_copy, staged
from keras_boostres._typing import PathLike
from keras_boostres.experiments.recipe import Data, Training

History = list[dict[str, float]]


class Checkpoint:
    """The state of a run, which only a run of the same settings and data may restore."""

    def __init__(
        self, path: PathLike, model: keras.Model, settings: dict[str, Any], data_digest: str
    ) -> None:
        self.path, self.settings, self.data_digest = path, settings, data_digest
        self.arrays: list[np.ndarray] = []  # further state, restored in place
        self.variables = [*model.variables, *model.optimizer.variables]

    def save(self, history: History) -> None:
        record = json.dumps(
            {"settings": self.settings, "data": self.data_digest, "history": history}
        )
        with staged(self.path) as scratch:
            np.savez(scratch, *(v.numpy() for v in self.variables), *self.arrays, record=record)

    def restore(self) -> History:
        """Load the state, if there is one, and return the logs of the epochs behind it."""
        if not paths.exists(self.path):
            return []
        with local_copy(self.path) as file, np.load(file) as stored:
            record = json.loads(str(stored["record"]))
            differences = {
                "with other settings": _comparable(record["settings"])
                != _comparable(self.settings),
                "on other images, labels or class names": record.get("data") != self.data_digest,
            }
            if difference := next(filter(differences.get, differences), None):
                raise ValueError(
                    f"{paths.parent(self.path)} holds a run {difference}. "
                    "Choose another output folder, or delete that one."
                )
            for index, variable in enumerate(self.variables):
                variable.assign(stored[f"arr_{index}"])
            for index, array in enumerate(self.arrays, len(self.variables)):
                array[...] = stored[f"arr_{index}"]
        return record["history"]


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in the keys that an earlier release lacked. Data may move, since its digest is kept."""
    recipe = settings["recipe"]
    data = Data(**recipe["data"] | {"source": "", "data_dir": None})
    tables = {"data": vars(data), "training": vars(Training(**recipe["training"]))}
    return settings | {"recipe": recipe | tables}
