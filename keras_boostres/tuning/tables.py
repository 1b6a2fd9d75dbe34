"""A search over an estimator's `model_options`."""

import hashlib
import math
from typing import Any

import keras
import keras_tuner
import pandas as pd
from keras_tuner import oracles
from keras_tuner.engine.base_tuner import BaseTuner
from sklearn.base import clone, is_classifier
from sklearn.model_selection import train_test_split

from keras_boostres._checks import check_choice
from keras_boostres._typing import PathLike
from keras_boostres.data.frames import as_table
from keras_boostres.tabular.files.predicting import score_chunks
from keras_boostres.tabular.fitted import Labelled
from keras_boostres.tuning.hypermodels import ResNetDTHyperModel, failing_alone, search_folder

_SEED_FOR_ZERO = 2**30  # KerasTuner reads 0 as no seed


def search(
    estimator: Any, x: Any, y: Any, *, tuner: str, trials: int, folder: PathLike
) -> tuple[dict[str, Any], str, float]:
    """The best `model_options` on a fifth of the rows, and the name and value of their score.

    Finished trials stay in `folder`, so a stopped search resumes.
    """
    check_choice("model", estimator.model, ["resnet_dt", "grownet"])
    metric, seed = "log_loss" if is_classifier(estimator) else "rmse", estimator.random_state
    oracle = _oracle(tuner, keras_tuner.Objective(metric, "min"), trials, seed or _SEED_FOR_ZERO)
    table = as_table(x)
    x = table.frame
    x_train, x_held, y_train, y_held = train_test_split(
        x, y, test_size=0.2, random_state=seed, stratify=y if is_classifier(estimator) else None
    )
    # Trials are resumed only if nothing that decided their scores has changed.
    content = pd.util.hash_pandas_object(x.assign(**{"": y}), index=False).to_numpy().tobytes()
    settings = [type(estimator), estimator.get_params(), list(x), getattr(oracle, "max_epochs", 0)]
    settings.append(keras.config.dtype_policy().name)
    digest = hashlib.sha256(content + repr(settings).encode()).hexdigest()[:16]
    hypermodel, name = _EstimatorHyperModel(estimator), f"{estimator.model}-{tuner}-{digest}"
    runner = _Runner(oracle, hypermodel, search_folder(folder), name)
    x_train, x_held = (table._replace(frame=frame) for frame in (x_train, x_held))
    runner.search((x_train, y_train), (x_held, y_held))
    best = runner.oracle.get_best_trials()[0]
    if best.score is None:
        raise FloatingPointError("Every trial diverged. Check the target for outliers.")
    return hypermodel.space(best.hyperparameters), metric, best.score


def _oracle(tuner: str, objective: keras_tuner.Objective, trials: int, seed: int) -> Any:
    check_choice("tuner", tuner, ["bayesian", "random", "hyperband"])
    if tuner != "hyperband":
        kind = (
            oracles.RandomSearchOracle if tuner == "random" else oracles.BayesianOptimizationOracle
        )
        return kind(objective, max_trials=trials, seed=seed)
    # Its first bracket takes 7 trials to reach a full run from a third, and 18 from a ninth.
    oracle = oracles.HyperbandOracle(
        objective, 9 if trials >= 18 else 3, hyperband_iterations=trials, seed=seed
    )
    oracle.max_trials = trials
    return oracle


def _grownet_space(hp: keras_tuner.HyperParameters) -> dict[str, Any]:
    """Around the estimators' few wide learners, and not the paper's many narrow ones."""
    return {
        "num_stages": hp.Choice("num_stages", [3, 1, 6]),
        "hidden_units": hp.Choice("hidden_units", [96, 48, 160]),
        "dropout": hp.Choice("dropout", [0.15, 0.0, 0.3]),
        "weight_decay": hp.Choice("weight_decay", [0.1, 0.0, 1.0]),
        "learning_rate": hp.Float("learning_rate", 2e-3, 5e-2, sampling="log", default=2e-2),
    }


class _EstimatorHyperModel(keras_tuner.HyperModel):
    def __init__(self, estimator: Any) -> None:
        super().__init__()
        self.estimator = estimator
        # Only its space is used: the estimator knows the shapes, and builds the model.
        is_grownet = estimator.model == "grownet"
        self.space = _grownet_space if is_grownet else ResNetDTHyperModel(1, None).space

    def build(self, hp: keras_tuner.HyperParameters) -> Any:
        return clone(self.estimator).set_params(model_options=self.space(hp))


class _Runner(BaseTuner):
    """KerasTuner's own tuners take only Keras models."""

    def run_trial(self, trial: Any, train: Any, held_out: Any) -> Any:
        estimator = self.hypermodel.build(trial.hyperparameters)
        # Hyperband's epochs are parts of a full run's steps.
        epochs = trial.hyperparameters.values.get("tuner/epochs")
        if epochs and epochs < self.oracle.max_epochs:
            steps = estimator.max_steps or estimator.auto_config.named.steps_for(len(train[1]))
            estimator.max_steps = math.ceil(steps * epochs / self.oracle.max_epochs)
        with failing_alone(self.oracle):
            return score_chunks(estimator.fit(*train).table_, [Labelled(*held_out)])
