"""A boosted model, stopped early."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_boostres._checks import check_integer
from keras_boostres._eager import in_chunks
from keras_boostres.inspection import graphs, subjects
from keras_boostres.layers import NeuralTree
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.models import AdaNet, BoostResNet, GrowNet, OnlineBoosting
from keras_boostres.models.shared_head_model import SharedHeadModel
from keras_boostres.trees.truncation import first_rounds


def staged_predict(model: Any, x: Any, *, stages: Iterable[int] | None = None) -> np.ndarray:
    """`(stages, rows, outputs)`: what `truncate` predicts at each stage, the last as `predict`.

    Args:
        model: A boosted model, or a fitted estimator; a classifier gives its probabilities.
        x: Its inputs.
        stages: Only these stages, counted from 1. Each costs one pass of its truncated model.

    Example:
        >>> model = kb.zoo.resnet_dt_shared(4, 3, num_trees=2)
        >>> kb.staged_predict(model, np.ones((5, 4))).shape
        (2, 5, 3)
    """
    x, model = subjects.inputs(model, x), subjects.keras_model(model)
    stages = range(1, count_stages(model) + 1) if stages is None else stages
    return np.stack([in_chunks(truncate(model, stage), x) for stage in stages])


def truncate(model: Any, stages: int) -> Any:
    """A smaller, faster, uncompiled model, or estimator, that stops after `stages` stages.

    Shared-head models, GrowNet and imported boosters were trained to predict at every stage. Other
    residual networks were not: their later branches are just left out, and the head reads the
    rest. The result may share layers with `model`.
    """
    check_integer("stages", stages, 1, count_stages(model))
    shorter = first_stages(subjects.keras_model(model), int(stages))
    if isinstance(model, keras.Model):
        return shorter
    estimator = copy.copy(model)
    estimator.model_, estimator.encoder_ = shorter, copy.deepcopy(model.encoder_)
    return estimator


def count_stages(model: Any) -> int:
    """The residual modules, learners, trees of a forest, or rounds of imported trees in use.

    An estimator has those of its longest network, and each keeps the same share of every member.
    """
    stages = stages_of(subjects.keras_model(model))
    if not stages:
        raise ValueError(
            f"{model!r} has no stages: it is not a boosted model, or is not yet fitted."
        )
    return stages


@functools.singledispatch
def stages_of(part: keras.Layer) -> int:
    """The stages of a model or layer, or 0. Packages above this one register their own."""
    match part:
        case GrowNet() | BoostResNet():
            return int(part.stages.numpy())
        case AdaNet():
            return int(np.count_nonzero(part.mixture_weights))
        case OnlineBoosting():
            return len(part.learners)
        case TreeEnsemble():
            return part.num_rounds
        case NeuralTree():
            return part.node.num_trees or 0
        case SharedHeadModel():
            return len(part.layers[-1].module_weights)
        case keras.Function():
            forest = _forest_in(part)
            return stages_of(forest) if forest else len(graphs.residual_branches(part)[1])
    return 0


@functools.singledispatch
def first_stages(part: keras.Layer, stages: int) -> keras.Layer:
    """The cut that goes with `stages_of`."""
    match part:
        case GrowNet() | BoostResNet() | AdaNet() | OnlineBoosting():
            return part.truncated(stages)
        case TreeEnsemble():
            return first_rounds(part, stages)
        case NeuralTree():
            return _first_trees(part, stages)
        case SharedHeadModel():
            return graphs.first_read_outs(part, stages)
    if forest := _forest_in(part):
        return graphs.with_layer(part, forest, first_stages(forest, stages))
    return graphs.first_branches(part, stages)


def _forest_in(model: keras.Model) -> keras.Layer | None:
    forests = (layer for layer in model.layers if isinstance(layer, TreeEnsemble | NeuralTree))
    return next((forest for forest in forests if stages_of(forest)), None)


def _first_trees(forest: NeuralTree, count: int) -> NeuralTree:
    smaller = NeuralTree.from_config({**forest.get_config(), "num_trees": count})
    smaller.build(forest.get_build_config()["input_shape"])
    smaller.set_weights([weight[:count] for weight in forest.get_weights()])
    return smaller
