"""Every private name of Keras that this package relies on. Each has a test that names it."""

import keras


def layers_within(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and all that it holds at any depth."""
    return layer._flatten_layers()


def take_restored_epoch(model: keras.Model) -> int | None:
    """The epoch that BackupAndRestore left on the model; cleared, or each pass would see it."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


class SelectiveMuon(keras.optimizers.Muon):
    """Muon, with a public way to choose the variables that it orthogonalises."""

    def is_orthogonalised(self, variable: keras.Variable) -> bool:
        raise NotImplementedError

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return not self.is_orthogonalised(variable)
