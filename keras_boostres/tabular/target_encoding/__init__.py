"""Target encoding: features that tell what the target was in other rows of the same category."""

from keras_boostres.tabular.target_encoding.encoder import TargetEncoder, TargetEncodingConfig

__all__ = ["TargetEncoder", "TargetEncodingConfig"]
