"""Layers, written in `keras.ops` alone."""

from keras_boostres.layers.max_norm_residual import MaxNormResidual
from keras_boostres.layers.shared_head import SharedHead
from keras_boostres.layers.shrinkage_add import ShrinkageAdd

__all__ = ["MaxNormResidual", "SharedHead", "ShrinkageAdd"]
