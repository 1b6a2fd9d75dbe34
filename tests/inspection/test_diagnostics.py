"""The diagnostics of boosting, against their formulas."""

import keras
import numpy as np
import pytest
from families import FIXTURES, MODELS, X, Y, inputs_of
from sklearn.ensemble import GradientBoostingRegressor

import keras_boostres as kb
from keras_boostres import inspection


def test_edges_and_norms_of_boosted_trees_follow_from_their_residuals():
    source = GradientBoostingRegressor(n_estimators=3, max_depth=1).fit(X, Y)
    sums = np.array([np.full(len(Y), Y.mean()), *source.staged_predict(X)])
    steps, residuals = np.diff(sums, axis=0), Y - sums[:-1]
    cosines = [np.corrcoef(pair)[0, 1] for pair in zip(steps, residuals, strict=True)]
    model = kb.from_trees(source)
    np.testing.assert_allclose(inspection.module_edges(model, X, Y), cosines, atol=1e-4)
    np.testing.assert_allclose(inspection.module_norms(model, X)[1:], abs(steps[1:]), atol=1e-5)


def test_a_residual_module_has_the_norm_of_its_branch():
    model = kb.zoo.resnet_dt(4, 3, 2, 2, width=4, max_norm=0.2)
    branch = keras.Model(model.input, model.get_layer("tree2_max_norm").output)(X)
    norms = inspection.module_norms(model, X)
    np.testing.assert_allclose(norms[1], np.linalg.norm(branch, axis=1), atol=1e-6)
    assert norms.max() == pytest.approx(0.2, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_family_has_an_edge_and_a_norm_for_each_stage(name):
    model, x = kb.load(FIXTURES / f"{name}.keras"), inputs_of(name)
    edges, norms = inspection.module_edges(model, x, Y), inspection.module_norms(model, x)
    assert norms.shape == (len(edges), len(x))
    assert all(len(rates) == len(edges) for rates in inspection.learned_rates(model).values())
    assert 0 < np.abs(edges).max() <= 1


def online(eta=0.5):
    learners = [keras.layers.Dense(1, kernel_initializer="zeros") for _ in range(3)]
    model = kb.models.OnlineBoosting(learners, "binary", eta=eta)
    model.compile(keras.optimizers.SGD(0.5))
    return model


def test_regret_is_the_loss_before_each_step_less_the_final_models():
    y, twin, suffered = X[:, 0] > 0, online(), []
    for rows in np.split(np.arange(48), 3):
        suffered += list(-np.log(np.array(twin(X[rows]))[range(16), y[rows].astype(int)]))
        twin.train_on_batch(X[rows], y[rows])
    hindsight = -np.log(np.array(twin(X))[range(48), y.astype(int)])
    regret = inspection.regret_curve(online(), X, y, batch_size=16)
    np.testing.assert_allclose(regret, np.cumsum(suffered - hindsight), atol=1e-4)
    np.testing.assert_array_equal(inspection.plot_regret(regret).lines[0].get_ydata(), regret)
    with pytest.raises(ValueError, match="batch by batch"):
        inspection.regret_curve(kb.load(FIXTURES / "grownet.keras"), X, Y)


def test_regret_terms_match_the_corollary_by_hand():
    model, y = online(), X[:, 0] > 0
    model.train_on_batch(X, y)
    model.theta.assign([0.3, 0.2, 0.1])
    terms = inspection.regret_bound_terms(model, X, y)
    norm = 0.5 * (0.8 * 0.9 + 0.9 + 1)
    initial = 48 * (np.log(2) - model.evaluate(X, y, verbose=0))
    assert terms["step_term"] == pytest.approx(norm * 0.5 * 48)
    assert terms["decay_term"] == pytest.approx((1 - 0.5 / norm) ** 3 * initial, 1e-3)
    with pytest.raises(ValueError, match="ShrinkageAdd"):
        inspection.regret_bound_terms(kb.load(FIXTURES / "dndf.keras"), X, Y)


def test_margin_terms_match_the_corollary_by_hand():
    model = kb.load(FIXTURES / "imported.keras")
    probabilities = np.array(model(X))
    margins = [p[own] - np.delete(p, own).max() for p, own in zip(probabilities, Y, strict=True)]
    depth = np.log(2) / 48
    assert inspection.margin_bound_terms(model, X, Y, margin=0.2) == pytest.approx(
        {
            "margin_error": np.mean(np.array(margins) <= 0.2),
            "depth_term": 10 * depth**0.5,
            "confidence_term": (np.ceil(100 * np.log(0.04 / depth)) * depth + np.log(40) / 96)
            ** 0.5,
        }
    )
