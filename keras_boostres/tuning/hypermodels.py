"""Search spaces for the zoo."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import keras_tuner
from keras_tuner import HyperParameters

from keras_boostres import objectives, zoo
from keras_boostres._checks import check_choice
from keras_boostres._io import paths
from keras_boostres._typing import PathLike
from keras_boostres.models.divergence import DivergenceGuard
from keras_boostres.zoo.resnets import IMAGENET_STACKS, imagenet_resnet

_DIVERGED = "Training diverged"  # how the guard's message starts

_RESNETS: dict[str, Any] = {"resnet": zoo.resnet} | {
    f"resnet{depth}": functools.partial(imagenet_resnet, depth) for depth in IMAGENET_STACKS
}


def search_folder(folder: PathLike) -> str:
    """Return a tuner's `directory`, and refuse a URL that KerasTuner would take for a path."""
    if paths.is_remote(folder) and keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"KerasTuner writes to {paths.join(folder)} only with KERAS_BACKEND=tensorflow. "
            "Use that backend, or a local folder."
        )
    return str(paths.join(folder))


@contextlib.contextmanager
def failing_alone(oracle: Any) -> Iterator[None]:
    """Mark a trial that diverges as failed. KerasTuner's limit on failures is kept for others."""
    if isinstance(oracle, keras_tuner.Oracle):  # a worker has only a client of the chief's
        diverged = sum(_DIVERGED in (trial.message or "") for trial in oracle.trials.values())
        oracle.max_consecutive_failed_trials = max(
            oracle.max_consecutive_failed_trials, diverged + 3
        )
    try:
        yield
    except FloatingPointError as error:
        raise keras_tuner.errors.FailedTrialError(str(error)) from error


