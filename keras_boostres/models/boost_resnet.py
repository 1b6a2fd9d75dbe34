from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from keras_boostres._typing import Rates, Shape, Tensor
from keras_boostres.data.passes import Passes
from keras_boostres.models.growing_model import Logs
from keras_boostres.models.padding_aware import Part
from keras_boostres.models.stagewise_model import StagewiseModel
from keras_boostres.models.tasks import output_layout


@keras.saving.register_keras_serializable(package="keras_boostres")
class BoostResNet(StagewiseModel):
    """A residual network trained block by block (Huang et al., 2018).

    Round k trains block k, which adds to the stream, with a linear classifier on the stream's
    mean over any spatial axes. Earlier blocks stay fixed. The next round starts from that
    classifier and overwrites it, so only the last one is kept. Rounds past the last block train
    that block again.

    Args:
        blocks: Residual branches: layers whose output has their input's shape.
        num_classes: Classes to give probabilities for, or None for regression.
        stem: A layer before the first block, trained with it.
        num_outputs: A regression's targets.
        passes_per_round: Passes over the data for each block.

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

    def train_round(self, passes: Passes, callback: keras.callbacks.Callback) -> Logs:
        inputs = keras.Input(passes.batches().element_spec[0].shape[1:])
        if not self.built:
            self.build(inputs.shape)
        stages = min(int(self.stages.numpy()) + 1, len(self.blocks))
        self.stages.assign(stages)
        frozen = [self.stem, *self.blocks[: stages - 1]] if stages > 1 else []
        part = Part(inputs, self._first_blocks(inputs, stages))
        return self.train_part(part, frozen, passes, callback)

    def count_stages(self) -> int:
        return int(self.stages.numpy())

    def stage_rates(self) -> Rates:
        return []

    def truncated(self, stages: int) -> Self:
        """A model of the first `stages` blocks, which it shares, and the last classifier."""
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
