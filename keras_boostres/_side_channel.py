"""Carries a model's intermediate results to its loss, which Keras hands only the output."""

import threading

from keras_boostres._typing import Tensor

_latest = threading.local()  # replicas run in threads


def attach(output: Tensor, intermediate: Tensor) -> Tensor:
    _latest.output, _latest.intermediate = output, intermediate
    return output


def attached_to(output: Tensor) -> Tensor | None:
    """What this thread last attached, if it attached it to this very tensor."""
    return _latest.intermediate if getattr(_latest, "output", None) is output else None
