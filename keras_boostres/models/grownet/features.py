"""How GrowNet's inputs become the rows that its learners read: scaled, or through a stem.

The two classes have the same members. They are dataclasses and not layers, so that the scaler and
the stem stay the model's own layers, under the names that saved files give them.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import keras
from keras import ops

from keras_boostres._typing import Tensor
from keras_boostres.layers.scaling import InputScaler


@dataclasses.dataclass(eq=False)
class ScaledFeatures:
    """A matrix of `width` numeric columns, which `scaler` standardises if `is_scaled`."""

    scaler: InputScaler
    width: int
    is_scaled: bool

    takes_matrix = True

    def variables(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        """Return what the corrective step trains and what it otherwise updates, which is none."""
        return [], []

    def as_inputs(self, x: Any) -> Any:
        """Return the only input, which a dataset may give under a name."""
        if not isinstance(x, Mapping):
            return x
        if len(x) != 1:
            raise ValueError(
                f"For several named inputs, give GrowNet a `stem`. Received: {list(x)}."
            )
        return next(iter(x.values()))

    def rows(self, inputs: Any, training: bool) -> Tensor:
        """Return `(rows, width)` features."""
        rows = self._raw_rows(inputs)
        return self.scaler(rows, training=False) if self.is_scaled else rows

    def stateless_rows(self, inputs: Any, weights: list[Tensor]) -> tuple[Tensor, list, list]:
        """Return the rows of a training step, with no new state and no losses."""
        return self.rows(inputs, training=True), [], []

    def adapt(self, inputs: Any, condition: Tensor = True) -> None:
        """Take these inputs into the scaling if `condition`, which may be a tensor, holds."""
        # The scaler ignores NaN, which spares a traced step a branch.
        self.scaler.adapt(ops.where(condition, self._raw_rows(inputs), float("nan")))

    def _raw_rows(self, inputs: Any) -> Tensor:
        inputs = self.as_inputs(inputs)
        if inputs.shape[-1] != self.width:
            raise ValueError(
                f"This GrowNet takes {self.width} features. Received shape: {inputs.shape}."
            )
        return ops.reshape(ops.cast(inputs, "float32"), (-1, self.width))


@dataclasses.dataclass(eq=False)
class StemFeatures:
    """The flattened outputs of a user's model.

    Attributes:
        inputs: The stem's symbolic inputs.
        widths: The features that each of the stem's outputs gives one member of the ensemble.
    """

    stem: keras.Model
    inputs: Any
    widths: tuple[int, ...]

    @classmethod
    def from_stem(cls, stem: keras.Model, num_features: int | None, members: int) -> Self:
        """Check that the stem's outputs suit the learners, and note their sizes."""
        inputs = stem_inputs(stem, num_features)
        shapes = [output.shape[1:] for output in keras.tree.flatten(stem(inputs))]
        if any(None in shape for shape in shapes):
            raise ValueError(f"Pool the stem's output to a fixed size. Received: {shapes}.")
        if members > 1 and any(len(shape) < 2 or shape[0] != members for shape in shapes):
            raise ValueError(
                f"With members={members} the stem must give (rows, {members}, features), as "
                f"kb.layers.EnsembleDense does. It gives a row the shapes {shapes}."
            )
        return cls(stem, inputs, tuple(math.prod(shape) // members for shape in shapes))

    @property
    def width(self) -> int:
        """The features of a row, for each member of the ensemble."""
        return sum(self.widths)

    @property
    def takes_matrix(self) -> bool:
        """Whether the stem takes one matrix, so that a third axis means lists of rows."""
        return not keras.tree.is_nested(self.inputs) and len(self.inputs.shape) == 2

    def variables(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        """Return what the corrective step trains, and what it otherwise updates."""
        return self.stem.trainable_variables, self.stem.non_trainable_variables

    def as_inputs(self, x: Any) -> Any:
        """Return a list of arrays as a dict by the inputs' names, and anything else as it is."""
        if isinstance(x, list | tuple) and isinstance(self.inputs, list | tuple):
            return dict(zip((each.name for each in self.inputs), x, strict=True))
        return x

    def rows(self, inputs: Any, training: bool) -> Tensor:
        """Return `(rows * members, width)` features."""
        return self._flattened(self.stem(self._arguments(inputs), training=training))

    def stateless_rows(self, inputs: Any, weights: list[Tensor]) -> tuple[Tensor, list, list]:
        """Return a training step's rows as a function of `weights`, the new state and losses."""
        state = [ops.copy(variable) for variable in self.stem.non_trainable_variables]
        outputs, state, losses = self.stem.stateless_call(
            weights, state, self._arguments(inputs), return_losses=True, training=True
        )
        return self._flattened(outputs), list(state), losses

    def _arguments(self, x: Any) -> Any:
        """Return `x` in the structure and the ranks of the stem's inputs."""
        symbolic = keras.tree.flatten(self.inputs)
        if isinstance(x, Mapping):
            is_keyed = isinstance(self.inputs, Mapping)
            names = sorted(self.inputs) if is_keyed else [each.name for each in symbolic]
            if absent := [name for name in names if name not in x]:
                raise ValueError(f"The stem's inputs {absent} are not among {list(x)}.")
            x = [x[name] for name in names]
        parts = keras.tree.flatten(x)
        if len(parts) != len(symbolic):
            raise ValueError(f"The stem takes {len(symbolic)} inputs. Received {len(parts)}.")
        if self.takes_matrix and len(parts[0].shape) == 3:
            parts = [ops.reshape(parts[0], (-1, parts[0].shape[-1]))]
        return keras.tree.pack_sequence_as(self.inputs, parts)

    def _flattened(self, outputs: Any) -> Tensor:
        parts = zip(keras.tree.flatten(outputs), self.widths, strict=True)
        return ops.concatenate([ops.reshape(part, (-1, width)) for part, width in parts], axis=1)


def stem_inputs(stem: keras.Model, num_features: int | None) -> Any:
    """Return a stem's symbolic inputs, or a matrix of `num_features` if it declares none."""
    if not isinstance(stem, keras.Model):
        raise ValueError(f"`stem` must be a Keras model. Received: {type(stem).__name__}.")
    # While a file loads, Keras puts off building the models that are nested in it.
    is_unbuilt = isinstance(stem, keras.Sequential) and stem.layers and not stem.built
    if is_unbuilt and (shape := stem.get_config()["layers"][0]["config"].get("batch_shape")):
        stem.build(shape)
    if isinstance(stem, keras.Function):
        return stem.input
    if inputs := getattr(stem, "inputs", None):
        return inputs[0]
    if num_features is None:
        raise ValueError(
            f"The inputs of {stem.name!r} are unknown. Start it with a `keras.Input`, or give "
            "the width of its one input as `num_features`."
        )
    return keras.Input((num_features,), name="features")
