import h5py
import keras
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import r2_score

import keras_boostres as kb


def project(v, radius):
    return v * min(1, radius / max(np.linalg.norm(v), 1e-30))


@pytest.mark.backends
@pytest.mark.parametrize("learner_loss", ["linear", "objective"])
def test_matches_algorithm_1_step_for_step(learner_loss):
    count, eta, radius, rate, theta_rate = 4, 0.6, 1.2, 0.3, 0.5
    learners = [keras.layers.Dense(3, use_bias=False) for _ in range(count)]
    options = {"eta": eta, "radius": radius, "theta_rate": theta_rate, "learner_loss": learner_loss}
    model = kb.models.OnlineBoosting(learners, "multiclass", num_classes=3, **options)
    model.build((None, 2))
    model.compile(keras.optimizers.SGD(rate))
    kernels, theta = np.array([each.get_weights()[0] for each in learners], float), np.zeros(count)
    projections = 0
    for t in range(1, 16):
        x, y = np.random.normal(size=2), np.random.randint(3)
        partial = np.zeros(3)
        for i in range(count):
            raw = x @ kernels[i]
            norm = np.linalg.norm(raw)
            jacobian = np.eye(3)
            if norm > radius:
                jacobian = radius / norm * (np.eye(3) - np.outer(raw, raw) / norm**2)
                projections += 1
            following = project((1 - theta[i]) * partial + eta * project(raw, radius), radius)
            gradient = softmax(partial if learner_loss == "linear" else following) - np.eye(3)[y]
            kernels[i] -= rate * np.outer(x, jacobian @ gradient)
            theta[i] = np.clip(theta[i] + theta_rate / t**0.5 * gradient @ partial, 0, eta)
            partial = following

        model.reset_metrics()
        loss = model.train_on_batch(x[None], np.array([y]))
        assert loss == pytest.approx(-np.log(softmax(partial)[y]), 1e-3)
        np.testing.assert_allclose(model.theta.numpy(), theta, atol=1e-4)
        np.testing.assert_allclose([each.get_weights()[0] for each in learners], kernels, atol=1e-4)
    assert projections > 0
    assert theta.max() > 0
    model.test_on_batch(x[None], np.array([y]))
    assert model.steps.numpy() == 15


@pytest.mark.parametrize(
    ("objective", "target"),
    [
        pytest.param("squared_error", lambda z: 2e7 + 5e6 * z**3, marks=pytest.mark.backends),
        ("poisson", lambda z: 500 * np.exp(z**3 / 9)),
    ],
)
def test_a_regression_is_learnt_in_the_targets_units(objective, target, tmp_path):
    z = np.random.default_rng(0).normal(size=(1600, 1)).clip(-2.5, 2.5)
    x, y = (z**3 / 3).astype("float32"), target(z).astype("float32")
    learners = [keras.layers.Dense(1, kernel_initializer="zeros") for _ in range(2)]
    model = kb.models.OnlineBoosting(learners, objective)
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(x, y, 16, verbose=0, sample_weight=(weights := np.arange(1600.0) % 3))
    predictions = keras.ops.convert_to_numpy(model(x))
    assert r2_score(y, predictions) > 0.95

    mean = np.average(y[:, 0], weights=weights)
    variance = np.average((y[:, 0] - mean) ** 2, weights=weights)
    np.testing.assert_allclose(np.ravel(model.scaler.get_weights()[1:]), [mean, variance], 1e-3)
    model.save(tmp_path / "model.keras")
    for same in (kb.load(tmp_path / "model.keras"), kb.truncate(model, 2)):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(same(x)), predictions, 1e-5)


def test_files_without_the_options_hold_the_papers_model(tmp_path):
    new = kb.models.OnlineBoosting([keras.layers.Dense(1)])
    config = new.get_config()
    del config["learner_loss"], config["scale_targets"]
    old, x = kb.models.OnlineBoosting.from_config(config), np.float32([[0.1], [1e4]])
    assert (old.learner_loss, old.radius, old.scaler) == ("linear", 4, None)

    assert new(x).shape == old(x).shape
    old.save_weights(tmp_path / "old.weights.h5")
    with h5py.File(tmp_path / "old.weights.h5", "r+") as file:
        del file["vars/is_bounded"]
    new.load_weights(tmp_path / "old.weights.h5")
    np.testing.assert_array_equal(new(x), old(x))
