"""Loads the library and its backend for a command, and chooses the devices to train on."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

StrategyOption = Annotated[
    Literal["auto", "tpu", "multi_worker", "mirrored", "one_device"],
    typer.Option(help="How to spread training over devices."),
]
PrecisionOption = Annotated[
    Literal["float32", "mixed_bfloat16", "mixed_float16"] | None,
    typer.Option(help="The dtype policy to train with."),
]


@contextlib.contextmanager
def library() -> Iterator[None]:
    """Load the library quietly, and send whatever it prints to standard error."""
    # TensorFlow leaves oneDNN off on some processors, where it trains ResNets up to twice as fast.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with _native_logs_muted():
        importlib.import_module("keras_boostres")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # A command may read the same rows several times, and Python forgets what it has warned of.
    print_once = functools.cache(lambda text: print(f"Warning: {text}", file=sys.stderr))
    warnings.showwarning = lambda message, *_: print_once(str(message))
    with contextlib.redirect_stdout(sys.stderr):
        yield


@contextlib.contextmanager
def training(strategy: str, precision: str | None = None) -> Iterator[None]:
    """Load the library as `library` does, enter the strategy's scope, and name its devices."""
    with library():
        import keras

        from keras_boostres import distribute

        if precision is not None:
            keras.config.set_dtype_policy(precision)
        is_tensorflow = keras.backend.backend() == "tensorflow"
        if not is_tensorflow and strategy not in ("auto", "one_device"):
            raise ValueError(f"--strategy {strategy} needs KERAS_BACKEND=tensorflow.")
        with distribute.get_strategy(strategy).scope() if is_tensorflow else contextlib.ExitStack():
            print("Devices:", ", ".join(distribute.devices()))
            yield


@contextlib.contextmanager
def _native_logs_muted() -> Iterator[None]:
    """Discard standard error, to which TensorFlow writes before it reads its log level."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
