"""A model is scored by its own objective, as scikit-learn would score it."""

import functools

import keras
import numpy as np
import pytest
from sklearn import metrics

from keras_boostres import objectives
from keras_boostres.tabular.fitted.scores import compare_with_constant, score_predictions

RNG = np.random.default_rng(0)
Y, PREDICTED = RNG.gamma(2, size=(2, 50, 1))
WEIGHTS, EXPOSURE = RNG.uniform(0.2, 2, (2, 50))


class AbsoluteError(objectives.SquaredError):
    def value(self, y, score):
        return keras.ops.sum(keras.ops.abs(score - y), -1)

    def baseline(self, y, weights):
        return np.quantile(y, 0.5, 0, weights=weights, method="inverted_cdf")


def huber_loss(y, predicted, sample_weight):
    errors = abs(y - predicted)
    return np.average(np.where(errors < 2, errors**2 / 2, 2 * errors - 2), 0, sample_weight)


LOSSES = [
    (objectives.Poisson(), "poisson_deviance", metrics.mean_poisson_deviance),
    (objectives.Gamma(), "gamma_deviance", metrics.mean_gamma_deviance),
    (
        objectives.Tweedie(1.3),
        "tweedie_deviance",
        functools.partial(metrics.mean_tweedie_deviance, power=1.3),
    ),
    (
        objectives.Quantile(0.9),
        "pinball_loss",
        functools.partial(metrics.mean_pinball_loss, alpha=0.9),
    ),
    (objectives.Huber(2.0), "huber_loss", huber_loss),
    (AbsoluteError(), "loss", metrics.mean_absolute_error),
]


@pytest.mark.parametrize(("objective", "name", "reference"), LOSSES)
def test_the_own_loss_comes_first_and_the_constant_minimises_it(objective, name, reference):
    scores = compare_with_constant(objective, Y, PREDICTED, WEIGHTS, EXPOSURE)
    loss = functools.partial(reference, Y[:, 0] / EXPOSURE, sample_weight=WEIGHTS * EXPOSURE)
    assert list(scores["model"])[:2] == ["rows", name]
    assert scores["model"][name] == pytest.approx(loss(PREDICTED[:, 0] / EXPOSURE), 1e-5)
    best = min(loss(np.full(50, constant)) for constant in np.linspace(1, 6, 51))
    assert 0.99 * best < scores["constant"][name] < best + 1e-5
    rmse = metrics.root_mean_squared_error(Y, PREDICTED, sample_weight=WEIGHTS)
    assert scores["model"]["rmse"] == pytest.approx(rmse)


def test_rows_without_exposure_do_not_count_and_an_undefined_loss_is_nan():
    is_exposed = np.arange(50) > 0
    y, predicted = Y * is_exposed[:, None], PREDICTED * is_exposed[:, None]
    scores = score_predictions(objectives.Gamma(), y, predicted, exposure=1.0 * is_exposed)
    assert scores["gamma_deviance"] == pytest.approx(
        metrics.mean_gamma_deviance(y[1:], predicted[1:])
    )
    assert np.isnan(score_predictions(objectives.Gamma(), y, PREDICTED)["gamma_deviance"])


@pytest.mark.parametrize("objective", [objectives.Binary(), objectives.Multiclass(3)])
def test_a_classifier_leads_with_the_log_loss_and_has_the_brier_score(objective):
    classes = objective.num_classes
    y, probabilities = np.arange(50) % classes, RNG.dirichlet(np.ones(classes), 50)
    scores = score_predictions(objective, y[:, None], probabilities, WEIGHTS)
    briers = [
        metrics.brier_score_loss(y == code, probabilities[:, code], sample_weight=WEIGHTS)
        for code in range(classes)
    ]
    assert list(scores)[1] == "log_loss"
    assert scores["brier"] == pytest.approx(briers[1] if classes == 2 else sum(briers))
