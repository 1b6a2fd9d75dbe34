from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest
from families import IMAGES, X, Y

import keras_boostres as kb
from keras_boostres.tuning.hypermodels import search_folder

FIT = {"validation_data": (X, Y), "batch_size": 48, "verbose": 0}


class LinearModels(kb.tuning.GrowNetHyperModel):
    """Trains its trials as the zoo's hypermodels do, and takes no time to trace."""

    def build(self, hp):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(hp["learning_rate"]), "mse", run_eagerly=True)
        return model


def test_tree_search_resumes_and_its_best_model_repeats_its_score(tmp_path):
    narrowed = keras_tuner.HyperParameters()
    narrowed.Choice("num_trees", [1])

    def search(trials):
        tuner = keras_tuner.BayesianOptimization(
            kb.tuning.ResNetDTHyperModel(4, 3, depth=1, scale_inputs=False),
            "val_loss",
            trials,
            num_initial_points=1,
            hyperparameters=narrowed,
            seed=0,
            directory=tmp_path,
        )
        tuner.search(X, Y, **FIT)
        return tuner

    first = {name: trial.score for name, trial in search(1).oracle.trials.items()}
    tuner = search(2)
    scores = {name: trial.score for name, trial in tuner.oracle.trials.items()}
    assert len(scores) == 2
    assert scores.items() > first.items()
    assert "shared" in tuner.oracle.get_space()
    assert "depth" not in tuner.oracle.get_space()
    loss, _ = tuner.get_best_models()[0].evaluate(X, Y, verbose=0)
    assert loss == pytest.approx(min(scores.values()), 1e-5)


@pytest.mark.slow
def test_hyperband_grows_a_promoted_grownet_on(tmp_path):
    rounds = []

    class Recording(kb.tuning.GrowNetHyperModel):
        def fit(self, hp, model, *args, **kwargs):
            rounds.append((kwargs["initial_epoch"], int(model.stages.numpy())))
            return super().fit(hp, model, *args, **kwargs)

    hypermodel = Recording(4, "multiclass", num_classes=3, num_stages=3)
    tuner = keras_tuner.Hyperband(hypermodel, "val_loss", 2, factor=2, seed=0, directory=tmp_path)
    tuner.search(X, Y, **FIT)
    assert set(rounds) == {(0, 0), (1, 1)}
    best = tuner.oracle.get_best_trials()[0].score
    assert tuner.get_best_models()[0].evaluate(X, Y, verbose=0) == pytest.approx(best, 1e-5)


def test_a_diverging_trial_fails_alone(tmp_path):
    rates = keras_tuner.HyperParameters()
    rates.Choice("learning_rate", [1e30, 0.01])
    tuner = keras_tuner.RandomSearch(
        LinearModels(4),
        "val_loss",
        2,
        hyperparameters=rates,
        max_consecutive_failed_trials=1,
        seed=0,
        directory=tmp_path,
    )
    tuner.search(X, Y, epochs=2, **FIT)
    outcomes = {t.hyperparameters["learning_rate"]: t.status for t in tuner.oracle.trials.values()}
    assert outcomes == {1e30: "FAILED", 0.01: "COMPLETED"}


@pytest.mark.parametrize("variant", ["plain", "shared"])
def test_resnet_space_builds(variant):
    hp = keras_tuner.HyperParameters()
    hp.values |= {"variant": variant, "eta": 0.5, "max_norm": 16.0}
    model = kb.tuning.ResNetHyperModel((4, 4, 1), 3, depth=8).build(hp)
    assert model.get_layer("stack1_block1_max_norm").max_norm == 16
    assert getattr(model.get_layer("stack1_block1_add"), "eta", None) == {"shared": 0.5}.get(
        variant
    )
    assert np.isfinite(model.compute_loss(IMAGES, Y, model(IMAGES)))


def test_grownet_space_builds():
    hp = keras_tuner.HyperParameters()
    hp.values |= {"num_stages": 5, "learning_rate": 0.02}
    model = kb.tuning.GrowNetHyperModel(4, hidden_units=3).build(hp)
    assert (model.num_stages, model.hidden_units, "hidden_units" in hp) == (5, 3, False)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.02)


@pytest.mark.slow
def test_example_search_runs_with_a_chief_and_two_workers(start_python, free_port, tmp_path):
    oracle = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(free_port())}
    example = Path(__file__).parents[2] / "examples" / "search.py"
    _, *workers = (
        start_python(example, 3, KERASTUNER_TUNER_ID=name, **oracle)
        for name in ("chief", "tuner0", "tuner1")
    )
    assert all("Best settings" in worker.finish() for worker in workers)
    assert len(list(tmp_path.glob("runs/search/trial_*"))) == 3


def test_a_bucket_is_never_taken_for_a_local_folder(monkeypatch):
    assert search_folder("ram://trials") == "ram://trials"
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="ram://trials only with KERAS_BACKEND=tensorflow"):
        search_folder("ram://trials")


def test_a_plain_function_is_a_metric_and_trained_weights_fix_the_architecture():
    def seven(y, probabilities):
        return 0 * probabilities[:, 0] + 7

    hp = keras_tuner.HyperParameters()
    model = kb.tuning.ResNetHyperModel(weights="cifar10", metrics=[seven]).build(hp)
    assert list(hp.values) == ["learning_rate"]
    model.run_eagerly = True
    assert model.test_on_batch(np.zeros((1, 32, 32, 3)), np.zeros(1))[1] == 7
