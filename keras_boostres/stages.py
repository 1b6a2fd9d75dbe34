"""The stages of a boosted model: counting them, predicting at each, and cutting a model short."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol, cast, runtime_checkable

import keras
import numpy as np

from keras_boostres._backend.keras_internals import graph_of
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_integer
from keras_boostres._typing import Rates
from keras_boostres.adapters import Estimator, adapter_of
from keras_boostres.graphs import residuals
from keras_boostres.graphs.equivalence import check_same_model
from keras_boostres.graphs.replay import symbolic_inputs
from keras_boostres.layers.residual import thetas_of


@runtime_checkable
class Staged(Protocol):
    """A model or layer that is a sequence of stages, and still predicts without the later ones."""

    def count_stages(self) -> int:
        """Return the number of stages in use."""

    def truncated(self, stages: int) -> keras.Layer:
        """Return a model or layer that has only the first `stages` stages."""

    def stage_rates(self) -> Rates:
        """Return the learned shrinkages or boost rates of the stages."""


def as_staged(part: keras.Layer) -> Staged:
    """Return `part` if it is `Staged`, and otherwise a view that finds stages in its graph."""
    return part if isinstance(part, Staged) else _StagedGraph(part)


def staged_predict(
    model: keras.Model | Estimator, x: Any, *, stages: Iterable[int] | None = None
) -> np.ndarray:
    """Return what a boosted model predicts after each of its stages.

    Args:
        model: A boosted model, or a fitted estimator. A classifier gives its probabilities.
        x: The rows to predict.
        stages: The stages to predict at, counted from 1. Defaults to all. Each costs one pass
            through the model that `kb.truncate` gives for it.

    Returns:
        An array of shape `(stages, rows, outputs)`. At the last stage it equals `predict`.

    Example:
        >>> model = kb.zoo.resnet_dt_shared(4, 3, num_trees=2)
        >>> kb.staged_predict(model, np.ones((5, 4))).shape
        (2, 5, 3)
    """
    adapter = adapter_of(model)
    inputs = adapter.inputs(x)
    stages = range(1, count_stages(model) + 1) if stages is None else stages
    outputs = np.stack([in_chunks(truncate(adapter.model, stage), inputs) for stage in stages])
    return adapter.in_user_units(x, outputs)


def truncate(model: keras.Model | Estimator, stages: int) -> Any:
    """Return a smaller and faster model, or estimator, that stops after its first stages.

    Shared-head models, GrowNet and imported boosters were trained to predict at every stage. Other
    residual networks were not, so they lose more: their later branches are simply left out, and the
    head reads the rest. The result is not compiled, and may share layers with `model`.

    Args:
        model: A boosted model, an early-exit model or a fitted estimator.
        stages: How many stages to keep. If that is all of them, the result is run on the same rows
            as `model`, and a difference raises a `ValueError`.

    Example:
        >>> model = kb.zoo.resnet_dt_shared(4, 3, num_trees=3)
        >>> kb.inspection.count_stages(kb.truncate(model, 2))
        2
    """
    adapter = adapter_of(model)
    all_stages = count_stages(model)
    check_integer("stages", stages, 1, all_stages)
    shorter = as_staged(adapter.model).truncated(int(stages))
    if stages == all_stages:
        source, inputs = adapter.model, symbolic_inputs(adapter.model)
        whole = source.without_exits() if hasattr(source, "without_exits") else source
        advice = "Use the model itself, which needs no truncation at this depth."
        check_same_model(whole, shorter, inputs, "The model at full depth", advice)
    return adapter.with_model(shorter)


def count_stages(model: keras.Model | Estimator) -> int:
    """Return the number of stages that a boosted model uses.

    A stage is a residual block, a GrowNet's learner, a tree of a neural forest, or a round of
    imported trees. An estimator has as many as its longest network, and each of its stages keeps
    the same fraction of every member.

    Args:
        model: A boosted model, or a fitted estimator.

    Example:
        >>> kb.inspection.count_stages(kb.zoo.dndf(4, 3, num_trees=2))
        2
    """
    stages = as_staged(adapter_of(model).model).count_stages()
    if not stages:
        raise ValueError(
            f"{model!r} has no stages: it is not a boosted model, or is not yet fitted."
        )
    return stages


@dataclasses.dataclass
class _StagedGraph:
    """Takes a model's stages from a forest in it, its residual additions, or a nested model."""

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
        """Return the layer that holds the stages, or None if the model's own additions do."""
        parts = self.model.layers if graph_of(self.model) else []
        forests = [p for p in parts if not isinstance(p, keras.Model) and isinstance(p, Staged)]
        if forest := next((each for each in forests if each.count_stages()), None):
            return forest
        models = [part for part in parts if isinstance(part, keras.Model)]
        if not models or self._count_additions():
            return None
        return next((each for each in reversed(models) if as_staged(each).count_stages()), None)
