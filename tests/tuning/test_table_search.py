"""The search behind `boostres tune`, with an estimator that only notes how it was set."""

import types

import numpy as np
import pandas as pd
import pytest
from families import TABLE, X

import keras_boostres as kb
from keras_boostres.tabular import tuning as tables
from keras_boostres.tabular.files.labelled import Chunk, SideColumns
from keras_boostres.trees.frames import as_table


@pytest.fixture
def search(monkeypatch, tmp_path):
    def run(tuner="random", trials=3, folder="a", diverging=0, group=None, **parameters):
        fits = []

        def fit(estimator, *_):
            options = estimator.model_options
            fits.append((options, estimator.max_steps))
            if len(fits) <= diverging:
                raise FloatingPointError("Training diverged in run 1.")
            scores = {"model": {"rmse": options["learning_rate"]}}
            estimator.table_ = types.SimpleNamespace(validation_scores=scores)

        monkeypatch.setattr(tables, "fit_sample", fit)
        estimator = kb.BoostResRegressor("resnet_dt", **parameters)
        data = Chunk(as_table(TABLE), pd.Series(X[:, 0])), SideColumns(group=group), None
        best, _, _ = tables.search(
            estimator, *data, tuner=tuner, trials=trials, folder=tmp_path / folder
        )
        return fits, best

    return run


def test_seed_0_decides_the_search(search):
    assert search(random_state=0) == search(folder="b", random_state=0) != search(random_state=1)


def test_a_search_resumes_only_with_the_same_settings(search):
    assert [len(search(max_steps=steps)[0]) for steps in (5, 5, 6)] == [3, 0, 3]
    assert len(search(max_steps=5, group="shop")[0]) == 3


def test_diverged_trials_end_no_search_and_no_resumed_one(search):
    with pytest.raises(FloatingPointError, match="Every trial diverged"):
        search(trials=4, diverging=4)
    fits, best = search(trials=6, diverging=1)
    assert best == fits[1][0]


def test_hyperband_gives_the_best_short_trial_a_full_run(search):
    fits, _ = search("hyperband", trials=7, max_steps=90)
    assert len(fits) == 7
    short = [options for options, steps in fits if steps == 30]
    promoted = next(options for options, steps in fits if steps == 90)
    assert promoted == short[np.argmin([options["learning_rate"] for options in short])]
