"""A trained model's accuracy on each class of the held-out images."""

from typing import Any

import keras
from keras import ops

from keras_boostres._backend.ops import has_strategy
from keras_boostres._typing import Tensor
from keras_boostres.data import Images

_BATCH_SIZE = 64


def held_out_batches(images: Images, *, one_hot: bool = False) -> Any:
    """Return batches to evaluate on. None is of one image, for which oneDNN is very slow."""
    pad = has_strategy() or len(images) % _BATCH_SIZE == 1
    return images.batches(_BATCH_SIZE, one_hot=one_hot, pad=pad)


class _ClassCounts(keras.Metric):
    """Counts the images of each class, and those that are predicted rightly.

    As a metric, it is summed over any replicas and workers.
    """

    def __init__(self, classes: int) -> None:
        super().__init__(name="accuracy")
        self.images = self.add_variable((classes,), "zeros", name="images")
        self.right = self.add_variable((classes,), "zeros", name="right")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        labels = ops.cast(ops.reshape(y_true, (-1,)), "int32")
        rows = ops.one_hot(labels, self.images.shape[0])
        if sample_weight is not None:  # only the rows that fill up a batch have weight 0
            rows = rows * ops.cast(ops.reshape(sample_weight, (-1, 1)) > 0, rows.dtype)
        is_right = ops.cast(ops.equal(ops.argmax(y_pred, -1), labels), rows.dtype)
        self.images.assign_add(ops.sum(rows, 0))
        self.right.assign_add(ops.sum(rows * is_right[:, None], 0))

    def result(self) -> Tensor:
        return ops.divide_no_nan(ops.sum(self.right), ops.sum(self.images))


def accuracies(model: keras.Model, splits: dict[str, Images]) -> dict[str, Any]:
    """Return a result's "accuracy" and "accuracy_by_class". This compiles the model anew."""
    overall, by_class = {}, {}
    counts = _ClassCounts(model.output_shape[-1])
    model.compile(loss="sparse_categorical_crossentropy", weighted_metrics=[counts])
    for split, images in splits.items():
        model.evaluate(held_out_batches(images), verbose=0)
        totals, rights = counts.images.numpy().tolist(), counts.right.numpy().tolist()
        overall[split] = sum(rights) / sum(totals)
        by_class[split] = {
            name: {"images": round(total), "accuracy": right / total}
            for name, total, right in zip(images.class_names, totals, rights, strict=False)
            if total
        }
    return {"accuracy": overall, "accuracy_by_class": by_class}
