"""The layer that turns an estimator's encoded columns into the inputs of its networks."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import gather
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.scaling import soft_clip

_MIN_BINS = 3  # fewer say little that the number itself does not
_IS_MISSING = -1  # the code of an indicator of missing values
_IS_SPARE = np.inf  # the code of an indicator that waits for a new category


@keras.saving.register_keras_serializable(package="keras_boostres")
class FeatureExpansion(keras.layers.Layer):
    """Encoded columns as the inputs of a network.

    It gives each number, softly clipped; its piecewise-linear encoding (Gorishniy and others,
    2022), which rises from -0.5 to 0.5 across each quantile bin; and indicators of categories and
    of missing values. A missing number reads as its median.

    Args:
        numeric: The features that are numbers.
        num_ramps: The number of bins of all the numbers together. Files store this name.
        num_indicators: The number of indicators.

    Attributes:
        bins: A row of (feature, start, slope) for each bin.
        indicators: A row of (feature, code) for each indicator.
    """

    def __init__(
        self, numeric: Sequence[int], num_ramps: int, num_indicators: int, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.numeric = tuple(numeric)
        self.num_ramps, self.num_indicators = num_ramps, num_indicators
        self.width = len(numeric) + num_ramps + num_indicators
        self.bins = self.add_weight((num_ramps, 3), "zeros", trainable=False, name="bins")
        self.indicators = self.add_weight(
            (num_indicators, 2), "zeros", trainable=False, name="indicators"
        )

    @classmethod
    def fit(
        cls, x: np.ndarray, bins: Mapping[int, int], categories: Mapping[int, int], spare: int
    ) -> Self:
        """Return the expansion of a training matrix.

        Args:
            bins: The number of quantile bins of each feature that gets any.
            categories: The number of categories of each feature that is no number.
            spare: How many indicators to keep for the categories that later updates bring.
        """
        pieces = []
        for feature, count in bins.items():
            edges = _bin_edges(np.nan_to_num(x[:, feature]), count) if count >= _MIN_BINS else ()
            if len(edges) > _MIN_BINS:
                slopes = 1 / np.diff(edges).clip(1e-12)
                pieces += [(feature, *piece) for piece in zip(edges[:-1], slopes, strict=True)]
        indicators: list[Any] = [(f, _IS_MISSING) for f in np.flatnonzero(np.isnan(x).any(axis=0))]
        indicators += [(f, code + 1) for f, count in categories.items() for code in range(count)]
        indicators += [(0, _IS_SPARE)] * (spare if categories else 0)

        numeric = [feature for feature in range(x.shape[1]) if feature not in categories]
        layer = cls(numeric, len(pieces), len(indicators))
        layer.set_weights([np.reshape(pieces, (-1, 3)), np.reshape(indicators, (-1, 2))])
        return layer

    @property
    def kinds(self) -> np.ndarray:
        """For each output, whether it is a "number", a "bin", an "indicator" or a "spare" one."""
        indicators = np.where(self.indicators.numpy()[:, 1] == _IS_SPARE, "spare", "indicator")
        return np.r_[np.repeat(["number", "bin"], [len(self.numeric), self.num_ramps]), indicators]

    @property
    def sources(self) -> np.ndarray:
        """For each output, the encoded feature that it reads."""
        read = [table.numpy()[:, 0] for table in (self.bins, self.indicators)]
        return np.concatenate([self.numeric, *read]).astype(int)

    def add_categories(self, learnt: list[tuple[int, int]]) -> None:
        """Give spare indicators to these (feature, code) pairs."""
        table = self.indicators.numpy().copy()
        spare = np.flatnonzero(table[:, 1] == _IS_SPARE)
        table[spare[: len(learnt)]] = np.reshape(learnt, (-1, 2))
        self.indicators.assign(table)

    def call(self, inputs: Tensor) -> Tensor:
        # Rows come last, so that a gather copies whole runs of memory.
        columns = ops.transpose(inputs)
        missing = ops.isnan(columns)
        numbers = ops.where(missing, 0.0, columns)
        parts = []
        if self.numeric:
            parts.append(soft_clip(gather(numbers, np.array(self.numeric))))
        if self.num_ramps:
            feature, start, slope = ops.unstack(self.bins.value, axis=1)
            values = gather(numbers, ops.cast(feature, "int32"))
            parts.append(ops.clip((values - start[:, None]) * slope[:, None], 0, 1) - 0.5)
        if self.num_indicators:
            feature, code = ops.unstack(self.indicators.value, axis=1)
            codes = ops.concatenate([numbers, -ops.cast(missing, "float32")])
            source = ops.cast(ops.where(code < 0, feature + inputs.shape[1], feature), "int32")
            parts.append(ops.cast(gather(codes, source) == code[:, None], "float32"))
        return ops.transpose(ops.concatenate(parts))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.width)

    def get_config(self) -> Config:
        names = ["numeric", "num_ramps", "num_indicators"]
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _bin_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Return the distinct edges of about so many quantile bins."""
    quantiles = np.linspace(0, 1, bins + 1)
    edges = np.unique(np.quantile(values, quantiles, method="nearest"))
    if len(edges) < bins / 2:  # a few values fill most rows, so give the others bins too
        others = np.quantile(np.unique(values), quantiles, method="nearest")
        edges = np.unique(np.r_[edges, others])
    return edges
