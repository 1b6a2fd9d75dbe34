"""Ready models. Each is built, and takes the usual `compile`, `fit`, `save` and `export`."""

from keras_boostres.zoo.registry import create, list_models, register
from keras_boostres.zoo.resnets import (
    resnet,
    resnet18,
    resnet18_shared,
    resnet18_shrinkage,
    resnet20,
    resnet20_shared,
    resnet20_shrinkage,
    resnet50,
    resnet50_shared,
    resnet50_shrinkage,
)
from keras_boostres.zoo.table_networks import adanet_dt, dndf, grownet, resnet_dt, resnet_dt_shared

__all__ = [
    "adanet_dt",
    "create",
    "dndf",
    "grownet",
    "list_models",
    "register",
    "resnet",
    "resnet18",
    "resnet18_shared",
    "resnet18_shrinkage",
    "resnet20",
    "resnet20_shared",
    "resnet20_shrinkage",
    "resnet50",
    "resnet50_shared",
    "resnet50_shrinkage",
    "resnet_dt",
    "resnet_dt_shared",
]
