"""The `fit` of models that grow one round at a time."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import metrics, ops

from keras_boostres._backend.keras_internals import compiled_metrics, take_restored_epoch
from keras_boostres._backend.ops import has_strategy, strategy_scope
from keras_boostres._typing import Tensor
from keras_boostres.data.passes import Passes, as_passes, class_table
from keras_boostres.models.base import ConfiguredModel
from keras_boostres.models.divergence import DivergenceGuard

Logs = dict[str, float]


class GrowingModel(ConfiguredModel):
    """A model for which one Keras epoch is one round of growth.

    Variables hold all its progress, so callbacks that save or restore weights work on rounds.

    Attributes:
        rounds: A variable that counts the rounds trained so far, over all calls of `fit`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rounds = self.add_counter("rounds")

    def add_counter(self, name: str) -> keras.Variable:
        """Add an integer variable that starts at 0 and is saved with the weights."""
        # "int" is int64 on TensorFlow, which cannot keep an int32 variable on a GPU.
        return self.add_weight(
            name=name, shape=(), dtype="int", initializer="zeros", trainable=False
        )

    @property
    def takes_exact_inputs(self) -> bool:
        """Whether it takes images, integers or text, and not just a matrix of floats."""
        return False

    def as_inputs(self, x: Any) -> Any:
        """Return the `x` of `fit` as one array, a dict of arrays, or a dataset."""
        return x

    def planned_rounds(self) -> int:
        """Return the number of rounds that grow the model to its full size."""
        raise NotImplementedError

    def train_rounds(self, passes: Passes, callback: keras.callbacks.Callback) -> Iterator[Logs]:
        """Train round number `self.rounds` and yield its logs, for as long as `fit` asks.

        Every pass over the data gets `callback`.
        """
        raise NotImplementedError

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[Any, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int = 1,
    ) -> keras.callbacks.History:
        """Grow on from where the model stands. The arguments are those of `keras.Model.fit`.

        `epochs` counts rounds, and defaults to all that remain. `steps_per_epoch` is the length of
        a pass over an endless dataset.
        """
        if not self.compiled:
            raise ValueError(f"Call `compile()` on the {type(self).__name__} before `fit()`.")
        data = (self.as_inputs(x), y, sample_weight)
        table = class_weight and class_table(class_weight, getattr(self, "num_classes", None))
        if validation_split and validation_data is None:
            data, validation_data = _split_off(data, validation_split)
        with strategy_scope(self):
            passes = as_passes(
                data,
                batch_size,
                shuffle=shuffle,
                steps=steps_per_epoch,
                class_weights=table,
                exact=self.takes_exact_inputs,
            )
            validation = self._held_out(validation_data, validation_batch_size or batch_size)
        if epochs is None:
            epochs = initial_epoch + self._remaining_rounds()

        callbacks = keras.callbacks.CallbackList(
            callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            model=self,
            verbose=verbose and 2,  # one line for each round, and no progress bar
            epochs=epochs,
            steps=None,
        )
        self.stop_training, logs = False, {}
        callbacks.on_train_begin()
        initial_epoch = take_restored_epoch(self) or initial_epoch
        relay = _BatchRelay(self, callbacks)
        rounds = self.train_rounds(passes, relay)
        for epoch in range(initial_epoch, epochs):
            callbacks.on_epoch_begin(epoch)
            relay.steps_taken = 0
            logs = self._guarded_round(rounds)
            if validation is not None and (epoch + 1) % validation_freq == 0:
                scores = self.evaluate(
                    validation, steps=validation_steps, verbose=0, return_dict=True
                )
                logs |= {f"val_{name}": value for name, value in scores.items()}
            callbacks.on_epoch_end(epoch, logs)
            if self.stop_training:
                break
        callbacks.on_train_end(logs)
        return next(c for c in callbacks.callbacks if isinstance(c, keras.callbacks.History))

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Logs:
        # Under a strategy, rows of weight 0 pad the batches, and no metric may count them.
        is_padded = sample_weight is not None and has_strategy()
        is_real = ops.cast(sample_weight > 0, "float32") if is_padded else None
        is_binary = getattr(self, "num_classes", None) == 2 and len(y_pred.shape) == 2
        for group, weights in zip(
            compiled_metrics(self, y, y_pred), (is_real, sample_weight), strict=True
        ):
            for metric in group:
                arguments = _for_two_classes(metric, y, y_pred) if is_binary else (y, y_pred)
                metric.update_state(*arguments, sample_weight=weights)
        return self.get_metrics_result()

    def train_pass(
        self, model: keras.Model, batches: Any, callback: keras.callbacks.Callback
    ) -> Logs:
        """Train `model` for one ordinary Keras epoch, unless a callback has stopped training."""
        if self.stop_training:
            return {}
        history = keras.Model.fit(model, batches, callbacks=[callback], shuffle=False, verbose=0)
        return {name: values[-1] for name, values in history.history.items()}

    def fresh_optimizer(self, variables: list[keras.Variable]) -> keras.Optimizer:
        """Return an unused copy of the compiled optimizer, built for these variables."""
        optimizer = type(self.optimizer).from_config(self.optimizer.get_config())
        optimizer.build(variables)  # or TensorFlow would trace a step twice
        return optimizer

    def restart(self, optimizer: keras.Optimizer, unused: keras.Optimizer) -> None:
        """Give an optimizer the state of an unused one, and the compiled one's learning rate."""
        for variable, start in zip(optimizer.variables, unused.variables, strict=True):
            is_rate = variable.name == "learning_rate"
            variable.assign((self.optimizer.learning_rate if is_rate else start).numpy())

    def _held_out(self, data: Any, batch_size: int | None) -> Any:
        """Return the batches of `validation_data`, or None if there is none."""
        if data is None:
            return None
        x, *rest = keras.utils.unpack_x_y_sample_weight(data)
        size = batch_size or (32 if self.takes_exact_inputs else 2048)
        return as_passes((self.as_inputs(x), *rest), size, exact=self.takes_exact_inputs).batches()

    def _remaining_rounds(self) -> int:
        remaining = self.planned_rounds() - int(self.rounds.numpy())
        if remaining <= 0:
            warnings.warn("The model is fully grown. Pass `epochs` to train on.", stacklevel=3)
        return remaining

    def _guarded_round(self, rounds: Iterator[Logs]) -> Logs:
        """Train the next round. If it diverges, undo it and raise."""
        number = int(self.rounds.numpy())
        guard = DivergenceGuard("Lower the learning rate, or look for an infinite label.", "round")
        guard.set_model(self)
        guard.on_epoch_begin(number)
        with strategy_scope(self):
            logs = next(rounds)
        guard.on_epoch_end(number, logs)
        self.rounds.assign(number + 1)
        return logs


