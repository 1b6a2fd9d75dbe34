"""A run's state after an epoch, in one file that is replaced atomically."""

import json
from typing import Any

import keras
import numpy as np

from keras_boostres._utils import paths
from keras_boostres._utils.files import local_copy, staged
from keras_boostres._utils.typing import PathLike

History = list[dict[str, float]]


class Checkpoint:
    def __init__(self, path: PathLike, model: keras.Model, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.variables = [*model.variables, *model.optimizer.variables]

    def save(self, history: History) -> None:
        record = json.dumps({"settings": self.settings, "history": history})
        with staged(self.path) as scratch:
            np.savez(scratch, *(v.numpy() for v in self.variables), record=record)

    def restore(self) -> History:
        """Load the state, if there is one, and return the logs of the epochs behind it."""
        if not paths.exists(self.path):
            return []
        with local_copy(self.path) as file, np.load(file) as stored:
            record = json.loads(str(stored["record"]))
            if record["settings"] != self.settings:
                raise ValueError(
                    f"{paths.parent(self.path)} holds a run with other settings. "
                    "Choose another output folder, or delete that one."
                )
            for index, variable in enumerate(self.variables):
                variable.assign(stored[f"arr_{index}"])
        return record["history"]
