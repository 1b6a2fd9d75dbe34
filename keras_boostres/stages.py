"""A boosted model, stopped early."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol, cast, runtime_checkable

import keras
import numpy as np

from keras_boostres import _subjects as subjects
from keras_boostres._backend.keras_internals import graph_of
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_integer
from keras_boostres._conversion.equivalence import check_equivalent, runner_of
from keras_boostres._typing import Rates
from keras_boostres.graphs import residuals
from keras_boostres.graphs.replay import symbolic_inputs
from keras_boostres.layers.residual import thetas_of


@runtime_checkable
class Staged(Protocol):
    """A model or layer that is a sequence of stages, of which every prefix is a model."""

    def count_stages(self) -> int: ...

    def truncated(self, stages: int) -> keras.Layer: ...

    def stage_rates(self) -> Rates: ...


def as_staged(part: keras.Layer) -> Staged:
    return part if isinstance(part, Staged) else _StagedGraph(part)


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
    exposure = subjects.exposure(model, x)
    x, inner = subjects.inputs(model, x), subjects.keras_model(model)
    stages = range(1, count_stages(inner) + 1) if stages is None else stages
    outputs = np.stack([in_chunks(truncate(inner, stage), x) for stage in stages])
    return subjects.in_target_units(model, outputs, exposure)


def truncate(model: Any, stages: int) -> Any:
    """A smaller, faster, uncompiled model, or estimator, that stops after `stages` stages.

    Shared-head models, GrowNet and imported boosters were trained to predict at every stage. Other
    residual networks were not: their later branches are just left out, and the head reads the
    rest. The result may share layers with `model`. At full depth it is compared with `model` on
    the same rows, and a difference raises a `ValueError`.
    """
    check_integer("stages", stages, 1, count_stages(model))
    shorter = as_staged(subjects.keras_model(model)).truncated(int(stages))
    if stages == count_stages(model):
        _check_whole(subjects.keras_model(model), shorter)
    return subjects.with_keras_model(model, shorter)


def count_stages(model: Any) -> int:
    """The residual modules, learners, trees of a forest, or rounds of imported trees in use.

    An estimator has those of its longest network, and each keeps the same fraction of every member.
    """
    stages = as_staged(subjects.keras_model(model)).count_stages()
    if not stages:
        raise ValueError(
            f"{model!r} has no stages: it is not a boosted model, or is not yet fitted."
        )
    return stages


def _check_whole(model: keras.Model, truncated: keras.Model) -> None:
    inputs = symbolic_inputs(model)
    whole: Any = getattr(model, "without_exits", model)
    check_equivalent(
        runner_of(whole, inputs),
        runner_of(truncated, inputs),
        keras.tree.flatten(inputs),
        subject="The model at full depth",
        advice="Use the model itself, which needs no truncation at this depth.",
    )


@dataclasses.dataclass
class _StagedGraph:
    """Any other model: its stages are its forest's, its residual additions, or a nested model's."""

    model: Any

    def count_stages(self) -> int:
        inner = self._staged_part()
        return as_staged(inner).count_stages() if inner else self._count_additions()

    def truncated(self, stages: int) -> keras.Layer:
        if inner := self._staged_part():
            return residuals.with_layer(self.model, inner, as_staged(inner).truncated(stages))
        return residuals.first_branches(self.model, stages)

    def stage_rates(self) -> Rates:
        inner = self._staged_part()
        return thetas_of(self.model) or (as_staged(inner).stage_rates() if inner else [])

    def _count_additions(self) -> int:
        if not isinstance(self.model, keras.Function):
            return 0
        return len(residuals.residual_branches(cast(keras.Model, self.model))[1])

    def _staged_part(self) -> Any:
        parts = self.model.layers if graph_of(self.model) else []
        forests = [p for p in parts if not isinstance(p, keras.Model) and isinstance(p, Staged)]
        if forest := next((each for each in forests if each.count_stages()), None):
            return forest
        models = [part for part in parts if isinstance(part, keras.Model)]
        if not models or self._count_additions():
            return None
        return next((each for each in reversed(models) if as_staged(each).count_stages()), None)
