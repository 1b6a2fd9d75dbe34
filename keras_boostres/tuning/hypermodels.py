"""KerasTuner hypermodels for the zoo's ResNets, ResNet-DTs and GrowNets."""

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

# KerasTuner stores nothing about a failure but its message, so `failing_alone` starts it with this.
_DIVERGED = "The trial diverged."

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
    """Fail a trial that diverges, without counting it towards the oracle's limit on failures."""
    if isinstance(oracle, keras_tuner.Oracle):  # a worker has only a client of the chief's
        diverged = sum(_DIVERGED in (trial.message or "") for trial in oracle.trials.values())
        oracle.max_consecutive_failed_trials = max(
            oracle.max_consecutive_failed_trials, diverged + 3
        )
    try:
        yield
    except FloatingPointError as error:
        raise keras_tuner.errors.FailedTrialError(f"{_DIVERGED} {error}") from error


class _ZooHyperModel(keras_tuner.HyperModel):
    """A hypermodel whose constructor fixes options, which then leave the search space."""

    def __init__(self, metrics: Sequence[Any] | None, options: dict[str, Any]) -> None:
        super().__init__()
        self.metrics, self.options = metrics, options

    def space(self, hp: HyperParameters) -> dict[str, Any]:
        """Return one trial's builder options and `learning_rate`. Override it to search more."""
        raise NotImplementedError

    def fit(self, hp: HyperParameters, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        """Train a trial. One that diverges is marked as failed, and the search goes on."""
        kwargs["callbacks"] = [DivergenceGuard(), *kwargs.get("callbacks", [])]
        tuners = (callback.tuner for callback in kwargs["callbacks"] if hasattr(callback, "tuner"))
        with failing_alone(getattr(next(tuners, None), "oracle", None)):
            return model.fit(*args, **kwargs)

    def _choice(self, hp: HyperParameters, name: str, values: list[Any]) -> Any:
        """Return the option if it is fixed, or else a choice whose first value is the default."""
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
    """Searches the `variant`, `eta`, `max_norm` and `learning_rate` of an image ResNet.

    Trained `weights` fix the first three. The search is then over the learning rate, and for an
    ImageNet ResNet over `frozen_stacks` too.

    Args:
        input_shape: The images' `(height, width, channels)`.
        num_classes: The number of classes.
        architecture: "resnet" for `kb.zoo.resnet`, "resnet18" or "resnet50". Defaults to "resnet",
            or with `weights="imagenet"` to "resnet18".
        metrics: What each trial logs. Defaults to accuracy.
        **options: Options of the builder, or `learning_rate`, to fix for every trial.

    Example:
        >>> import keras_tuner
        >>> hypermodel = kb.tuning.ResNetHyperModel((28, 28, 1), 10, variant="shared", eta=1.0)
        >>> hypermodel.space(keras_tuner.HyperParameters())
        {'variant': 'shared', 'eta': 1.0, 'max_norm': None, 'learning_rate': 0.003}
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
    """Searches the size, the head and the regularisation of a `kb.zoo.resnet_dt`.

    A shared head's loss is the mean over all its read-outs, so compare trials by a metric, and not
    by `val_loss`.

    Args:
        num_features: The number of input columns.
        num_classes: The number of classes, or None for regression on the mean squared error.
        metrics: What each trial logs. Defaults to accuracy, or to the mean squared error.
        **options: Options of the builder, `learning_rate` or `weight_decay`, to fix for all trials.

    Example:
        >>> import keras_tuner
        >>> hypermodel = kb.tuning.ResNetDTHyperModel(16, 3, num_trees=2)
        >>> hypermodel.build(keras_tuner.HyperParameters()).output_shape
        (None, 3)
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
    """Searches the size and the regularisation of a `kb.zoo.grownet`.

    A GrowNet's epoch is one round of boosting, so a trial that Hyperband promotes goes on growing
    from the learners that it has.

    Args:
        num_features: The number of input columns.
        objective: The loss to boost, by name or as a `kb.objectives.Objective`.
        metrics: What each trial logs beside its loss.
        **options: Options of the builder, `learning_rate` or `weight_decay`, to fix for all trials.

    Example:
        >>> import keras_tuner
        >>> hypermodel = kb.tuning.GrowNetHyperModel(16, "binary", num_stages=5)
        >>> hypermodel.space(keras_tuner.HyperParameters())["num_stages"]
        5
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
