"""Serves any export's default signature through MLServer."""

import numpy as np
import tensorflow as tf
from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput


class SavedModelRuntime(MLModel):
    async def load(self):
        self.model = tf.saved_model.load(self.settings.parameters.uri)
        return True

    async def predict(self, payload):
        signature = self.model.signatures["serving_default"]
        specs = signature.structured_input_signature[1]
        inputs = {}
        for given in payload.inputs:
            values = [np.nan if value is None else value for value in given.data.root]
            inputs[given.name] = tf.constant(values, specs[given.name].dtype, given.shape)
        outputs = [response(name, tensor) for name, tensor in signature(**inputs).items()]
        return InferenceResponse(model_name=self.name, outputs=outputs)


def response(name, tensor):
    values = tensor.numpy().ravel().tolist()
    if tensor.dtype == tf.string:
        values = [value.decode() for value in values]
    datatype = {"string": "BYTES", "float32": "FP32", "float64": "FP64"}.get(tensor.dtype.name)
    return ResponseOutput(
        name=name,
        shape=list(tensor.shape),
        datatype=datatype or tensor.dtype.name.upper(),
        data=values,
    )
