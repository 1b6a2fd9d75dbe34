"""tf.distribute strategies from the environment."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
from keras import ops

from keras_boostres._backend import require_tensorflow, tf
from keras_boostres._backend.ops import replica_sum, safe_to_distribute
from keras_boostres._checks import check_choice
from keras_boostres._io.files import staged
from keras_boostres._typing import PathLike

__all__ = ["devices", "get_strategy", "is_chief"]


def get_strategy(kind: str = "auto") -> "tf.distribute.Strategy":
    """Return a strategy to build and compile models under.

    Call it before any other use of TensorFlow.

    Args:
        kind: "tpu", "multi_worker", "mirrored", "one_device", or "auto", which takes the first
            that applies: `TPU_NAME` is set; `TF_CONFIG` names several tasks; there are several
            GPUs. Only "tpu" contacts anything outside the cluster.

    Example:
        >>> with kb.distribute.get_strategy().scope():
        ...     model = kb.zoo.resnet(8)
    """
    require_tensorflow("A tf.distribute strategy")
    check_choice("kind", kind, ["auto", "tpu", "multi_worker", "mirrored", "one_device"])
    if kind == "tpu" or (kind == "auto" and os.environ.get("TPU_NAME")):
        name = os.environ.get("TPU_NAME") or "local"
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver.connect(name)
        return _with_safe_iterators(tf.distribute.TPUStrategy)(resolver)
    tasks = sum(map(len, _tf_config().get("cluster", {}).values()))
    if kind == "multi_worker" or (kind == "auto" and tasks > 1):
        return _for_keras(tf.distribute.MultiWorkerMirroredStrategy)()
    gpus = tf.config.list_logical_devices("GPU")
    if kind == "mirrored" or (kind == "auto" and len(gpus) > 1):
        chosen = gpus or tf.config.list_logical_devices("CPU")
        return _for_keras(tf.distribute.MirroredStrategy)(chosen)
    return tf.distribute.get_strategy()


def devices() -> list[str]:
    """Return the names of the devices that this process trains on, in the current scope.

    Example:
        >>> len(kb.distribute.devices()) >= 1
        True
    """
    if keras.backend.backend() != "tensorflow":
        return keras.distribution.list_devices()
    if tf.distribute.has_strategy():
        return list(tf.distribute.get_strategy().extended.worker_devices)
    return [(tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices())[0].name]


def is_chief() -> bool:
    """Return whether this process is the one that writes files, as a lone process always is.

    Example:
        >>> kb.distribute.is_chief()
        True
    """
    config = _tf_config()
    task = config.get("task", {})
    first = next((job for job in ("chief", "master") if job in config.get("cluster", {})), "worker")
    return task.get("type", first) == first and int(task.get("index", 0)) == 0


@contextlib.contextmanager
def staged_on_chief(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a place to write a file, as `staged` does, but keep only the chief's copy.

    Every worker must run the block, since saving a model reads variables that they share.
    """
    if is_chief():
        with staged(path, overwrite=overwrite) as scratch:
            yield scratch
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / Path(path).name
    replica_sum(ops.zeros(()))  # waits for the chief, which fails if a worker leaves early


def _tf_config() -> dict[str, Any]:
    return json.loads(os.environ.get("TF_CONFIG") or "{}")


@functools.cache
def _for_keras(strategy: type) -> type:
    """Return a subclass of the strategy whose `reduce` takes all that Keras's `fit` gives it."""

    def reduce(self: Any, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        stock_reduce = functools.partial(strategy.reduce, self)  # type: ignore[attr-defined]

        def reduce_leaf(leaf: Any) -> Any:
            local = self.experimental_local_results(leaf)[0]
            if not tf.is_tensor(local) or local.shape.rank == 0:  # Keras passes axis=0 for logs
                return stock_reduce(reduce_op, leaf, None)
            if axis is None and tf.nest.is_nested(value) and tf.executing_eagerly():
                # Keras averages the first batch to learn its shapes, even if it splits unevenly.
                rows = stock_reduce("SUM", self.run(lambda x: tf.shape(x)[0], (leaf,)), None)
                if rows % self.num_replicas_in_sync:
                    return local
            return stock_reduce(reduce_op, leaf, axis)

        return tf.nest.map_structure(reduce_leaf, value)

    return type(strategy.__name__, (_with_safe_iterators(strategy),), {"reduce": reduce})


@functools.cache
def _with_safe_iterators(strategy: Any) -> type:
    """Return a subclass of the strategy that passes each dataset through `safe_to_distribute`."""

    def distribute(self: Any, dataset: Any, options: Any = None) -> Any:
        return strategy.experimental_distribute_dataset(self, safe_to_distribute(dataset), options)

    return type(strategy.__name__, (strategy,), {"experimental_distribute_dataset": distribute})
