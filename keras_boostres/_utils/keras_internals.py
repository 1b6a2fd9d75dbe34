"""Every private name of Keras that this package relies on. Each has a test that names it."""

from collections.abc import Callable
from typing import Any

import keras


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and all that it holds at any depth."""
    return layer._flatten_layers()


def run_graph(model: Any, inputs: Any, call: Callable[..., Any]) -> Any:
    """A functional model's outputs, with `call(operation, *args, **kwargs)` for each operation."""
    return model._run_through_graph(inputs, lambda operation: operation, call)


def take_restored_epoch(model: keras.Model) -> int | None:
    """The epoch that BackupAndRestore left on the model; cleared, or each pass would see it."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def compiled_metrics(model: keras.Model, y: Any, y_pred: Any) -> list[list[keras.Metric]]:
    """Of a model with one output: what `compile` got as `metrics`, and as `weighted_metrics`."""
    compiled = model._compile_metrics
    if compiled is None:
        return [[], []]
    if not compiled.built:
        compiled.build(y, y_pred)
    return [
        [metric for group in filter(None, each) for metric in group.metrics]
        for each in (compiled._flat_metrics, compiled._flat_weighted_metrics)
    ]


class SelectiveMuon(keras.optimizers.Muon):
    """Muon, with a public way to choose the variables that it orthogonalises."""

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        raise NotImplementedError

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return not self.is_orthogonalised(variable)
