from unittest import mock

import numpy as np
import pytest

from keras_boostres.exits.cascade import Cascade
from keras_boostres.exits.fitting import Costs


@pytest.fixture(scope="module", autouse=True)
def exits_that_cost_little():
    """No test depends on the clock: each block takes a second, and each exit a hundredth."""

    def costs(seen):
        exits = np.where(np.isfinite(seen.seconds[1::2]), 0.01, np.inf)
        return Costs(np.ones(len(exits) + 1), exits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("keras_boostres.exits.fitting.measured_costs", costs)
        yield


@pytest.fixture
def layouts():
    """Counts how often a model is cut into stages."""
    with mock.patch.object(Cascade, "cut", wraps=Cascade.cut) as cut:
        yield cut
