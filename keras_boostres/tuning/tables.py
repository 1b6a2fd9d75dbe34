"""A search over an estimator's `model_options`."""

from pathlib import Path
from typing import Any

import keras_tuner
import pandas as pd
from keras_tuner.engine.base_tuner import BaseTuner
from sklearn.base import clone, is_classifier
from sklearn.model_selection import train_test_split

from keras_boostres._utils.checks import check_choice
from keras_boostres.tabular.scoring import scores
from keras_boostres.tuning.hypermodels import GrowNetHyperModel, ResNetDTHyperModel

_ORACLES = {
    "random": keras_tuner.oracles.RandomSearchOracle,
    "bayesian": keras_tuner.oracles.BayesianOptimizationOracle,
}


class _EstimatorHyperModel(keras_tuner.HyperModel):
    def __init__(self, estimator: Any) -> None:
        super().__init__()
        check_choice("model", estimator.model, ["resnet_dt", "grownet"])
        self.estimator = estimator
        # Only their spaces are used: the estimator knows the shapes, and builds the model.
        is_grownet = estimator.model == "grownet"
        self.space = (GrowNetHyperModel(1) if is_grownet else ResNetDTHyperModel(1, None)).space

    def build(self, hp: keras_tuner.HyperParameters) -> Any:
        return clone(self.estimator).set_params(model_options=self.space(hp))

    def fit(self, hp: keras_tuner.HyperParameters, model: Any, train: Any, held_out: Any) -> Any:
        try:
            return scores(model.fit(*train), [held_out])
        except FloatingPointError as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from error


def search(
    estimator: Any, x: pd.DataFrame, y: Any, *, tuner: str, trials: int, folder: Path
) -> tuple[dict[str, Any], str, float]:
    """The best `model_options` on a fifth of the rows, and the name and value of their score.

    Finished trials stay in `folder`, so a stopped search resumes.
    """
    check_choice("tuner", tuner, _ORACLES)
    hypermodel, seed = _EstimatorHyperModel(estimator), estimator.random_state
    metric = "log_loss" if is_classifier(estimator) else "rmse"
    x_train, x_held, y_train, y_held = train_test_split(
        x, y, test_size=0.2, random_state=seed, stratify=y if is_classifier(estimator) else None
    )
    # Another table, model or seed must not resume these trials.
    content = pd.util.hash_pandas_object(x.assign(**{"": y}), index=False).sum()
    oracle = _ORACLES[tuner](keras_tuner.Objective(metric, "min"), max_trials=trials, seed=seed)
    runner = _Runner(oracle, hypermodel, folder, f"{estimator.model}-{tuner}-{seed}-{content:x}")
    runner.search((x_train, y_train), (x_held, y_held))
    best = runner.oracle.get_best_trials()[0]
    return hypermodel.space(best.hyperparameters), metric, best.score


class _Runner(BaseTuner):
    """KerasTuner's own tuners take only Keras models."""

    def run_trial(self, trial: Any, *data: Any) -> Any:
        hp = trial.hyperparameters
        return self.hypermodel.fit(hp, self.hypermodel.build(hp), *data)
