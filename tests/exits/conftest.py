from unittest import mock

import numpy as np
import pytest

from keras_boostres.exits import planning
from keras_boostres.exits.cascade import Cascade
from keras_boostres.exits.scheduler import RowScheduler

MEASURED_COSTS = planning.measured_costs


@pytest.fixture(scope="module", autouse=True)
def exits_that_cost_little():
    """A block takes a second, or a quarter in int8, and an exit takes a hundredth."""

    def costs(scheduler, rows, size):
        exits = len(scheduler.stages) // 2
        blocks = np.full(exits + 1, 0.25 if isinstance(scheduler, RowScheduler) else 1)
        return planning.Costs(blocks, np.full(exits, 0.01), size)

    with mock.patch.object(planning, "measured_costs", costs):
        yield


@pytest.fixture
def real_clock(monkeypatch):
    monkeypatch.setattr(planning, "measured_costs", MEASURED_COSTS)


@pytest.fixture
def layouts():
    """Counts how often a model is cut into stages."""
    with mock.patch.object(Cascade, "cut", wraps=Cascade.cut) as cut:
        yield cut