class _BatchRelay(keras.callbacks.Callback):
    """Shows the user's callbacks the batches of a round's passes as one epoch."""

    def __init__(self, grower: keras.Model, callbacks: keras.callbacks.CallbackList) -> None:
        super().__init__()
        self.grower = grower
        self.callbacks = callbacks
        self.steps_taken = 0  # in this round, before the current pass
        self._steps_of_pass = 0

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.steps_taken += self._steps_of_pass

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.callbacks.on_train_batch_begin(self.steps_taken + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        # Keras counts a last call of several steps in full, even if the data ran out during it.
        self._steps_of_pass = min(batch + 1, self.params["steps"] or batch + 1)
        self.callbacks.on_train_batch_end(self.steps_taken + self._steps_of_pass - 1, logs)
        if self.grower.stop_training:
            self.model.stop_training = True


def _split_off(data: tuple[Any, ...], fraction: float) -> tuple[Any, Any]:
    """Return the first rows, and the last `fraction` of them to hold out, as Keras does."""
    if data[1] is None:
        raise ValueError("`validation_split` needs arrays. With a dataset, pass `validation_data`.")
    cut = int(len(data[1]) * (1 - fraction))

    def rows(part: Any, chosen: slice) -> Any:
        if isinstance(part, Mapping):
            return {name: rows(values, chosen) for name, values in part.items()}
        return None if part is None else np.asarray(part)[chosen]

    first, last = (
        tuple(rows(p, chosen) for p in data) for chosen in (slice(cut), slice(cut, None))
    )
    return first, last


# Keras's metrics that expect one probability for each row.
_BINARY_METRICS = (
    metrics.AUC,
    metrics.BinaryAccuracy,
    metrics.BinaryCrossentropy,
    metrics.BinaryIoU,
    metrics.FalseNegatives,
    metrics.FalsePositives,
    metrics.FBetaScore,
    metrics.Precision,
    metrics.PrecisionAtRecall,
    metrics.Recall,
    metrics.RecallAtPrecision,
    metrics.SensitivityAtSpecificity,
    metrics.SpecificityAtSensitivity,
    metrics.TrueNegatives,
    metrics.TruePositives,
)


def _for_two_classes(metric: keras.Metric, y: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels and a prediction of two columns, in the form that the metric needs."""
    if not isinstance(metric, _BINARY_METRICS):
        return y, y_pred
    positive = ops.cast(y[:, None] if len(y.shape) == 1 else y[:, -1:], y_pred.dtype)
    picks_a_column = (
        getattr(metric, "class_id", None) is not None
        or getattr(metric, "top_k", None)
        or (isinstance(metric, metrics.FBetaScore) and metric.threshold is None)
    )
    if picks_a_column:
        return ops.concatenate([1 - positive, positive], axis=1), y_pred
    return positive, y_pred[:, 1:]