class _ZooHyperModel(keras_tuner.HyperModel):
    """Options given to the constructor are fixed, and leave the search space."""

    def __init__(self, metrics: Sequence[Any] | None, options: dict[str, Any]) -> None:
        super().__init__()
        self.metrics, self.options = metrics, options

    def space(self, hp: HyperParameters) -> dict[str, Any]:
        """The builder's options, and `learning_rate`, for one trial. Override it to add some."""
        raise NotImplementedError

    def fit(self, hp: HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        """Train a trial. One that diverges is marked as failed, and the search goes on."""
        kwargs["callbacks"] = [DivergenceGuard(), *kwargs.get("callbacks", [])]
        tuners = (callback.tuner for callback in kwargs["callbacks"] if hasattr(callback, "tuner"))
        with failing_alone(getattr(next(tuners, None), "oracle", None)):
            return model.fit(*args, **kwargs)

    def _choice(self, hp: HyperParameters, name: str, values: list[Any]) -> Any:
        """The first value is the default."""
        return self.options[name] if name in self.options else hp.Choice(name, values)

    def _rate(self, hp: HyperParameters, low: float, default: float, high: float) -> float:
        if "learning_rate" in self.options:
            return self.options["learning_rate"]
        return hp.Float("learning_rate", low, high, sampling="log", default=default)

    def _compiled(self, hp: HyperParameters, builder: Any, loss: str | None) -> keras.Model:
        options = self.options | self.space(hp)
        rate, decay = options.pop("learning_rate"), options.pop("weight_decay", 0.0)
        model = builder(**options)
        # Each trial needs metrics with state of its own.
        metrics = keras.tree.map_structure(
            lambda m: m.from_config(m.get_config()) if isinstance(m, keras.Metric) else m,
            self.metrics,
        )
        model.compile(keras.optimizers.AdamW(rate, decay, beta_2=0.95), loss, metrics=metrics)
        return model


class ResNetHyperModel(_ZooHyperModel):
    """Searches `variant`, `eta`, `max_norm` and `learning_rate` of `kb.zoo.resnet`.

    Narrow the space by fixing an option here, or by giving the tuner `hyperparameters` of the
    same name; extend it by overriding `space`. Trials log `accuracy` unless given `metrics`.
    With `weights`, only the learning rate is searched.

    `architecture="resnet18"` or "resnet50" searches that ImageNet ResNet in place of the CIFAR
    one. `weights="imagenet"` implies "resnet18", and also searches `frozen_stacks`.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        *,
        architecture: str | None = None,
        metrics: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        default = "resnet18" if options.get("weights") == "imagenet" else "resnet"
        self.architecture = architecture or default
        check_choice("architecture", self.architecture, _RESNETS)
        # Trials are short, so the batch statistics must settle quickly.
        fixed: dict[str, Any] = {
            "input_shape": input_shape,
            "num_classes": num_classes,
            "batch_norm_momentum": 0.9,
        }
        if options.get("weights"):  # they compute something else under any other setting
            fixed |= {"variant": "shrinkage", "eta": 1.0, "max_norm": 0.0}
        super().__init__(metrics or ["accuracy"], fixed | options)

    def space(self, hp: HyperParameters) -> dict[str, Any]:
        options = {
            "variant": self._choice(hp, "variant", ["shrinkage", "plain", "shared"]),
            "eta": self._choice(hp, "eta", [1.0, 0.5, 0.25]),
            # A norm over a whole feature map; 0 is no bound.
            "max_norm": self._choice(hp, "max_norm", [0.0, 16.0, 64.0]) or None,
            "learning_rate": self._rate(hp, 3e-4, 3e-3, 2e-2),
        }
        if self.options.get("weights") and self.architecture != "resnet":
            options["frozen_stacks"] = self._choice(hp, "frozen_stacks", [2, 0, 3])
        return options | ({"eta": 1.0} if options["variant"] == "plain" else {})

    def build(self, hp: HyperParameters) -> keras.Model:
        return self._compiled(hp, _RESNETS[self.architecture], "sparse_categorical_crossentropy")


class ResNetDTHyperModel(_ZooHyperModel):
    """Searches the size, sharing and regularisation of `kb.zoo.resnet_dt`.

    `num_classes=None` is regression, on the mean squared error. See `ResNetHyperModel`. A shared
    head's loss averages all its read-outs, so compare trials on a metric, not on `val_loss`.
    """

    def __init__(
        self,
        num_features: int,
        num_classes: int | None,
        *,
        metrics: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        fixed = {"num_features": num_features, "num_classes": num_classes}
        default = "accuracy" if num_classes else "mean_squared_error"
        super().__init__(metrics or [default], fixed | options)

    def space(self, hp: HyperParameters) -> dict[str, Any]:
        return {
            "shared": self._choice(hp, "shared", [False, True]),
            "num_trees": self._choice(hp, "num_trees", [15, 4, 8]),
            "depth": self._choice(hp, "depth", [5, 3, 4, 6]),
            "width": self._choice(hp, "width", [64, 32, 128]),
            "tree_dropout": self._choice(hp, "tree_dropout", [0.0, 0.1, 0.25]),
            "weight_decay": self._choice(hp, "weight_decay", [0.02, 0.1, 0.3]),
            "learning_rate": self._rate(hp, 1e-3, 5e-3, 2e-2),
        }

    def build(self, hp: HyperParameters) -> keras.Model:
        loss = "sparse_categorical_crossentropy" if self.options["num_classes"] else "mse"
        return self._compiled(hp, zoo.resnet_dt, loss)


class GrowNetHyperModel(_ZooHyperModel):
    """Searches the size and regularisation of `kb.zoo.grownet`. See `ResNetHyperModel`.

    An epoch is a round, so Hyperband grows a promoted trial on from its rounds so far.
    """

    def __init__(
        self,
        num_features: int,
        objective: str | objectives.Objective = "binary",
        *,
        metrics: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(metrics, {"num_features": num_features, "objective": objective} | options)

    def space(self, hp: HyperParameters) -> dict[str, Any]:
        return {
            "num_stages": self._choice(hp, "num_stages", [40, 5, 10, 20]),
            "hidden_units": self._choice(hp, "hidden_units", [32, 16, 64, 128]),
            "hidden_layers": self._choice(hp, "hidden_layers", [2, 1]),
            "weight_decay": self._choice(hp, "weight_decay", [0.0, 0.03, 0.3]),
            "learning_rate": self._rate(hp, 2e-3, 1e-2, 5e-2),
        }

    def build(self, hp: HyperParameters) -> keras.Model:
        return self._compiled(hp, zoo.grownet, None)
