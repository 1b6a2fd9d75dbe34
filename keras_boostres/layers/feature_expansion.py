from collections.abc import Container, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_boostres._backend.ops import gather
from keras_boostres._typing import Config, Shape, Tensor
from keras_boostres.layers.scaling import soft_clip

MOST_RAMPS = 600
_MOST_BINS, _COARSE_BINS = 48, 6  # for one number
_ROWS_FOR_BINS = 2000  # on fewer, networks use the bins to memorise rows


@keras.saving.register_keras_serializable(package="keras_boostres")
class FeatureExpansion(keras.layers.Layer):
    """Encoded columns as the inputs of a network.

    It gives each number, softly clipped; a ramp from -0.5 to 0.5 across each of the number's
    quantile bins (the piecewise-linear encoding); and indicators of categories and of missing
    values. A missing number reads as its median.

    Args:
        numeric: The features that are numbers.
        num_ramps, num_indicators: The lengths of the tables that `fit` fills in.
    """

    def __init__(
        self, numeric: Sequence[int], num_ramps: int, num_indicators: int, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.numeric, self.num_ramps, self.num_indicators = (
            tuple(numeric),
            num_ramps,
            num_indicators,
        )
        self.width = len(numeric) + num_ramps + num_indicators
        # Rows of (feature, start, slope), and of (feature, code). The code -1 is "missing".
        self.ramps = self.add_weight((num_ramps, 3), "zeros", trainable=False, name="ramps")
        self.indicators = self.add_weight(
            (num_indicators, 2), "zeros", trainable=False, name="indicators"
        )

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        category_counts: dict[int, int],
        spare: int,
        most_ramps: int = MOST_RAMPS,
        coarse: Container[int] = (),
    ) -> Self:
        numeric = [feature for feature in range(x.shape[1]) if feature not in category_counts]
        # Flags get no ramps, so they must not use up the others' share.
        binned = [f for f in numeric if len(np.unique(np.nan_to_num(x[:, f]))) > 3]
        bins = min(_MOST_BINS, most_ramps // max(len(binned), 1))
        ramps = []
        for feature in binned if len(x) >= _ROWS_FOR_BINS else []:
            values = np.nan_to_num(x[:, feature])
            edges = _bin_edges(values, min(bins, _COARSE_BINS) if feature in coarse else bins)
            if len(edges) > 3:
                slopes = 1 / np.diff(edges).clip(1e-12)
                ramps += [(feature, *ramp) for ramp in zip(edges[:-1], slopes, strict=True)]
        indicators: list[Any] = [(feature, -1) for feature in np.flatnonzero(np.isnan(x).any(0))]
        indicators += [
            (f, code + 1) for f, count in category_counts.items() for code in range(count)
        ]
        indicators += [(0, np.inf)] * (spare if category_counts else 0)

        layer = cls(numeric, len(ramps), len(indicators))
        layer.set_weights([np.reshape(ramps, (-1, 3)), np.reshape(indicators, (-1, 2))])
        return layer

    @property
    def is_ramp(self) -> np.ndarray:
        return np.repeat(
            [False, True, False], [len(self.numeric), self.num_ramps, self.num_indicators]
        )

    @property
    def sources(self) -> np.ndarray:
        """The encoded feature that each output reads."""
        tables = (self.ramps, self.indicators)
        return np.concatenate([self.numeric, *(table.numpy()[:, 0] for table in tables)]).astype(
            int
        )

    def add_categories(self, learnt: list[tuple[int, int]]) -> None:
        """Give spare indicators to these (feature, code) pairs."""
        table = self.indicators.numpy().copy()
        table[np.flatnonzero(np.isinf(table[:, 1]))[: len(learnt)]] = np.reshape(learnt, (-1, 2))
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
            feature, start, slope = ops.unstack(self.ramps.value, axis=1)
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
    quantiles = np.linspace(0, 1, bins + 1)
    edges = np.unique(np.quantile(values, quantiles, method="nearest"))
    if len(edges) < bins / 2:  # a few values fill most rows, so give the others bins too
        others = np.quantile(np.unique(values), quantiles, method="nearest")
        edges = np.unique(np.r_[edges, others])
    return edges
