"""Every model can be stopped after any of its stages."""

import families
import numpy as np
import pytest
from families import ESTIMATORS, FIXTURES, MODELS, TABLE, X, Y, inputs_of, predictions
from sklearn.ensemble import GradientBoostingClassifier

import keras_boostres as kb

QUICK = ["resnet_dt_shared", "grownet", "imported", "regressor"]


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in [*MODELS, *ESTIMATORS]],
)
def test_stages_end_at_the_prediction_and_truncate_to_a_smaller_model(name, tmp_path):
    model = kb.load(FIXTURES / f"{name}.keras")
    last = kb.inspection.count_stages(model)
    staged = kb.staged_predict(
        model, inputs_of(name) if name in MODELS else TABLE, stages=[1, last]
    )
    np.testing.assert_allclose(staged[1].squeeze(), predictions(name, model), atol=1e-5)
    kb.truncate(model, 1).save(tmp_path / "first.keras")
    first = kb.load(tmp_path / "first.keras")
    np.testing.assert_allclose(staged[0].squeeze(), predictions(name, first), atol=1e-5)
    before, after = (getattr(each, "model_", each).count_params() for each in (model, first))
    assert after < before
    with pytest.raises(ValueError, match=f"from 1 to {last}"):
        kb.truncate(model, 9)


def test_imported_stages_are_those_of_scikit_learn():
    source = GradientBoostingClassifier(n_estimators=4, max_depth=2).fit(X, Y)
    staged = kb.staged_predict(kb.from_trees(source), X)
    np.testing.assert_allclose(staged, list(source.staged_predict_proba(X)), atol=1e-6)


def test_truncating_and_softening_commute():
    hard = families.imported()
    first = kb.truncate(kb.trees.soften(hard, X, softness=0.3), 1)
    expected = kb.trees.soften(kb.truncate(hard, 1), X, softness=0.3)
    np.testing.assert_allclose(first(X), expected(X), atol=1e-6)


def test_updating_a_truncated_estimator_leaves_the_whole_one_alone():
    whole = kb.load(FIXTURES / "regressor.keras")
    before = whole.predict(TABLE)
    kb.truncate(whole, 1).partial_fit(TABLE.assign(colour="blue"), X[:, 1])
    np.testing.assert_array_equal(whole.predict(TABLE), before)
    assert "blue" not in whole.table_.encoder.columns[1].categories
