"""`kb.boostify`, which adds shrinkage and a shared head to a user's own ResNet."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_boostres._backend.keras_internals import Call, graph_of, producer_of
from keras_boostres._outputs import Logits, logits_for
from keras_boostres._typing import Tensor
from keras_boostres.graphs.copies import Copier
from keras_boostres.graphs.equivalence import check_same_model
from keras_boostres.graphs.replay import (
    UniqueNames,
    calls_between,
    is_addition,
    name_uniquely,
    new_inputs,
    padding_masks,
    replay,
    symbolic_inputs,
    with_preprocessing,
)
from keras_boostres.graphs.residuals import ResidualFinder, after_activation, count_kernels
from keras_boostres.layers import SharedHead, ShrinkageAdd
from keras_boostres.layers.image_input import share_class_names
from keras_boostres.layers.shared_head import (
    Adapter,
    ModuleWeights,
    ReadOut,
    SharedClassifier,
    loss_weights,
)
from keras_boostres.models.shared_head_model import SharedHeadModel


def boostify(
    model: keras.Model,
    *,
    theta_bounds: Sequence[float] | None = None,
    shared_head: bool = False,
    module_weights: ModuleWeights = "rising",
    distillation: float = 0.0,
    sample_data: Any = None,
) -> keras.Model:
    """Return a copy of a functional ResNet with a `ShrinkageAdd` at every residual addition.

    The copy has the same weights and every theta at 0, so it predicts the same until it is trained.
    Before it is returned, both models are run on the same rows to confirm that.

    An addition is residual when its two inputs have one shape and fork from one tensor, and one of
    them, the skip, has passed through fewer kernels since. Other additions stay as they are. Nested
    functional models are searched too, but the inside of a layer's `call` is not.

    The copy keeps masks, lookup tables, tied and frozen weights, penalties, constraints and
    quantisation. A KerasHub image classifier's preprocessing becomes part of it.

    Args:
        model: A functional or Sequential model. It is left unchanged.
        theta_bounds: The interval that each theta stays in. Defaults to `(0, 1)`.
        shared_head: Whether the model's last Dense layer also reads every earlier residual block,
            through a small adapter, with the compiled loss applied to each read-out. If `model` is
            frozen, `fit` then trains the adapters alone. A model that ends in a `SharedHead` keeps
            that layer, and gains the loss and the stages.
        module_weights: With `shared_head`, the blocks' loss weights, as in `kb.zoo.resnet`.
        distillation: With `shared_head`, the share of each earlier read-out's loss that comes from
            the last one's prediction, and not from the labels.
        sample_data: A few real inputs to compare the models on, if `model` refuses made-up ones.

    Raises:
        ValueError: If the model has no residual addition, or the copy predicts differently.

    Example:
        >>> x = keras.Input((4,))
        >>> model = keras.Model(x, x + keras.layers.Dense(4)(x))
        >>> kb.boostify(model).count_params() - model.count_params()  # one theta
        1

    Reference: Siu, "Residual Networks Behave Like Boosting Algorithms", 2019.
    """
    if graph_of(model) is None:
        raise ValueError(
            "boostify takes a functional or built Sequential model, whose graph it can read. "
            f"Received: {type(model).__name__}."
        )
    if not shared_head and (distillation or str(module_weights) != "rising"):
        raise ValueError("`module_weights` and `distillation` need shared_head=True.")
    source = with_preprocessing(model)
    copier = _BoostingCopier(source, theta_bounds)
    boosted = copier(source)
    if shared_head:
        boosted = _with_shared_head(boosted, module_weights, distillation, logits_for(source))
    elif not copier.additions:
        raise _no_residuals_error(model)
    if len(source.outputs[0].shape) > len(boosted.outputs[0].shape):  # it ends in a SharedHead
        source = keras.Model(symbolic_inputs(source), source.outputs[0][:, -1])
    advice = "A layer or a `call` of your own may use something that Keras does not track."
    inputs = graph_of(boosted).input
    check_same_model(source, boosted, inputs, "The boosted copy", advice, sample_data)
    return boosted


class _BoostingCopier(Copier):
    """Copies a model, with a `ShrinkageAdd` in place of each residual addition.

    Nested models are changed too, and the theta of a frozen block is frozen. A graph that is only
    an attribute of some layer is copied as it is, since that layer's config would lose the change.
    """

    def __init__(self, model: keras.Model, theta_bounds: Sequence[float] | None) -> None:
        super().__init__()
        self.theta_bounds, self.additions = theta_bounds, 0
        self._graphs = {id(graph) for graph in _graphs_with_additions(model)}
        self._is_in_frozen_block = False

    def changes(self, graph: keras.Model) -> bool:
        return id(graph) in self._graphs

    def caller_for(self, graph: keras.Model) -> Any:
        if not self.changes(graph):
            return super().caller_for(graph)
        finder, names = ResidualFinder(), UniqueNames()

        def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            sides = finder.skip_and_branch(operation, *args, **kwargs)
            if sides and not isinstance(operation, ShrinkageAdd) and "float" in sides[0].dtype:
                self.additions += 1
                # One Add layer may serve several blocks; each needs a theta and a name of its own.
                return finder.call(
                    self._shrinkage_like(operation, sides, names.take(operation.name)), sides
                )
            if count_kernels(operation):
                self._is_in_frozen_block = not operation.trainable_weights
            return finder.call(operation, *args, **kwargs)

        return call

    def _shrinkage_like(self, addition: Any, sides: list[Tensor], name: str) -> ShrinkageAdd:
        """Return a `ShrinkageAdd` with the dtype and the masking of an `Add` layer or of `+`."""
        if isinstance(addition, keras.Layer):
            options = {
                "trainable": addition.trainable,
                "dtype": addition.dtype_policy,
                "activity_regularizer": addition.activity_regularizer,
            }
        else:
            dtype = keras.backend.result_type(*(side.dtype for side in sides))
            options = {
                "trainable": not self._is_in_frozen_block,
                "dtype": f"mixed_{dtype}" if dtype in ("float16", "bfloat16") else dtype,
                "keep_mask": False,
            }
        return ShrinkageAdd(theta_bounds=self.theta_bounds, name=name, **options)


def _graphs_with_additions(layer: Any) -> list[keras.Model]:
    """Return the graphs, this one and those nested in it, that have an addition at any depth."""
    if (graph := graph_of(layer)) is None:
        return []
    nested = [each for operation in graph.operations for each in _graphs_with_additions(operation)]
    return [graph, *nested] if nested or any(map(is_addition, graph.operations)) else []


def _with_shared_head(
    model: keras.Model, module_weights: ModuleWeights, distillation: float, awaited: str | None
) -> keras.Model:
    """Return a flat model with a shared head. It takes over the layers of `model`, a copy.

    `awaited` is the activation that the model's output is logits for, if it is known to be logits.
    """
    # The result must be trainable for the sake of its adapters, so each layer is frozen by itself.
    if not model.trainable:
        model.trainable = False
    inputs = new_inputs(model)
    outputs = replay(model, inputs)
    if not isinstance(outputs, keras.KerasTensor):
        raise ValueError(f"For a shared head, {model.name!r} must have one output.")

    read_out = producer_of(outputs).operation
    if isinstance(read_out, ReadOut):  # the head is shared already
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
        last = ReadOut(activation, weights, distillation, awaited, dtype="float32", name="read_out")
        outputs = last(logits)

    name_uniquely(inputs, outputs)
    shared = SharedHeadModel(inputs, outputs, name=model.name)
    share_class_names(model, shared)
    return shared


def _no_residuals_error(model: keras.Model) -> ValueError:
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
        raise _no_residuals_error(model)
    masks, adapted = padding_masks(calls), []
    for number, block in enumerate(after_activation(sums[:-1], calls), 1):
        adapter = Adapter(features.shape[-1], dtype="float32", name=f"adapter_{number}")
        adapted.append(adapter(block, mask=masks.get(id(block))))

    link = _activation_of(dense)
    if activation != "linear" or link not in ("softmax", "sigmoid"):
        link = "linear"  # the Dense layer keeps its own activation
    shared = SharedClassifier(dense, link, dtype="float32", name=dense.name)
    return shared([*adapted, features]), activation if link == "linear" else link


def _head_of(model: keras.Model, outputs: Tensor) -> tuple[Call, str]:
    """Return the node of the last Dense or SharedHead layer, and the activation after it."""
    call, activations = producer_of(outputs), list[str]()
    while type(call.operation) in (
        Logits,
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
    """Return the name of the activation that a layer applies."""
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    name = keras.activations.serialize(getattr(layer, "activation", keras.activations.linear))
    return name if isinstance(name, str) else name["config"]
