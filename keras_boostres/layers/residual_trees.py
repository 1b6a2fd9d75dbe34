"""The recurrence of ResNet-DT, which the zoo runs on a graph and a bank on stacked weights."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_boostres._typing import Tensor


class TreeModule(NamedTuple):
    """`tree` reads the stream, RMS-normalised, and may be dropped; `add` takes [skip, branch]."""

    tree: Callable[[Tensor], Tensor]
    add: Callable[[list[Tensor]], Tensor]


def residual_streams(stream: Tensor, modules: Iterable[TreeModule]) -> list[Tensor]:
    """The stream after each module."""
    streams = [stream]
    for tree, add in modules:
        streams.append(add([streams[-1], tree(streams[-1])]))
    return streams[1:]
