"""AdaNet over neural trees."""

import math
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.prediction import in_chunks
from keras_boostres._checks import check_integer, check_number
from keras_boostres._typing import Rates, Shape, Tensor
from keras_boostres.data.passes import ArrayPasses, Passes, sample_rows
from keras_boostres.graphs.copies import copied
from keras_boostres.layers import NeuralTree
from keras_boostres.layers.scaling import InputScaler
from keras_boostres.models.base import output_layout
from keras_boostres.models.growing_model import Logs
from keras_boostres.models.stagewise import Part, StagewiseModel

# An optimizer moves a variable about one learning rate a step, and a mixture weight needs to
# reach 10 or so before a bounded tree can make a confident logit.
_WEIGHT_UNIT = 10.0
# A new tree's class distributions are almost flat. From a w near 0, the penalty would silence it
# before it had learnt anything.
_FIRST_WEIGHT_FOR_CLASSES = 8.0


class Candidate(keras.layers.Layer):
    """Computes `w * h(x)` for a tree `h` with bounded outputs, at a penalty of `cost * |w|`.

    If `tree` holds several trees, each has its own w, and their terms are added up.
    """

    def __init__(self, tree: NeuralTree, cost: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tree = tree
        shape = (tree.node.num_trees,) if tree.node.num_trees else ()
        penalty = keras.regularizers.L1(cost * _WEIGHT_UNIT)
        self.weight = self.add_weight(shape, "zeros", regularizer=penalty, name="weight")

    def build(self, input_shape: Shape) -> None:
        self.tree.build(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        output = self.tree(inputs)
        bounded = output if self.tree.leaves == "distribution" else ops.tanh(output)
        terms = _WEIGHT_UNIT * ops.expand_dims(self.weight, -1) * bounded
        return ops.sum(terms, axis=1) if self.tree.node.num_trees else terms

    def copy_from(self, candidates: list["Candidate"]) -> None:
        """Give each of this layer's trees the weights of one candidate."""
        each = zip(*(candidate.get_weights() for candidate in candidates), strict=True)
        self.set_weights([np.stack(weights) for weights in each])

    def copy_to(self, candidates: list["Candidate"]) -> None:
        """Give each candidate the weights of one of this layer's trees."""
        stacks = self.get_weights()
        for index, candidate in enumerate(candidates):
            candidate.set_weights([stack[index] for stack in stacks])


@keras.saving.register_keras_serializable(package="keras_boostres")
class AdaNet(StagewiseModel):
    """AdaNet over neural trees: `sum(w_j * h_j(x))`, through a softmax for classes.

    The objective is the compiled loss plus `sum((complexity * r + l1) * |w_j|)`, where r is the
    square root of a tree's number of nodes. Round j trains candidate j alone, and keeps it only
    if the objective on the training rows falls; the first is always kept. Rounds past the last
    candidate, of which `fit` plans one, train all the kept trees together. See "AdaNet: Adaptive
    Structural Learning of Artificial Neural Networks" (Cortes and others, 2017).

    Args:
        num_features: The number of numeric columns.
        num_classes: The number of classes to give probabilities for, or None for regression.
        num_trees: The number of candidates. Their leaves are class distributions, or go through
            tanh.
        depth: The depth of each tree.
        num_outputs: The number of a regression's targets, which should be standardised.
        complexity: The factor on a tree's size in the penalty, the paper's lambda.
        l1: The constant part of the penalty, the paper's beta.
        feature_fraction: The random fraction of the features that each tree reads.
        passes_per_round: The number of passes over the data for each candidate.
        scale_inputs: Standardise the features inside the model. Turn it off if they are already.

    Example:
        >>> model = kb.models.AdaNet(4, num_classes=3, num_trees=2, depth=2)
        >>> model.mixture_weights  # until `fit` has tried the candidates
        [0.0, 0.0]
    """

    config_names = (
        "num_features",
        "num_classes",
        "num_trees",
        "depth",
        "num_outputs",
        "complexity",
        "l1",
        "feature_fraction",
        "passes_per_round",
        "scale_inputs",
    )

    def __init__(
        self,
        num_features: int,
        num_classes: int | None,
        *,
        num_trees: int = 15,
        depth: int = 5,
        num_outputs: int = 1,
        complexity: float = 1e-4,
        l1: float = 1e-4,
        feature_fraction: float = 1.0,
        passes_per_round: int = 20,
        scale_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(passes_per_round, **kwargs)
        check_integer("num_features", num_features)
        check_integer("num_trees", num_trees)
        check_integer("depth", depth)
        check_number("complexity", complexity, ends="[)")
        check_number("l1", l1, ends="[)")
        self.num_features = num_features
        self.num_classes = num_classes
        self.num_trees = num_trees
        self.depth = depth
        self.num_outputs = num_outputs
        self.complexity = complexity
        self.l1 = l1
        self.feature_fraction = feature_fraction
        self.scale_inputs = scale_inputs

        _, activation = output_layout(num_classes, num_outputs)
        self.scaler = InputScaler() if scale_inputs else keras.layers.Identity()
        self.candidates = [self._new_candidate() for _ in range(num_trees)]
        self.link = keras.layers.Activation(activation, dtype="float32")
        self.autocast = False  # raw features need float32 until they are scaled
        self.build((None, num_features))

    @property
    def mixture_weights(self) -> list[float]:
        """Each candidate's w: 0 for one that was discarded or is not yet tried."""
        return [_WEIGHT_UNIT * float(c.weight.numpy()) for c in self.candidates]

    def build(self, input_shape: Shape) -> None:
        self.call(keras.Input(input_shape[1:]))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        scaled = self.scaler(inputs)
        first, *rest = (candidate(scaled) for candidate in self.candidates)
        return self.link(sum(rest, first))

    def planned_rounds(self) -> int:
        return self.num_trees + 1

    def train_rounds(self, passes: Passes, callback: keras.callbacks.Callback) -> Iterator[Logs]:
        if isinstance(self.scaler, InputScaler) and not self.rounds.numpy():
            batches = passes.survey(self.planned_rounds() * self.passes_per_round)
            x, _, _ = sample_rows(batches, is_lists=lambda x: False, keep_features=True)
            self.scaler.adapt(x.astype("float32"))
        if self.rounds.numpy() < self.num_trees:
            yield from self._try_candidates(passes, callback)
        while True:
            kept = self._kept()
            forest = self._new_candidate(len(kept))
            inputs = keras.Input((self.num_features,))
            part = self._compiled_part(inputs, forest(self._frozen_scaler()(inputs)))
            forest.copy_from(kept)
            self.train_part(part, passes, callback)
            forest.copy_to(kept)
            yield self.scores_on(passes)

    def count_stages(self) -> int:
        """Return the number of trees that were kept."""
        return len(self._kept())

    def stage_rates(self) -> Rates:
        """Return the kept trees' mixture weights."""
        return [("mixture weight", np.array([w for w in self.mixture_weights if w]))]

    def truncated(self, stages: int) -> Self:
        """Return a copy that has only the first `stages` of the kept trees."""
        copy = self.from_config({**self.get_config(), "num_trees": stages})
        sources = [self.scaler, *self._kept()[:stages]]
        for source, target in zip(sources, [copy.scaler, *copy.candidates], strict=True):
            target.set_weights(source.get_weights())
        copy.rounds.assign(stages)
        return copy

    def _kept(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.weight.numpy() != 0]

    def _try_candidates(self, passes: Passes, callback: keras.callbacks.Callback) -> Iterator[Logs]:
        """Train each remaining candidate beside the kept ones, and keep it if the objective falls.

        The weights are copied in and out of a single part, so that one trace serves every round.
        Arrays carry the kept trees' logits as a second input, which is computed once a round.
        """
        others = self._new_candidate(self.num_trees)  # those that are not kept have a w of 0
        others.trainable = False
        trial = self._new_candidate(1)
        features = keras.Input((self.num_features,), name="x")
        scaled = self._frozen_scaler()(features)
        kept_logits = keras.Model(features, others(scaled))
        if isinstance(passes, ArrayPasses):
            logits = keras.Input(kept_logits.output_shape[1:], name="kept")
            part = self._compiled_part({"x": features, "kept": logits}, logits + trial(scaled))
        else:
            part = self._compiled_part(features, kept_logits.output + trial(scaled))

        unused_optimizer = self.fresh_optimizer(part.trainable_variables)
        first_weight = _FIRST_WEIGHT_FOR_CLASSES if self.num_classes else 1.0
        best = self.scores_on(passes) if self._kept() else None
        for candidate in self.candidates[int(self.rounds.numpy()) :]:
            others.copy_from(self.candidates)
            trial.copy_from([candidate])
            trial.weight.assign([first_weight / _WEIGHT_UNIT])
            self.restart(part.optimizer, unused_optimizer)
            own_passes = passes
            if isinstance(passes, ArrayPasses):
                x = passes.arrays[0]
                own_passes = passes.with_features({"x": x, "kept": in_chunks(kept_logits, x)})
            self.train_part(part, own_passes, callback)
            trial.copy_to([candidate])
            scores = self.scores_on(passes)
            if best is not None and scores["loss"] >= best["loss"]:
                candidate.weight.assign(0)
            else:
                best = scores
            yield dict(best)

    def _new_candidate(self, num_trees: int | None = None) -> Candidate:
        tree = NeuralTree(
            self.depth,
            self.num_classes or self.num_outputs,
            leaves="distribution" if self.num_classes else "constant",
            num_trees=num_trees,
            feature_fraction=self.feature_fraction,
        )
        return Candidate(tree, cost=self.complexity * math.sqrt(2**self.depth - 1) + self.l1)

    def _frozen_scaler(self) -> keras.Layer:
        scaler = copied(self.scaler)
        scaler.trainable = False
        return scaler

    def _compiled_part(self, inputs: Any, logits: Tensor) -> Part:
        part = Part(inputs, self.link(logits))
        self.compile_part(part)
        return part
