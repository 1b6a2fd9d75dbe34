from typing import Any

import keras
import numpy as np
import scipy.sparse

from keras_boostres._typing import Rates
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.trees.encoding import encode_rows

_BATCH_SIZE = 2048  # with Keras's 32, its own work would take longer than the trees'
_DENSE_CELLS = 2**26  # the most of a sparse matrix that `predict` fills in at once


@keras.saving.register_keras_serializable(package="keras_boostres")
class ImportedTrees(keras.Model):
    """A functional model of one `TreeEnsemble`.

    Keras would take a table's columns in order, round float64 across thresholds, and fill a
    sparse matrix with zeros. This model passes its rows through `encode` first.
    """

    @classmethod
    def of(cls, trees: TreeEnsemble) -> "ImportedTrees":
        features = keras.Input((trees.num_features,), dtype="float32", name="features")
        return cls(features, trees(features), name="imported_trees")

    def encode(self, x: Any) -> Any:
        return encode_rows(self.layers[1], x)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.encode(inputs), *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(held_out := kwargs.get("validation_data"), tuple | list):
            kwargs["validation_data"] = (self.encode(held_out[0]), *held_out[1:])
        return super().fit(self.encode(x), *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self.encode(x), *args, **kwargs)

    def predict(self, x: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if scipy.sparse.issparse(x) and x.shape[0] > (step := max(_DENSE_CELLS // x.shape[1], 1)):
            rows = x.tocsr()
            blocks = (rows[start : start + step] for start in range(0, x.shape[0], step))
            return np.concatenate([self.predict(b, batch_size, *args, **kwargs) for b in blocks])
        x = self.encode(x)
        if batch_size is None and isinstance(x, np.ndarray):
            batch_size = _BATCH_SIZE
        return super().predict(x, batch_size, *args, **kwargs)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self.encode(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self.encode(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self.encode(x))

    def count_stages(self) -> int:
        return self.layers[1].count_stages()

    def truncated(self, stages: int) -> "ImportedTrees":
        return self.of(self.layers[1].truncated(stages))

    def stage_rates(self) -> Rates:
        return []
