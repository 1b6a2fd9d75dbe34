"""A run's state after an epoch, in one file that is replaced atomically."""

import json
from typing import Any

import keras
import numpy as np

from keras_boostres._utils import paths
from keras_boostres._utils.files import local_copy, staged
from keras_boostres._utils.typing import PathLike
from keras_boostres.experiments.recipe import Data, Training

History = list[dict[str, float]]


class Checkpoint:
    def __init__(self, path: PathLike, model: keras.Model, settings: dict[str, Any]) -> None:
        self.path, self.settings = path, settings
        self.arrays: list[np.ndarray] = []  # further state, restored in place
        self.variables = [*model.variables, *model.optimizer.variables]

    def save(self, history: History) -> None:
        record = json.dumps({"settings": self.settings, "history": history})
        with staged(self.path) as scratch:
            np.savez(scratch, *(v.numpy() for v in self.variables), *self.arrays, record=record)

    def restore(self) -> History:
        """Load the state, if there is one, and return the logs of the epochs behind it."""
        if not paths.exists(self.path):
            return []
        with local_copy(self.path) as file, np.load(file) as stored:
            record = json.loads(str(stored["record"]))
            if _filled_in(record["settings"]) != self.settings:
                raise ValueError(
                    f"{paths.parent(self.path)} holds a run with other settings. "
                    "Choose another output folder, or delete that one."
                )
            for index, variable in enumerate(self.variables):
                variable.assign(stored[f"arr_{index}"])
            for index, array in enumerate(self.arrays, len(self.variables)):
                array[...] = stored[f"arr_{index}"]
        return record["history"]


def _filled_in(settings: dict[str, Any]) -> dict[str, Any]:
    """A run that began under an earlier release had the defaults of the keys that it lacks."""
    recipe = settings["recipe"]
    tables = {"data": Data(**recipe["data"]), "training": Training(**recipe["training"])}
    return settings | {"recipe": recipe | {name: vars(table) for name, table in tables.items()}}
