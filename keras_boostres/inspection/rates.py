"""The one number that each stage learns about itself."""

import functools
from typing import Any

import keras
import numpy as np

from keras_boostres.inspection import subjects
from keras_boostres.layers import ShrinkageAdd
from keras_boostres.models import AdaNet, GrowNet, OnlineBoosting


def learned_rates(model: Any) -> dict[str, np.ndarray]:
    """A value for each stage, under "theta", "boost rate" or AdaNet's "mixture weight".

    An estimator has an entry for each network. Models that learn none, such as plain ResNets and
    imported trees, give an empty dict.

    Example:
        >>> kb.inspection.learned_rates(kb.zoo.resnet_dt(4, 2, num_trees=2))
        {'theta': array([0., 0.], dtype=float32)}
    """
    return rates_of(subjects.keras_model(model))


@functools.singledispatch
def rates_of(part: keras.Layer) -> dict[str, np.ndarray]:
    match part:
        case GrowNet():
            return {"boost rate": part.chain.boost_rates.numpy()[: part.stages.numpy()]}
        case AdaNet():
            return {"mixture weight": np.array([w for w in part.mixture_weights if w])}
        case OnlineBoosting():
            return {"theta": part.theta.numpy()}
    additions = shrinkage_additions(part)
    return {"theta": np.array([add.theta.numpy() for add in additions])} if additions else {}


def shrinkage_additions(model: keras.Layer) -> list[ShrinkageAdd]:
    return [layer for layer in getattr(model, "layers", []) if isinstance(layer, ShrinkageAdd)]
