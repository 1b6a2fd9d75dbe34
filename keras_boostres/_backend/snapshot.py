"""A copy of variables' values, to which they can be put back."""

from collections.abc import Iterable

import keras
import numpy as np


class Snapshot:
    """The values that some variables hold now.

    Attributes:
        saved: Each variable, with a copy of its value.
    """

    def __init__(self, variables: Iterable[keras.Variable]) -> None:
        # `numpy` may return a view of the variable's own memory, which training would overwrite.
        self.saved = [(variable, np.array(variable.numpy())) for variable in variables]

    def restore(self) -> None:
        """Give each variable its saved value."""
        for variable, value in self.saved:
            variable.assign(value)
