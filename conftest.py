"""Set-up shared by the tests and by the examples in docstrings."""

import gc
import os
import sys

# Test workers, and the processes that they start, share few cores.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for variable in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Tests' models are tiny, so their time goes on tracing and compiling, which these shorten.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(100_000)

if os.environ.get("WITHOUT_TENSORFLOW"):
    sys.modules["tensorflow"] = None  # importing it now fails, as if it were not installed

import keras
import numpy as np
import pytest

import keras_boostres as kb

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    # The processes that tests start keep TensorFlow's graph optimizer.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    # A second logical CPU lets the tests of strategies run without a process of their own.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


def pytest_collection_modifyitems(items):
    """Start with the runs on other backends, so that no worker begins a long one at the end."""
    items.sort(key=lambda item: item.path.name != "test_backends.py")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(kb=kb, keras=keras, np=np)
    keras.utils.set_random_seed(0)
