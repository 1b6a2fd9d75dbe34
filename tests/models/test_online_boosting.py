import keras
import numpy as np
import pytest
from scipy.special import softmax

import keras_boostres as kb


def project(v, radius):
    return v * min(1, radius / max(np.linalg.norm(v), 1e-30))


@pytest.mark.backends
def test_matches_algorithm_1_step_for_step():
    count, eta, radius, rate, theta_rate = 4, 0.6, 1.2, 0.3, 0.5
    learners = [keras.layers.Dense(3, use_bias=False) for _ in range(count)]
    model = kb.models.OnlineBoosting(
        learners, "multiclass", num_classes=3, eta=eta, radius=radius, theta_rate=theta_rate
    )
    model.build((None, 2))
    model.compile(keras.optimizers.SGD(rate))
    kernels, theta = np.array([each.get_weights()[0] for each in learners], float), np.zeros(count)
    projections = 0
    for t in range(1, 31):
        x, y = np.random.normal(size=2), np.random.randint(3)
        partial = np.zeros(3)
        for i in range(count):
            raw, gradient = x @ kernels[i], softmax(partial) - np.eye(3)[y]
            norm = np.linalg.norm(raw)
            jacobian = np.eye(3)
            if norm > radius:
                jacobian = radius / norm * (np.eye(3) - np.outer(raw, raw) / norm**2)
                projections += 1
            following = project((1 - theta[i]) * partial + eta * project(raw, radius), radius)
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
    model.evaluate(x[None], np.array([y]), verbose=0)
    assert model.steps.numpy() == 30
