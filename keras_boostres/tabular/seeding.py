"""Reproducible work that leaves the caller's random numbers alone."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state


@contextlib.contextmanager
def seeded(random_state: Any) -> Iterator[np.random.Generator]:
    """Seed Python's generator, from which Keras draws each layer's seed, and then put it back.

    TensorFlow's global seed cannot be put back, so nothing inside may depend on it.
    """
    seed, state = int(check_random_state(random_state).randint(2**31)), random.getstate()
    random.seed(seed)
    try:
        yield np.random.default_rng(seed)
    finally:
        random.setstate(state)
