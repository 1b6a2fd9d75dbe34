"""Imported trees as a model that predicts the rows of a file."""

import numpy as np
import pandas as pd

from keras_boostres import objectives
from keras_boostres._backend.prediction import in_chunks
from keras_boostres.layers.tree_ensemble import TreeEnsemble
from keras_boostres.tabular.columns.tree_cells import read_codes, read_numbers
from keras_boostres.tabular.files.labelled import Chunk
from keras_boostres.tabular.members.init_model import follows_order
from keras_boostres.trees import encoding
from keras_boostres.trees.categories import is_numeral
from keras_boostres.trees.forest import Forest
from keras_boostres.trees.frames import Table


class ImportedModel:
    """Gives imported trees the cells of a file, which are text as it was written.

    Args:
        trees: The layer of a model from `kb.from_trees`.
        forest: What the layer was made from. Its loss decides how the model is scored.

    Attributes:
        eval_at: For a ranker, the number of documents whose NDCG is its score.
    """

    def __init__(self, trees: TreeEnsemble, forest: Forest | None = None) -> None:
        self.trees = encoding.exact_copy(trees)
        self.labels = encoding.settled_labels(trees)
        self.names = encoding.source_of(trees).names
        self.objective = (forest and forest.objective) or objectives.SquaredError()
        self.eval_at = 10 if forest and "rank" in forest.loss else None
        if classes := encoding.class_labels(trees):
            self.classes_ = np.array(classes)
            self.objective = objectives.Multiclass(len(classes))

    def predict(self, table: Table) -> np.ndarray:
        """Return `(rows, outputs)` predictions, or a classifier's probabilities."""
        cells = encoding.feature_columns(self.trees, table.frame, has_names=True)
        is_numbered = table.labels == list(map(str, range(cells.shape[1])))  # as pandas does
        if not self.names and not is_numbered and all(map(is_numeral, cells)):
            raise ValueError(
                "The table's header holds numbers. If they are data, pass --no-header."
            )
        columns = {
            name: self._read(feature, values, table)
            for feature, (name, values) in enumerate(cells.items())
        }
        return in_chunks(self.trees, encoding.encode_rows(self.trees, pd.DataFrame(columns)))

    predict_proba = predict

    def read_targets(self, rows: Chunk, predicted: np.ndarray) -> np.ndarray:
        """Return the rows' `(rows, 1)` targets. A model file knows only the classes' numbers."""
        count = self.trees.num_classes
        if not count and predicted.shape[1] > 1:
            raise ValueError(f"The trees predict {predicted.shape[1]} targets, not one.")
        labels, _ = rows.infer_labels(are_classes=bool(count))
        if not count or labels.isin(range(count)).all():
            return np.c_[labels]
        classes, y = np.unique(labels, return_inverse=True)
        if len(classes) != count or not follows_order(y, predicted):
            raise ValueError(
                f"The trees know their classes only as the numbers 0 to {count - 1}, and their "
                f"predictions do not follow the sorted labels {classes[:20].tolist()}. Write each "
                "label as the number that it had in training."
            )
        return np.c_[y]

    def _read(self, feature: int, values: pd.Series, table: Table) -> np.ndarray | pd.Categorical:
        if feature not in self.labels:
            return read_numbers(values, table.source)
        codes = read_codes(values, self.labels[feature], table.source)
        return pd.Categorical.from_codes(codes, self.labels[feature])
