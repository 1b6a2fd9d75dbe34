"""Ready models. Each is built, and takes the usual `compile`, `fit`, `save` and `export`."""

from keras_boostres.zoo.registry import create, list_models, register
from keras_boostres.zoo.resnets import resnet, resnet20, resnet20_shared, resnet20_shrinkage

__all__ = [
    "create",
    "list_models",
    "register",
    "resnet",
    "resnet20",
    "resnet20_shared",
    "resnet20_shrinkage",
]
