"""What the members of a blend learn from."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_boostres._backend.ops import can_chain_steps, has_strategy
from keras_boostres._backend.prediction import in_chunks
from keras_boostres._typing import Tensor
from keras_boostres.data.passes import ArrayPasses
from keras_boostres.layers.feature_expansion import FeatureExpansion
from keras_boostres.objectives import Objective
from keras_boostres.tabular.rows import Rows

if TYPE_CHECKING:
    import tensorflow as tf

_EAGER_STEPS = 40  # so few steps are over before a trace would be


@dataclasses.dataclass(frozen=True)
class Task:
    """A table to learn.

    Attributes:
        many_levelled: The `categorical` features that also have target statistics.
        num_statistics: How many of the features are target statistics.
        level_statistics: Those of them that are levels' means and counts.
        splits: Training and validation rows, whose statistics come from the former alone.
    """

    objective: Objective
    rows: Rows
    expansion: FeatureExpansion
    categorical: list[int]
    many_levelled: list[int]
    num_statistics: int
    level_statistics: range
    splits: list[tuple[Rows, Rows]]
    max_steps: int | None
    rng: np.random.Generator

    @functools.cached_property
    def baseline(self) -> np.ndarray:
        return self.objective.baseline(self.rows.y, self.rows.weights)

    @functools.cached_property
    def scale(self) -> np.ndarray:
        return self.objective.scale(self.rows.y, self.rows.weights)

    @property
    def batch_size(self) -> int:
        return _batch_size(len(self.rows))

    @property
    def steps(self) -> int:
        return self.capped(planned_steps(len(self.rows)))

    def capped(self, count: int) -> int:
        """So many steps or trees, or `max_steps` if that is fewer."""
        return min(count, self.max_steps or count)

    def compile_options(self, *, xla: bool = True) -> dict[str, Any]:
        """XLA is for accelerators: on a CPU it compiles for longer than it saves, and leaks."""
        if self.steps <= _EAGER_STEPS and not has_strategy():
            return {"run_eagerly": True, "jit_compile": False}
        if can_chain_steps():
            return {"jit_compile": xla and "auto", "steps_per_execution": 8}
        return {}

    def expanded(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A network's (inputs, labels, weights)."""
        inputs = in_chunks(self.expansion, rows.x)
        return inputs, rows.y.astype("float32"), rows.weights.astype("float32")

    def enough_of(self, rows: Rows, steps: int) -> Rows:
        """A sample, if so many steps would not get through them."""
        count = steps * self.batch_size
        return (
            rows if len(rows) <= count else rows[self.rng.choice(len(rows), count, replace=False)]
        )

    def batches(
        self, rows: Rows, steps: int, noise: float = 0.0, gains: Any = 1
    ) -> "tf.data.Dataset":
        """So many shuffled batches, with Gaussian `noise` relative to each input's spread."""
        import tensorflow as tf

        inputs, labels, weights = self.expanded(self.enough_of(rows, steps))
        arrays = (inputs * np.float32(gains), labels, weights)
        batches = ArrayPasses(arrays, self.batch_size, shuffle=True).full_batches(steps, self.rng)
        if not noise:
            return batches
        spread, seed = noise * arrays[0].std(axis=0), self.rng.integers(2**31)

        def jittered(step: Tensor, batch: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            draws = tf.random.stateless_normal(tf.shape(batch[0]), [seed, step])
            return batch[0] + spread * draws, *batch[1:]

        return batches.enumerate().map(jittered)


def planned_steps(rows: int) -> int:
    """One network's training steps: 45 passes, within limits."""
    return int(np.clip(45 * rows // _batch_size(rows), 250, 3200))


def _batch_size(rows: int) -> int:
    return int(np.clip(rows // 128 * 16, 32, 256))
