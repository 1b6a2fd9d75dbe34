"""Layers, written in `keras.ops` alone."""

from keras_boostres.layers.ensemble_dense import EnsembleDense
from keras_boostres.layers.image_input import ImageInput
from keras_boostres.layers.monotone_dense import MonotoneDense
from keras_boostres.layers.neural_tree import NeuralTree, NeuralTreeNode
from keras_boostres.layers.residual import MaxNormResidual, ShrinkageAdd
from keras_boostres.layers.shared_head import SharedHead

__all__ = [
    "EnsembleDense",
    "ImageInput",
    "MaxNormResidual",
    "MonotoneDense",
    "NeuralTree",
    "NeuralTreeNode",
    "SharedHead",
    "ShrinkageAdd",
]
