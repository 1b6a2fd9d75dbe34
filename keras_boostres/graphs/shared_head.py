"""Lets a model's own classifier read every residual block."""

from typing import Any

import keras

from keras_boostres._utils.outputs import LOGITS, gives_logits
from keras_boostres._utils.typing import Tensor
from keras_boostres.graphs.copying import BoostingCopier, UniqueNames
from keras_boostres.graphs.replay import new_inputs, replay
from keras_boostres.graphs.residuals import ResidualFinder
from keras_boostres.layers import SharedHead
from keras_boostres.layers.adapter import Adapter
from keras_boostres.layers.read_out import ModuleWeights, ReadOut, loss_weights
from keras_boostres.models.shared_head_model import SharedHeadModel

_ACTIVATIONS = (keras.layers.Activation, keras.layers.ReLU, keras.layers.Softmax)


def with_shared_head(
    model: keras.Model, copier: BoostingCopier, module_weights: ModuleWeights, distillation: float
) -> keras.Model:
    """A flat copy, since a nested model gives no way to its blocks."""
    finder, names, inputs = ResidualFinder(), UniqueNames(), new_inputs(model)
    blocks: list[Tensor] = []
    calls: list[tuple[Any, Any, Any]] = []  # (operation, first argument, output)
    for tensor in keras.tree.flatten(inputs):
        names.take(tensor.name)

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, first = names.take(operation.name), args[0] if args else None
        copy = copier.layer(operation, name)
        is_residual = finder.skip_and_branch(copy, *args, **kwargs) is not None
        outputs = copier.call(finder, name, copy, *args, **kwargs)
        if is_residual:
            blocks.append(outputs)
        elif blocks and first is blocks[-1] and isinstance(copy, _ACTIVATIONS):
            blocks[-1] = outputs
        calls.append((copy, first, outputs))
        return outputs

    outputs = replay(model, inputs, call)
    copier.copy_weights()
    if isinstance(read_out := calls[-1][0], ReadOut):  # it has a shared head already
        read_out.distillation = distillation or read_out.distillation
        return SharedHeadModel(inputs, outputs, name=model.name)
    dense, features, activation = _classifier_of(model, calls, outputs)
    if not blocks:
        raise no_residuals(model)

    adapted = [
        Adapter(features.shape[-1], dtype="float32", name=names.take(f"adapter_{number}"))(block)
        for number, block in enumerate(blocks[:-1], 1)
    ]
    head = SharedHead(dense.units, trainable=dense.trainable, dtype="float32", name=dense.name)
    logits = head([*adapted, features])
    head.kernel.assign(keras.ops.cast(dense.kernel, "float32"))
    if dense.use_bias:
        head.bias.assign(keras.ops.cast(dense.bias, "float32"))
    weights = loss_weights(module_weights, len(blocks))
    name = LOGITS if gives_logits(model) else names.take("read_out")
    read_out = ReadOut(activation, weights, distillation, dtype="float32", name=name)
    return SharedHeadModel(inputs, read_out(logits), name=model.name)


def no_residuals(model: keras.Model) -> ValueError:
    return ValueError(
        f"{model.name!r} has no residual addition left to boost: no `Add` or `+` whose two inputs "
        "fork from one tensor, one through more kernels than the other."
    )


def _classifier_of(model: keras.Model, calls: list[Any], outputs: Any) -> tuple[Any, Tensor, str]:
    """The last Dense layer, its input, and the name of the activation after it."""
    activations = []
    for operation, inputs, result in reversed(calls):
        if result is not outputs:
            break
        if isinstance(operation, keras.layers.Softmax):
            activations.append("softmax")
        elif isinstance(operation, keras.layers.Dense | keras.layers.Activation):
            activations.append(keras.activations.serialize(operation.activation))
        elif not isinstance(operation, keras.layers.Identity):
            break
        activations = [name for name in activations if name != "linear"]
        if isinstance(operation, keras.layers.Dense):
            if len(inputs.shape) == 2 and len(activations) <= 1:
                return operation, inputs, next(iter(activations), "linear")
            break
        outputs = inputs
    raise ValueError(
        f"For a shared head, {model.name!r} must end in one Dense layer on (batch, features), with "
        f"at most one activation. It ends in {type(calls[-1][0]).__name__}."
    )
