"""Layers, written in `keras.ops` alone."""

from keras_boostres.layers.ensemble_dense import EnsembleDense
from keras_boostres.layers.image_input import ImageInput
from keras_boostres.layers.max_norm_residual import MaxNormResidual
from keras_boostres.layers.neural_tree import NeuralTree
from keras_boostres.layers.neural_tree_node import NeuralTreeNode
from keras_boostres.layers.shared_head import SharedHead
from keras_boostres.layers.shrinkage_add import ShrinkageAdd

__all__ = [
    "EnsembleDense",
    "ImageInput",
    "MaxNormResidual",
    "NeuralTree",
    "NeuralTreeNode",
    "SharedHead",
    "ShrinkageAdd",
]
