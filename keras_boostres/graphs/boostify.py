"""Shrinkage and a shared head for a user's own ResNet."""

from collections.abc import Sequence

import keras

from keras_boostres._backend.keras_internals import graph_of
from keras_boostres._conversion.equivalence import check_same_model
from keras_boostres.graphs.copying import BoostingCopier
from keras_boostres.graphs.preprocessing import with_preprocessing
from keras_boostres.graphs.replay import symbolic_inputs
from keras_boostres.graphs.shared_head import no_residuals, with_shared_head
from keras_boostres.layers.read_out import ModuleWeights


def boostify(
    model: keras.Model,
    *,
    theta_bounds: Sequence[float] | None = None,
    shared_head: bool = False,
    module_weights: ModuleWeights = "rising",
    distillation: float = 0.0,
) -> keras.Model:
    """A copy of a functional ResNet with a `ShrinkageAdd` at every residual addition.

    The copy has the same weights and every theta at 0, so it predicts the same until it is
    trained. An addition is residual when its two inputs, of one shape, fork from one tensor and
    one of them, the skip, has met fewer kernels since. Other additions stay as they are. Nested
    functional models are searched too, but not the inside of a layer's `call`. The copy is whole:
    it keeps masks, lookup tables, tied and frozen weights, penalties, constraints and quantisation.
    A KerasHub image classifier's preprocessing becomes part of it. Before the copy is returned,
    both models run on the same rows, and a difference raises a `ValueError`.

    Args:
        model: A functional or Sequential model. It is left unchanged.
        theta_bounds: The interval that each theta stays in. Defaults to `(0, 1)`.
        shared_head: Let the model's last Dense layer also read every earlier residual block,
            through a small adapter, and apply the compiled loss to each read-out. If `model` is
            frozen, `fit` trains the adapters alone. A model that ends in a `SharedHead` keeps that
            layer, and gains the loss and the stages.
        module_weights: With `shared_head`, the blocks' loss weights, as in `kb.zoo.resnet`.
        distillation: With `shared_head`, the part of each earlier read-out's loss that comes from
            the last one's prediction, and not from the labels.

    Example:
        >>> kb.boostify(kb.zoo.resnet20()).count_params()
        274451
    """
    if graph_of(model) is None:
        raise ValueError(
            "boostify takes a functional or built Sequential model, whose graph it can read. "
            f"Received: {type(model).__name__}."
        )
    if not shared_head and (distillation or str(module_weights) != "rising"):
        raise ValueError("`module_weights` and `distillation` need shared_head=True.")
    source = with_preprocessing(model)
    copier = BoostingCopier(source, theta_bounds)
    boosted = copier(source)
    if shared_head:
        boosted = with_shared_head(boosted, module_weights, distillation)
    elif not copier.additions:
        raise no_residuals(model)
    if len(source.outputs[0].shape) > len(boosted.outputs[0].shape):  # it ends in a SharedHead
        source = keras.Model(symbolic_inputs(source), source.outputs[0][:, -1])
    advice = "A layer or a `call` of your own may use something that Keras does not track."
    check_same_model(source, boosted, "The boosted copy", advice)
    return boosted
