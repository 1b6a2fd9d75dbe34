import os
from pathlib import Path

import pytest

# JAX compiles every eager op, and its older emitters do so in about half the time.
QUICK_COMPILES = os.environ["XLA_FLAGS"] + " --xla_cpu_use_fusion_emitters=false"


@pytest.mark.parametrize(
    ("backend", "marks", "env"),
    [("jax", "backends or jax", {"XLA_FLAGS": QUICK_COMPILES}), ("torch", "backends", {})],
    ids=["jax", "torch"],
)
def test_marked_tests_pass_on(backend, marks, env, python):
    arguments = [Path(__file__).parent, "-qx", "-m", marks, "-p", "no:cacheprovider"]
    python("-m", "pytest", *arguments, KERAS_BACKEND=backend, **env)
