"""The one number that each stage learns about itself."""

from typing import Any

import numpy as np

from keras_boostres import _subjects as subjects
from keras_boostres.stages import as_staged


def learned_rates(model: Any) -> dict[str, np.ndarray]:
    """A value for each stage, under "theta", "boost rate" or AdaNet's "mixture weight".

    An estimator has an entry for each network. Models that learn none, such as plain ResNets and
    imported trees, give an empty dict.

    Example:
        >>> kb.inspection.learned_rates(kb.zoo.resnet_dt(4, 2, num_trees=2))
        {'theta': array([0., 0.], dtype=float32)}
    """
    rates = as_staged(subjects.keras_model(model)).stage_rates()
    if len(rates) == 1:
        return dict(rates)
    return {f"{name}, network {number}": values for number, (name, values) in enumerate(rates, 1)}
