import functools

import pytest

from keras_boostres.tabular.config import AutoConfig, BlendConfig, EnsembleConfig
from keras_boostres.tabular.estimator import TableEstimator
from keras_boostres.tabular.fitted.table_model import TableModel


@pytest.fixture
def eager_updates(monkeypatch):
    """Let `partial_fit` run without a trace, which costs more than a few steps do."""
    eagerly = functools.partialmethod(TableModel.compile, run_eagerly=True)
    monkeypatch.setattr(TableModel, "compile", eagerly)


@pytest.fixture
def tiny_networks(monkeypatch):
    """Give every estimator of one test the smallest networks, on one fold."""
    ensemble = EnsembleConfig(num_trees=(1, 1), depth=(1, 1), width=(8, 8))
    config = AutoConfig(ensemble=ensemble, blend=BlendConfig(enough_held_out=1))
    monkeypatch.setattr(TableEstimator, "auto_config", config)
