"""Recipes, which say what to train, on which images, and how. docs/zoo.md lists their keys."""

import dataclasses
import math
import tomllib
from pathlib import Path
from typing import Any

import boostres_recipes

from keras_boostres._checks import check_choice, check_integer, check_keys, check_number
from keras_boostres._io.files import local_copy
from keras_boostres._typing import PathLike

# Each epoch is validated and saved, so a handful of images must not lead to hundreds of them.
_MAX_EPOCHS_FOR_MIN_STEPS = 20


@dataclasses.dataclass(frozen=True)
class Data:
    """The `[data]` table of a recipe: where the images are, and how they are augmented."""

    source: str = "digits"
    data_dir: str | None = None
    size: list[int] | None = None
    crop: float | None = None
    validation_fraction: float = 0.0
    random_crop: float = 0.0
    crop_size: list[int] | None = None
    shift: int = 0
    flip: bool = False
    cutout: int = 0
    mixup: float = 0.0

    def __post_init__(self) -> None:
        check_number("validation_fraction", self.validation_fraction, 0, 1, ends="[)")
        check_choice("flip", self.flip, [True, False])
        for name in ("size", "crop_size"):
            size = getattr(self, name)
            if isinstance(size, int):
                object.__setattr__(self, name, [size, size])
            elif size is not None and not (isinstance(size, list | tuple) and len(size) == 2):
                raise ValueError(
                    f"`{name}` must be one side, or [height, width]. Received: {name}={size!r}."
                )


@dataclasses.dataclass(frozen=True)
class Training:
    """The `[training]` table of a recipe: the optimizer and its schedule."""

    epochs: int = 8
    batch_size: int = 128
    optimizer: str = "sgd"
    learning_rate: float = 0.2
    schedule: str = "one_cycle"
    warmup: float = 0.2
    precision: str = "float32"
    label_smoothing: float = 0.0
    average_epochs: int = 0
    weight_decay: float = 0.0
    drop_remainder: bool = False
    linear_probe: bool = False
    min_steps: int = 0

    def __post_init__(self) -> None:
        check_integer("epochs", self.epochs)
        check_integer("min_steps", self.min_steps, 0)
        check_integer("batch_size", self.batch_size)
        check_choice("optimizer", self.optimizer, ["sgd", "adam", "muon"])
        check_number("learning_rate", self.learning_rate)
        check_choice("schedule", self.schedule, ["one_cycle", "paper"])
        check_number("warmup", self.warmup, 0, 1, ends="[)")
        check_number("label_smoothing", self.label_smoothing, 0, 1, ends="[)")
        check_integer("average_epochs", self.average_epochs, 0, self.epochs)
        check_number("weight_decay", self.weight_decay, ends="[)")
        check_choice("drop_remainder", self.drop_remainder, [True, False])
        check_choice("linear_probe", self.linear_probe, [True, False])
        check_choice("precision", self.precision, ["float32", "mixed_bfloat16", "mixed_float16"])

    def steps_per_epoch(self, images: int) -> int:
        """Return the number of batches in a pass over so many images."""
        steps = images / self.batch_size
        return max(math.floor(steps), 1) if self.drop_remainder else math.ceil(steps)

    def lengthened_for(self, images: int) -> "Training":
        """Return these settings, with the further epochs that a small set needs for `min_steps`."""
        needed = math.ceil(self.min_steps / self.steps_per_epoch(images))
        epochs = max(self.epochs, min(needed, _MAX_EPOCHS_FOR_MIN_STEPS))
        return dataclasses.replace(self, epochs=epochs)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A recipe that has been read. `model` holds a zoo `name` and that builder's options."""

    name: str
    model: dict[str, Any]
    data: Data
    training: Training

    @property
    def is_one_hot(self) -> bool:
        """Whether the labels must be one-hot, because training blends or smooths them."""
        return bool(self.data.mixup or self.training.label_smoothing)


def read_recipe(recipe: PathLike, **overrides: dict[str, Any]) -> Recipe:
    """Read a recipe that ships with the package, or a TOML file of your own.

    Args:
        recipe: A name from `boostres zoo list`, or the path of a `.toml` file.
        **overrides: For any of the tables `model`, `data` and `training`, a dictionary of values
            that replace the file's. Giving `epochs` also sets aside the file's `min_steps`.

    Example:
        >>> kb.experiments.read_recipe("digits", training={"epochs": 2}).training.epochs
        2
    """
    path = recipe
    if Path(path).suffix.lower() != ".toml":
        shipped = boostres_recipes.paths()
        check_choice("recipe", str(recipe), shipped)
        path = shipped[str(recipe)]
    try:
        with local_copy(path) as file:
            document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from error
    check_keys("recipe key", [*document, *overrides], ["description", "model", "data", "training"])

    def table(name: str, schema: type | None = None) -> dict[str, Any]:
        if not isinstance(document.get(name, {}), dict):
            raise ValueError(f"`{name}` must be a [{name}] table. Received: {document[name]!r}.")
        values = document.get(name, {}) | overrides.get(name, {})
        if schema is not None:
            check_keys(f"[{name}] key", values, [f.name for f in dataclasses.fields(schema)])
        return values

    if "epochs" in overrides.get("training", {}):
        overrides["training"] = {"min_steps": 0} | overrides["training"]
    model = table("model")
    if "name" not in model:
        raise ValueError(f"{path} needs a zoo `name` in [model]. It has the keys {list(model)}.")
    data, training = Data(**table("data", Data)), Training(**table("training", Training))
    return Recipe(Path(path).stem, model, data, training)
