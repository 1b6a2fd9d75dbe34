"""SavedModel, ONNX and LiteRT export."""

from keras_boostres.serving.models import export

__all__ = ["export"]
