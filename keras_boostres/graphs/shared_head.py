"""Lets a model's own classifier read every residual block."""

from typing import Any

import keras

from keras_boostres._backend.keras_internals import Call, producer_of
from keras_boostres._outputs import LOGITS, gives_logits
from keras_boostres._typing import Tensor
from keras_boostres.graphs.padding import padding_masks
from keras_boostres.graphs.replay import calls_between, name_uniquely, new_inputs, replay
from keras_boostres.graphs.residuals import after_activation
from keras_boostres.layers import SharedHead, ShrinkageAdd
from keras_boostres.layers.adapter import Adapter
from keras_boostres.layers.read_out import ModuleWeights, ReadOut, loss_weights
from keras_boostres.layers.shared_head import SharedClassifier
from keras_boostres.models.shared_head_model import SharedHeadModel


def with_shared_head(
    model: keras.Model, module_weights: ModuleWeights, distillation: float
) -> keras.Model:
    """Return a flat model around the layers of `model`, which is a boosted copy and is used up."""
    if not model.trainable:  # the result is trainable, for its adapters
        model.trainable = False
    inputs = new_inputs(model)
    outputs = replay(model, inputs)
    if not isinstance(outputs, keras.KerasTensor):
        raise ValueError(f"For a shared head, {model.name!r} must have one output.")

    if isinstance(read_out := producer_of(outputs).operation, ReadOut):  # it has one already
        read_out.distillation = distillation or read_out.distillation
        if isinstance(model, SharedHeadModel):
            return model
    else:
        head, activation = _head_of(model, outputs)
        if isinstance(head.operation, SharedHead):
            logits = head.outputs[0]
        else:
            logits, activation = _read_every_block(model, inputs, head, activation)
        weights = loss_weights(module_weights, logits.shape[1])
        name = LOGITS if gives_logits(model) else "read_out"
        outputs = ReadOut(activation, weights, distillation, dtype="float32", name=name)(logits)

    name_uniquely(inputs, outputs)
    shared = SharedHeadModel(inputs, outputs, name=model.name)
    if "class_names" in vars(model):
        shared.class_names = model.class_names
    return shared


def no_residuals(model: keras.Model) -> ValueError:
    return ValueError(
        f"{model.name!r} has no residual addition left to boost: no `Add` or `+` whose two inputs "
        "fork from one tensor, one through more kernels than the other. Additions inside a layer's "
        "`call`, as a transformer has them, are out of reach; `kb.early_exit(model, data=x)` takes "
        "such a model as it is."
    )


def _read_every_block(
    model: keras.Model, inputs: Any, head: Call, activation: str
) -> tuple[Tensor, str]:
    """Return `(batch, blocks, units)` logits, and the activation that is left to apply to them."""
    dense, features = head.operation, keras.tree.flatten(head.arguments)[0]
    calls = calls_between(inputs, features)
    sums = [call.outputs[0] for call in calls if isinstance(call.operation, ShrinkageAdd)]
    if not sums:
        raise no_residuals(model)
    masks, adapted = padding_masks(calls), []
    for number, block in enumerate(after_activation(sums[:-1], calls), 1):
        adapter = Adapter(features.shape[-1], dtype="float32", name=f"adapter_{number}")
        adapted.append(adapter(block, mask=masks.get(id(block))))

    link = _activation_of(dense)
    if activation != "linear" or link not in ("softmax", "sigmoid"):
        link = "linear"  # whatever the layer ends in stays in it
    shared = SharedClassifier(dense, link, dtype="float32", name=dense.name)
    return shared([*adapted, features]), activation if link == "linear" else link


def _head_of(model: keras.Model, outputs: Tensor) -> tuple[Call, str]:
    """Return the node of the last Dense or SharedHead layer, and the activation after it."""
    call, activations = producer_of(outputs), list[str]()
    while type(call.operation) in (
        keras.layers.Identity,
        keras.layers.Activation,
        keras.layers.Softmax,
    ):
        activations += {_activation_of(call.operation)} - {"linear"}
        call = producer_of(keras.tree.flatten(call.arguments)[0])
    is_dense = isinstance(call.operation, keras.layers.Dense) and len(call.outputs[0].shape) == 2
    if not (is_dense or isinstance(call.operation, SharedHead)) or len(activations) > 1:
        raise ValueError(
            f"For a shared head, {model.name!r} must end in one Dense layer on (batch, features), "
            f"with at most one activation. It ends in {type(call.operation).__name__}."
        )
    return call, next(iter(activations), "linear")


def _activation_of(layer: keras.Layer) -> str:
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    name = keras.activations.serialize(getattr(layer, "activation", keras.activations.linear))
    return name if isinstance(name, str) else name["config"]
