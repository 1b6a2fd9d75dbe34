"""The tuned defaults of the estimators."""

import dataclasses
from typing import Self


@dataclasses.dataclass(frozen=True)
class QuantileConfig:
    """The boosted trees that predict the scale of a row's error.

    Attributes:
        scale_trees: How many there are, for a model of up to four targets.
        scale_floor: Is added to each error's relative size, so that lucky rows claim some noise.
        folds: Each held-out error is scaled by the trees of the other folds.
        max_rows: They learn from a sample of the held-out rows, if there are more.
    """

    scale_trees: int = 40
    max_leaves: int = 6
    min_leaf_rows: int = 30
    scale_floor: float = 0.05
    folds: int = 3
    max_rows: int = 10_000

    def for_model(self, targets: int, max_steps: int | None, is_monotone: bool) -> Self:
        """Return the settings for each target. Many targets share the time of four."""
        trees = min(self.scale_trees, max(4 * self.scale_trees // targets, 1))
        trees = 0 if is_monotone else min(trees, max_steps or trees)
        return dataclasses.replace(self, scale_trees=trees)


@dataclasses.dataclass(frozen=True)
class AutoConfig:
    quantiles: QuantileConfig = QuantileConfig()
