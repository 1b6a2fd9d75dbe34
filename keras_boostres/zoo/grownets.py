"""GrowNet by name."""

from typing import Any

from keras_boostres.models import GrowNet
from keras_boostres.objectives import Objective
from keras_boostres.zoo.registry import register


@register
def grownet(
    num_features: int | None = None,
    objective: str | Objective = "binary",
    num_stages: int = 40,
    hidden_units: int = 32,
    **overrides: Any,
) -> GrowNet:
    """Gradient boosting of shallow networks. Takes the options of `kb.models.GrowNet`."""
    return GrowNet(
        num_features, objective, num_stages=num_stages, hidden_units=hidden_units, **overrides
    )
