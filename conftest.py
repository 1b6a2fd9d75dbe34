"""Set-up shared by the tests and by the examples in docstrings."""

import gc
import os

# Test workers, and the processes that they start, share few cores.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for variable in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Tests' models are tiny, so their time goes on tracing and compiling, which these shorten.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(100_000)

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_boostres as kb

# The processes that tests start keep TensorFlow's graph optimizer.
tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(kb=kb, keras=keras, np=np)
    keras.utils.set_random_seed(0)
