"""Growth by training one part of a model at a time, and BoostResNet, which grows so."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import keras
from keras import ops

from keras_boostres._backend.ops import has_strategy, replica_count, replica_sum
from keras_boostres._checks import check_integer
from keras_boostres._typing import Rates, Shape, Tensor
from keras_boostres.data.passes import Passes
from keras_boostres.models.base import output_layout
from keras_boostres.models.growing_model import GrowingModel, Logs

# PaddingAware is a plain mixin at run time, because Keras rewrites every Model among the bases of a
# class that is used functionally.
if TYPE_CHECKING:
    _Model = keras.Model
else:
    _Model = object


class PaddingAware(_Model):
    """Leaves out of the mean loss the rows of weight 0 that pad batches under a strategy."""

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if sample_weight is not None and has_strategy():
            rows = ops.sum(ops.ones_like(sample_weight)) * replica_count()
            sample_weight = sample_weight * rows / ops.maximum(_real_rows(sample_weight), 1.0)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def test_step(self, *args: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(args[-1])
        if weights is None or not has_strategy():
            return super().test_step(*args)
        y_pred = self(x, training=False)
        loss = self.compute_loss(x, y, y_pred, weights, training=False) * replica_count()
        self.metrics[0].update_state(loss, _real_rows(weights))  # Keras's "loss"
        return self.compute_metrics(x, y, y_pred, weights)


class Part(PaddingAware, keras.Model):
    """The functional model that one round trains."""


def _real_rows(weights: Tensor) -> Tensor:
    """Count the rows that are not padding, over all replicas."""
    return replica_sum(ops.sum(ops.cast(weights > 0, "float32")))


class StagewiseModel(PaddingAware, GrowingModel):
    """A growing model that trains on its compiled loss, with a fresh optimizer each round."""

    def __init__(self, passes_per_round: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_integer("passes_per_round", passes_per_round)
        self.passes_per_round = passes_per_round

    def compile_part(self, part: Part) -> None:
        """Compile a part as this model is compiled, with an optimizer of its own."""
        part.compile(
            self.fresh_optimizer(part.trainable_variables),
            self.loss,
            run_eagerly=self.run_eagerly,
            steps_per_execution=self.steps_per_execution,
            jit_compile=self.jit_compile,
        )

    def train_part(self, part: Part, passes: Passes, callback: keras.callbacks.Callback) -> None:
        """Give a compiled part the passes of the current round."""
        first = int(self.rounds.numpy()) * self.passes_per_round
        for number in range(first, first + self.passes_per_round):
            self.train_pass(part, passes.batches(number), callback)

    def scores_on(self, passes: Passes) -> Logs:
        """Return the loss and the metrics on the training data."""
        return self.evaluate(passes.each_row_once(), verbose=0, return_dict=True)


@keras.saving.register_keras_serializable(package="keras_boostres")
class BoostResNet(StagewiseModel):
    """A residual network trained block by block.

    Round k trains block k, which adds to the stream, with a linear classifier on the stream's
    mean over any spatial axes. Earlier blocks stay fixed. The next round starts from that
    classifier and overwrites it, so only the last one is kept. Rounds past the last block train
    that block again. See "Learning Deep ResNet Blocks Sequentially using Boosting Theory" (Huang
    and others, 2018).

    Args:
        blocks: The residual branches, which are layers whose output has their input's shape.
        num_classes: The number of classes to give probabilities for, or None for regression.
        stem: A layer before the first block, trained with it.
        num_outputs: The number of a regression's targets.
        passes_per_round: The number of passes over the data for each block.

    Example:
        >>> blocks = [kb.layers.NeuralTree(2, 4) for _ in range(3)]
        >>> kb.models.BoostResNet(blocks, 2)(np.ones((5, 4))).shape[-1]
        2
    """

    config_names = ("blocks", "num_classes", "stem", "num_outputs", "passes_per_round")

    def __init__(
        self,
        blocks: Sequence[keras.Layer],
        num_classes: int | None,
        *,
        stem: keras.Layer | None = None,
        num_outputs: int = 1,
        passes_per_round: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(passes_per_round, **kwargs)
        if not blocks or not all(isinstance(block, keras.Layer) for block in blocks):
            raise ValueError(f"`blocks` must be a list of Keras layers. Received: {blocks!r}.")
        self.num_classes, self.num_outputs = num_classes, num_outputs
        self.stem = stem or keras.layers.Identity()
        self.blocks = list(blocks)
        self.head = keras.layers.Dense(*output_layout(num_classes, num_outputs), dtype="float32")
        self.stages = self.add_counter("stages")  # blocks in use

    def build(self, input_shape: Shape) -> None:
        self._first_blocks(keras.Input(input_shape[1:]), len(self.blocks))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = self.stem(inputs, training=training)
        for index, block in enumerate(self.blocks):
            x = ops.where(index < self.stages, x + block(x, training=training), x)
        return self._classify(x)

    def planned_rounds(self) -> int:
        return len(self.blocks)

    def train_rounds(self, passes: Passes, callback: keras.callbacks.Callback) -> Iterator[Logs]:
        inputs = keras.Input(passes.row_shape())
        if not self.built:
            self.build(inputs.shape)
        while True:
            stages = min(self.count_stages() + 1, len(self.blocks))
            self.stages.assign(stages)
            part = Part(inputs, self._first_blocks(inputs, stages))
            earlier = [self.stem, *self.blocks[: stages - 1]] if stages > 1 else []
            frozen = [layer for layer in earlier if layer.trainable]
            for layer in frozen:
                layer.trainable = False
            try:
                self.compile_part(part)
                self.train_part(part, passes, callback)
            finally:
                for layer in frozen:
                    layer.trainable = True
            yield self.scores_on(passes)

    def count_stages(self) -> int:
        """Return the number of blocks that have been trained."""
        return int(self.stages.numpy())

    def stage_rates(self) -> Rates:
        """Return no rates, since every block is added in full."""
        return []

    def truncated(self, stages: int) -> Self:
        """Return a model of the first `stages` blocks, which it shares, and the last classifier."""
        options = {"num_outputs": self.num_outputs, "passes_per_round": self.passes_per_round}
        copy = type(self)(self.blocks[:stages], self.num_classes, stem=self.stem, **options)
        copy.build(self.get_build_config()["input_shape"])
        copy.head.set_weights(self.head.get_weights())
        copy.stages.assign(stages)
        copy.rounds.assign(stages)
        return copy

    def _first_blocks(self, inputs: Tensor, count: int) -> Tensor:
        x = self.stem(inputs)
        for block in self.blocks[:count]:
            branch = block(x)
            if branch.shape != x.shape:
                raise ValueError(
                    f"A block must keep its input's shape, {x.shape}; a `stem` can set that. "
                    f"{block.name} gives {branch.shape}."
                )
            x = x + branch
        return self._classify(x)

    def _classify(self, x: Tensor) -> Tensor:
        spatial = tuple(range(1, len(x.shape) - 1))
        return self.head(ops.mean(x, axis=spatial) if spatial else x)
