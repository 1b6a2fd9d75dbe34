"""Type aliases shared by the package."""

import os
from typing import Any, TypeAlias

import numpy as np

# A symbolic Keras tensor or a tensor of whichever backend is active.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]
Config: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]
# For each network in a model, the name of a rate, such as "theta", and its value at each stage.
Rates: TypeAlias = list[tuple[str, np.ndarray]]
