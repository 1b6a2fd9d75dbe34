import functools

import pytest

from keras_boostres.tabular.table_model import TableModel


@pytest.fixture
def eager_updates(monkeypatch):
    """Let `partial_fit` run without a trace, which costs more than a few steps do."""
    eagerly = functools.partialmethod(TableModel.compile, run_eagerly=True)
    monkeypatch.setattr(TableModel, "compile", eagerly)
