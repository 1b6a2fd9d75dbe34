"""A boosted model, stopped early."""

from typing import Any

import keras
import numpy as np

from keras_boostres._checks import check_integer
from keras_boostres._residuals import ResidualFinder
from keras_boostres.layers import NeuralTree
from keras_boostres.layers.read_out import ReadOut
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.models import AdaNet, BoostResNet, GrowNet, OnlineBoosting
from keras_boostres.models.shared_head_model import SharedHeadModel
from keras_boostres.trees.truncation import first_rounds


def staged_predict(model: keras.Model, x: Any, *, batch_size: int = 256) -> np.ndarray:
    """`(stages, rows, outputs)`: what `truncate` predicts at each stage, the last as `predict`.

    Example:
        >>> model = kb.zoo.resnet_dt_shared(4, 3, num_trees=2)
        >>> kb.staged_predict(model, np.ones((5, 4))).shape
        (2, 5, 3)
    """
    rows = np.asarray(x)
    batches = [
        keras.ops.convert_to_tensor(b)
        for b in np.split(rows, range(batch_size, len(rows), batch_size))
    ]
    # Called eagerly: a trace for each stage would take longer than the arithmetic.
    shortened = (truncate(model, stage) for stage in range(1, count_stages(model) + 1))
    return np.stack(
        [np.concatenate([keras.ops.convert_to_numpy(m(b)) for b in batches]) for m in shortened]
    )


def truncate(model: keras.Model, stages: int) -> keras.Model:
    """A smaller, faster, uncompiled model that stops after `stages` stages.

    A stage is a residual module, a learner, a tree of a forest, or a round of imported trees.
    Shared-head models, GrowNet and imported boosters were trained to predict at every stage. Other
    residual networks were not: their later branches are just left out, and the head reads the
    rest. The result may share layers with `model`.
    """
    check_integer("stages", stages, 1, count_stages(model))
    if hasattr(model, "truncated"):
        return model.truncated(stages)
    if isinstance(model, SharedHeadModel):
        return _first_read_outs(model, stages)
    if forest := _forest_in(model):
        smaller = _first_trees(forest, stages)
        return keras.models.clone_model(
            keras.Model(model.input, model.output),
            clone_function=lambda layer: smaller if layer is forest else layer,
        )
    return _without_later_branches(model, stages)[0]


def count_stages(model: keras.Model) -> int:
    if isinstance(model, GrowNet | BoostResNet):
        stages = int(model.stages.numpy())
    elif isinstance(model, AdaNet):
        stages = sum(weight != 0 for weight in model.mixture_weights)
    elif isinstance(model, OnlineBoosting):
        stages = len(model.learners)
    elif isinstance(model, SharedHeadModel):
        stages = len(model.layers[-1].module_weights)
    elif not isinstance(model, keras.Function):
        stages = 0
    elif forest := _forest_in(model):
        stages = forest.num_rounds if isinstance(forest, TreeEnsemble) else forest.node.num_trees
    else:
        stages = _without_later_branches(model, 0)[1]
    if not stages:
        raise ValueError(
            f"{model!r} has no stages: it is not a boosted model, or is not yet fitted."
        )
    return int(stages)


def _first_read_outs(model: SharedHeadModel, stages: int) -> keras.Model:
    head, read_out = model.layers[-2:]
    weights = read_out.module_weights[:stages]
    last = ReadOut(read_out.activation, weights, dtype="float32", name=read_out.name)

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        return head(args[0][:stages]) if operation is head else operation(*args, **kwargs)

    return keras.models.clone_model(
        SharedHeadModel(model.input, model.output, name=model.name),
        clone_function=lambda layer: last if layer is read_out else layer,
        call_function=call,
    )


def _forest_in(model: keras.Model) -> Any:
    for layer in model.layers:
        if isinstance(layer, TreeEnsemble) or (
            isinstance(layer, NeuralTree) and layer.node.num_trees
        ):
            return layer
    return None


def _first_trees(forest: NeuralTree | TreeEnsemble, count: int) -> keras.Layer:
    if isinstance(forest, TreeEnsemble):
        return first_rounds(forest, count)
    smaller = NeuralTree.from_config({**forest.get_config(), "num_trees": count})
    smaller.build(forest.get_build_config()["input_shape"])
    smaller.set_weights([weight[:count] for weight in forest.get_weights()])
    return smaller


def _without_later_branches(model: keras.Model, stages: int) -> tuple[keras.Model, int]:
    """The model with only its first residual additions, and how many it had."""
    finder, count = ResidualFinder(), 0

    def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal count
        sides = finder.skip_and_branch(operation, *args, **kwargs)
        count += sides is not None
        return sides[0] if sides and count > stages else finder.call(operation, *args, **kwargs)

    plain = keras.Model(model.input, model.output, name=model.name)
    shorter = keras.models.clone_model(plain, clone_function=lambda same: same, call_function=call)
    return shorter, count
