"""The ranker: its blend, its GrowNet, and the NDCG that judges both."""

import pickle

import numpy as np
import pytest
from families import trees_alone
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_boostres as kb
from keras_boostres.models import GrowNet
from keras_boostres.tabular.columns.rows import Rows
from keras_boostres.tabular.config import BlendConfig
from keras_boostres.tabular.fitted.scores import mean_ndcg
from keras_boostres.tabular.training.blend_weights import selection_loss, weigh

RNG = np.random.default_rng(0)
X = RNG.normal(size=(480, 3))
GRADES = np.digitize(X[:, 0] + X[:, 1], [0, 1])
QID = RNG.permutation(480) // 8
SMALL = {"num_stages": 1, "hidden_units": 8, "learning_rate": 0.1}


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=20), st.integers(1, 5))
def test_ndcg_is_that_of_the_keras_metric_with_ties_and_scattered_queries(documents, at):
    scores, grades, queries = np.array(documents, float).T
    is_in = queries == np.unique(queries)[:, None]
    metric = kb.metrics.NDCG(at)
    expected = float(metric(np.where(is_in, grades, -1), is_in * scores))
    assert mean_ndcg(scores, grades, queries, at) == pytest.approx(expected, abs=1e-5)


def test_members_are_weighed_by_how_they_rank_whatever_their_units():
    objective = kb.objectives.LambdaRank()
    shifts = 100 * RNG.normal(size=60)[QID]  # which do not change any query's order
    scores = np.c_[1e3 * X[:, 0], 1e-2 * X[:, 1] + shifts, X[:, 2]][..., None]
    rows = Rows(X, X, np.ones(480), GRADES[:, None], np.ones(480), QID)
    weighting = weigh(objective, scores, rows, selection_loss(None, objective, 5), BlendConfig())
    np.testing.assert_allclose(weighting.weights, [0.5, 0.5, 0], atol=0.12)
    assert mean_ndcg(weighting.predictions[:, 0], GRADES, QID, 5) > 0.98


def test_auto_blends_a_ranking_grownet_with_trees_that_learn_the_grades(eager_updates):
    ranker = trees_alone(kb.BoostResRanker(model_options=SMALL, max_steps=12))
    ranker.fit(X, GRADES, qid=QID)
    trees, grownet = ranker.model_.members
    assert isinstance(grownet, GrowNet)
    assert isinstance(grownet.objective, kb.objectives.LambdaRank)
    assert np.corrcoef(np.ravel(trees(ranker.encode(X))), GRADES)[0, 1] > 0.8
    assert ranker.validation_scores_["model"]["ndcg@10"] > 0.95
    restored = pickle.loads(pickle.dumps(ranker))
    np.testing.assert_allclose(restored.predict(X), ranker.predict(X), atol=1e-5)
    assert ranker.partial_fit(X, GRADES, group=[48] * 10).score(X, GRADES, qid=QID) > 0.95


@pytest.mark.parametrize("queries", [1, 60])
def test_a_lone_grownet_keeps_to_max_steps(queries, monkeypatch):
    steps = []
    train_step = GrowNet.train_step
    monkeypatch.setattr(GrowNet, "train_step", lambda *given: steps.append(1) or train_step(*given))
    ranker = kb.BoostResRanker("grownet", model_options=SMALL, max_steps=2)
    ranker.fit(X, GRADES, qid=QID % queries)
    assert len(steps) == 2 + (queries > 1)  # one more learns the held-out queries


def test_bad_queries_and_grades_are_named():
    with pytest.raises(ValueError, match="cover 200 rows"):
        kb.BoostResRanker().fit(X, GRADES, group=[100] * 2)
    with pytest.raises(ValueError, match="grades of 0 or more"):
        kb.BoostResRanker().fit(X, GRADES - 1, qid=QID)
