import keras
import lightgbm as lgb
import numpy as np
import pytest
from keras import ops
from sklearn.metrics import mean_tweedie_deviance

import keras_boostres as kb
from keras_boostres.objectives import (
    Binary,
    Huber,
    IDivergence,
    LambdaRank,
    Multiclass,
    Objective,
    Pairwise,
    Poisson,
    Quantile,
    SquaredError,
)


class LogCosh(Objective):
    num_outputs = 2

    def value(self, y, score):
        return ops.sum(ops.log(ops.cosh(score - y)), -1)


RNG = np.random.default_rng(0)
REAL, COUNTS = RNG.normal(size=(9, 2)), RNG.integers(0, 3, (9, 1)).astype(float)
LISTS = np.array([[2, 0, 1, 1, -1], [0, 0, 0, -1, -1], [3, -1, -1, -1, -1], [0, 4, 2, 1, 0.0]])
POINTWISE = [
    (SquaredError(num_outputs=2), REAL),
    (Huber(0.7, num_outputs=2), REAL),
    (Quantile(0.8, num_outputs=2), REAL),
    (Poisson(), COUNTS),
    (IDivergence(), COUNTS),
    (kb.objectives.Tweedie(1.3), COUNTS),
    (kb.objectives.Gamma(), COUNTS + 0.5),
    (kb.objectives.Multilabel(2), (REAL > 0) * 1.0),
    (Binary(), COUNTS % 2),
    (Multiclass(3), COUNTS),
    (LogCosh(), REAL),
]
LISTWISE = [(Pairwise(2.0), LISTS), (LambdaRank(0.5), LISTS)]


def evaluate(function, y, score):
    tensors = (ops.convert_to_tensor(array, "float32") for array in (y, score))
    return ops.convert_to_numpy(function(*tensors)).astype(float)


@pytest.mark.backends
@pytest.mark.parametrize(("objective", "y"), POINTWISE + LISTWISE, ids=lambda v: type(v).__name__)
def test_derivatives_match_finite_differences(objective, y):
    width = y.shape[1] if objective.listwise else objective.num_outputs
    score = np.random.default_rng(3).normal(size=(len(y), width))
    for column, step in enumerate(2e-3 * np.eye(width)):
        values, slopes = (
            (evaluate(function, y, score + step) - evaluate(function, y, score - step)) / 4e-3
            for function in (objective.value, objective.gradient)
        )
        gradient, hessian = (evaluate(f, y, score) for f in (objective.gradient, objective.hessian))
        np.testing.assert_allclose(gradient[:, column], values, atol=1e-3)
        np.testing.assert_allclose(hessian[:, column], slopes[:, column], atol=1e-3)
    assert (evaluate(objective.curvature, y, score) > 0).all()


@pytest.mark.parametrize(("objective", "y"), POINTWISE, ids=lambda v: type(v).__name__)
def test_no_constant_beats_the_baseline(objective, y):
    weights = np.arange(1.0, 10)
    best = objective.baseline(y, weights)
    nudges = [np.zeros_like(best), *np.random.normal(0, 0.05, (20, len(best)))]
    losses = [weights @ evaluate(objective.value, y, np.tile(best + n, (9, 1))) for n in nudges]
    assert losses[0] <= min(losses) + 1e-4


@pytest.mark.parametrize("objective", [Pairwise(), LambdaRank()])
def test_padding_changes_nothing(objective):
    score = np.random.normal(size=(4, 8))
    padded = np.pad(LISTS, [(0, 0), (0, 3)], constant_values=-1)
    gradient = evaluate(objective.gradient, padded, score)
    np.testing.assert_allclose(
        gradient[:, :5], evaluate(objective.gradient, LISTS, score[:, :5]), 1e-5
    )
    assert not gradient[padded < 0].any()


@pytest.mark.parametrize("k", [1, 3, 10])
def test_ndcg_agrees_with_lightgbm_through_ties_and_empty_queries(k):
    sizes = np.r_[1, 3, 3, RNG.integers(2, 40, 30)]
    grades = RNG.integers(0, 4, sizes.sum()) * (np.arange(sizes.sum()) > 3)
    x = RNG.normal(size=(sizes.sum(), 2)) + grades[:, None] / 2
    data, log = lgb.Dataset(x, grades, group=sizes), {}
    settings = {"objective": "lambdarank", "eval_at": [k], "num_leaves": 3, "verbose": -1}
    booster = lgb.train(settings, data, 2, [data], callbacks=[lgb.record_evaluation(log)])

    metric = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(kb.metrics.NDCG(k))
    )
    batches = kb.data.query_batches(
        booster.predict(x)[:, None], grades, np.repeat(range(33), sizes)
    )
    for score, y, weights in batches.as_numpy_iterator():
        metric.update_state(y, score[..., 0], weights)
    assert float(metric.result()) == pytest.approx(log["training"][f"ndcg@{k}"][-1], 1e-5)


def test_ndcg_survives_huge_grades():
    assert float(kb.metrics.NDCG(2)([[500, 0]], [[0, 1]])) == pytest.approx(1 / np.log2(3))


@pytest.mark.parametrize(
    ("objective", "power"), [(kb.objectives.Tweedie(1.3), 1.3), (kb.objectives.Gamma(), 2)]
)
def test_losses_differ_by_half_of_scikit_learns_deviance(objective, power):
    y, scores = COUNTS + 0.5, (REAL[:, :1], REAL[:, 1:])
    ours = [evaluate(objective.value, y, score).mean() for score in scores]
    deviances = [mean_tweedie_deviance(y, np.exp(score), power=power) for score in scores]
    np.testing.assert_allclose(np.diff(ours), np.diff(deviances) / 2, rtol=1e-4)
