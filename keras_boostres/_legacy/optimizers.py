"""The optimizer that the `model.keras` of a recipe of format 3 names."""

import keras

from keras_boostres._typing import Config
from keras_boostres.models import StackedMuon


class _LoadsAsStackedMuon:
    @staticmethod
    def from_config(config: Config) -> StackedMuon:
        return StackedMuon.from_config({**config, "convolutions": True})


keras.saving.get_custom_objects()["keras_boostres>ConvolutionMuon"] = _LoadsAsStackedMuon
