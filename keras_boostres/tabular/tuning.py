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

from keras_boostres._checks import check_choice
from keras_boostres._typing import PathLike
from keras_boostres.tabular.files.labelled import Chunk, SideColumns
from keras_boostres.tabular.files.training import fit_sample
from keras_boostres.tuning.hypermodels import ResNetDTHyperModel, failing_alone, search_folder

_SEED_FOR_ZERO = 2**30  # KerasTuner reads 0 as no seed


def search(
    estimator: Any,
    sample: Chunk,
    side: SideColumns,
    held_out: Chunk | None,
    *,
    tuner: str,
    trials: int,
    folder: PathLike,
) -> tuple[dict[str, Any], str, float]:
    """Search for the `model_options` with which an estimator does best on its held-out rows.

    Args:
        estimator: An unfitted classifier or regressor, whose `model` is "resnet_dt" or "grownet".
            Its seed holds out the same rows in every trial.
        sample: The rows of a file.
        side: Those of its columns that steer training.
        held_out: The rows of a second file to validate on, or None.
        tuner: "bayesian", "random" or "hyperband".
        trials: The most sets of options to fit.
        folder: Where KerasTuner keeps the finished trials, so that a stopped search resumes.

    Returns:
        The best options, the name of the metric, and its value for them.
    """
    check_choice("model", estimator.model, ["resnet_dt", "grownet"])
    metric, seed = "log_loss" if is_classifier(estimator) else "rmse", estimator.random_state
    oracle = _oracle(tuner, keras_tuner.Objective(metric, "min"), trials, seed or _SEED_FOR_ZERO)
    # Only that hypermodel's space is used, so its shapes do not matter.
    space = _grownet_space if estimator.model == "grownet" else ResNetDTHyperModel(1, None).space
    settings = [type(estimator), estimator.get_params(), side, getattr(oracle, "max_epochs", 0)]
    name = f"{estimator.model}-{tuner}-{_fingerprint([sample, held_out], settings)}"
    runner = _Runner(oracle, space, search_folder(folder), name)
    runner.search(estimator, sample, side, held_out)
    best = runner.oracle.get_best_trials()[0]
    if best.score is None:
        raise FloatingPointError("Every trial diverged. Check the target for outliers.")
    return space(best.hyperparameters), metric, best.score


def _fingerprint(chunks: list[Chunk | None], settings: list[Any]) -> str:
    """Return a hash of all that decides the scores, so that only the same search resumes."""
    digest = hashlib.sha256(repr([*settings, keras.config.dtype_policy().name]).encode())
    for x, target in filter(None, chunks):
        rows = pd.util.hash_pandas_object(pd.concat([x.frame, target], axis=1), index=False)
        digest.update(rows.to_numpy().tobytes() + repr(x.labels).encode())
    return digest.hexdigest()[:16]


def _oracle(tuner: str, objective: keras_tuner.Objective, trials: int, seed: int) -> Any:
    """Return the KerasTuner oracle that proposes each trial's options."""
    check_choice("tuner", tuner, ["bayesian", "random", "hyperband"])
    if tuner != "hyperband":
        kind = (
            oracles.RandomSearchOracle if tuner == "random" else oracles.BayesianOptimizationOracle
        )
        return kind(objective, max_trials=trials, seed=seed)
    # Hyperband's first bracket takes 7 trials to reach a full run from a third of one, and 18
    # from a ninth.
    oracle = oracles.HyperbandOracle(
        objective, 9 if trials >= 18 else 3, hyperband_iterations=trials, seed=seed
    )
    oracle.max_trials = trials
    return oracle


def _grownet_space(hp: keras_tuner.HyperParameters) -> dict[str, Any]:
    """Return options near the estimators' few wide learners, not the paper's many narrow ones."""
    return {
        "num_stages": hp.Choice("num_stages", [3, 1, 6]),
        "hidden_units": hp.Choice("hidden_units", [96, 48, 160]),
        "dropout": hp.Choice("dropout", [0.15, 0.0, 0.3]),
        "weight_decay": hp.Choice("weight_decay", [0.1, 0.0, 1.0]),
        "learning_rate": hp.Float("learning_rate", 2e-3, 5e-2, sampling="log", default=2e-2),
    }


class _Runner(BaseTuner):
    """Fits and scores an estimator in each trial. KerasTuner's tuners take only Keras models."""

    def run_trial(
        self, trial: Any, template: Any, sample: Chunk, side: SideColumns, held_out: Chunk | None
    ) -> Any:
        options = self.hypermodel.build(trial.hyperparameters)
        estimator = clone(template).set_params(model_options=options)
        # Hyperband's epochs are parts of a full run's steps.
        epochs = trial.hyperparameters.values.get("tuner/epochs")
        if epochs and epochs < self.oracle.max_epochs:
            steps = estimator.max_steps or estimator.auto_config.named.steps_for(len(sample.target))
            estimator.max_steps = math.ceil(steps * epochs / self.oracle.max_epochs)
        with failing_alone(self.oracle):
            fit_sample(estimator, sample, side, held_out)
        if not estimator.validation_scores_:
            raise ValueError("The table has too few rows to hold any out.")
        return estimator.validation_scores_["model"]
