"""Set-up shared by the tests and by the examples in docstrings."""

import os

# Test workers, and the processes that they start, share few cores.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for variable in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

import keras
import numpy as np
import pytest

import keras_boostres as kb


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(kb=kb, keras=keras, np=np)
    keras.utils.set_random_seed(0)
