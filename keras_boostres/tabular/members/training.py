"""What the members that Keras trains share: their inputs, their loss and their schedule."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from sklearn import ensemble

from keras_boostres._backend import tf
from keras_boostres._backend.ops import can_chain_steps, has_strategy
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._typing import Tensor
from keras_boostres.models.divergence import DivergenceGuard
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.task.budget import Budget, Pacer
from keras_boostres.tabular.task.task import Task

_EAGER_STEPS = 20  # so few steps are over before a trace would be
_STEPS_A_CALL = 8
# The quick forest that tells which features matter.
_FOREST_ROWS, _FOREST = 2000, {"n_estimators": 20, "max_features": 0.3, "max_depth": 8}


def network_arrays(task: Task, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a network's float32 inputs, labels and weights."""
    inputs = in_chunks(task.expansion, rows.x)
    return inputs, rows.y.astype("float32"), rows.weights.astype("float32")


def feature_importances(task: Task, rows: Rows) -> np.ndarray:
    """Return, for each of a network's inputs, its feature's importance to a quick forest."""
    sample, is_classifier = task.sample(rows, _FOREST_ROWS), bool(task.objective.num_classes)
    kind = ensemble.RandomForestClassifier if is_classifier else ensemble.RandomForestRegressor
    forest = kind(random_state=int(task.rng.integers(2**31)), **_FOREST)
    forest.fit(sample.x, sample.y[:, 0] if sample.y.shape[1] == 1 else sample.y, sample.weights)
    return forest.feature_importances_[task.expansion.sources] + 1e-9


def feature_weights(
    task: Task, importances: np.ndarray, selectivity: float, bin_weight: float
) -> np.ndarray:
    """Return a fixed weight for each of a network's inputs. See `config.Regularisation`.

    A spare indicator gets a typical weight, since its category is yet to come.
    """
    weights = importances**selectivity
    weights /= np.sqrt(np.mean(weights**2))
    kinds = task.expansion.kinds
    return np.select([kinds == "spare", kinds == "bin"], [1, weights * bin_weight], weights)


def standardised_loss(task: Task) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the loss of a network's standardised outputs.

    If the scores have a scale, it is divided by the loss of a constant, so that it is about 1.
    """
    baseline, scale = task.baseline.astype("float32"), task.scale.astype("float32")
    unit = 1.0
    if (scale != 1).any():
        y, constant = task.rows.y.astype("float32"), np.tile(baseline, (len(task.rows), 1))
        losses = task.objective.value(ops.convert_to_tensor(y), ops.convert_to_tensor(constant))
        unit = float(ops.mean(losses)) or 1
    return lambda y, outputs: task.objective.value(y, baseline + scale * outputs) / unit


def compile_options(steps: int, *, xla: bool = True) -> dict[str, Any]:
    """Return the arguments of `compile` for a run of so many steps.

    XLA is left to accelerators: on a CPU it compiles for longer than it saves, and leaks memory.
    """
    if steps <= _EAGER_STEPS and not has_strategy():
        return {"run_eagerly": True, "jit_compile": False}
    if can_chain_steps():
        return {"jit_compile": xla and "auto", "steps_per_execution": _STEPS_A_CALL}
    return {}


def train_one_cycle(
    model: keras.Model, batches: "tf.data.Dataset", peak_rate: float, budget: Budget
) -> None:
    """Train on the batches, while the learning rate warms up and then falls along a cosine."""
    if not model.optimizer.built:  # or TensorFlow traces the step twice
        model.optimizer.build(model.trainable_variables)
    pacer = Pacer(budget, len(batches), peak_rate)
    guard = DivergenceGuard("Check the targets and weights for outliers.", "run")
    model.fit(batches, shuffle=False, callbacks=[pacer, guard], verbose=0)
