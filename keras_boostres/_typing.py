"""Type aliases shared by the package."""

import os
from typing import Any, TypeAlias

# A symbolic Keras tensor or a tensor of whichever backend is active.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]
Config: TypeAlias = dict[str, Any]
PathLike: TypeAlias = str | os.PathLike[str]
