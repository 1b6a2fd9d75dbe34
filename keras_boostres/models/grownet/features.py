"""How GrowNet's inputs become the rows that its learners read."""

import math
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_boostres._typing import Tensor


class StemLayout:
    """What a stem takes and gives.

    Attributes:
        inputs: Its symbolic inputs.
        width: Features a row, for each member.
    """

    def __init__(self, stem: keras.Model, num_features: int | None, members: int) -> None:
        if not isinstance(stem, keras.Model):
            raise ValueError(f"`stem` must be a Keras model. Received: {type(stem).__name__}.")
        # While a file loads, Keras puts off building what is nested.
        is_unbuilt = isinstance(stem, keras.Sequential) and stem.layers and not stem.built
        if is_unbuilt and (shape := stem.get_config()["layers"][0]["config"].get("batch_shape")):
            stem.build(shape)
        if isinstance(stem, keras.Function):
            self.inputs = stem.input
        elif inputs := getattr(stem, "inputs", None):
            self.inputs = inputs[0]
        elif num_features is not None:
            self.inputs = keras.Input((num_features,), name="features")
        else:
            raise ValueError(
                f"The inputs of {stem.name!r} are unknown. Start it with a `keras.Input`, or give "
                "the width of its one input as `num_features`."
            )
        shapes = [output.shape[1:] for output in keras.tree.flatten(stem(self.inputs))]
        if any(None in shape for shape in shapes):
            raise ValueError(f"Pool the stem's output to a fixed size. Received: {shapes}.")
        if members > 1 and any(len(shape) < 2 or shape[0] != members for shape in shapes):
            raise ValueError(
                f"With members={members} the stem must give (rows, {members}, features), as "
                f"kb.layers.EnsembleDense does. It gives a row the shapes {shapes}."
            )
        self.widths = [math.prod(shape) // members for shape in shapes]
        self.width = sum(self.widths)

    @property
    def takes_rows(self) -> bool:
        """Whether it takes one matrix, so that a third axis means lists of rows."""
        return not keras.tree.is_nested(self.inputs) and len(self.inputs.shape) == 2

    def named(self, x: Any) -> Any:
        """A list of arrays, one an input, as a dict."""
        if isinstance(x, list | tuple) and isinstance(self.inputs, list | tuple):
            return dict(zip((each.name for each in self.inputs), x, strict=True))
        return x

    def arguments(self, x: Any) -> Any:
        """`x`, in the structure and ranks of the stem's inputs."""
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
        if self.takes_rows and len(parts[0].shape) == 3:
            parts = [ops.reshape(parts[0], (-1, parts[0].shape[-1]))]
        return keras.tree.pack_sequence_as(self.inputs, parts)

    def rows(self, outputs: Any) -> Tensor:
        """`(rows * members, width)`."""
        parts = zip(keras.tree.flatten(outputs), self.widths, strict=True)
        return ops.concatenate([ops.reshape(part, (-1, width)) for part, width in parts], axis=1)
