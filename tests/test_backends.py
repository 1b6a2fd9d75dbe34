"""Runs the tests marked `backends` or `jax` again, since a process has one Keras backend."""

import os
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# The marked tests under these paths run with TensorFlow made unimportable.
NEED_NO_TENSORFLOW = [
    TESTS / name for name in ("layers", "objectives", "test_without_tensorflow.py")
]
JAX = {
    "KERAS_BACKEND": "jax",
    # JAX compiles every eager op, and its older emitters do so in about half the time.
    "XLA_FLAGS": os.environ["XLA_FLAGS"] + " --xla_cpu_use_fusion_emitters=false",
}


def files_marked(*marks):
    """Return the files that use one of the marks, so that the others need not be imported."""
    pattern = re.compile(rf"mark\.({'|'.join(marks)})\b")
    files = sorted(TESTS.rglob("test_*.py"))
    return [file for file in files if pattern.search(file.read_text("utf-8"))]


def needs_no_tensorflow(file):
    return any(map(file.is_relative_to, NEED_NO_TENSORFLOW))


@pytest.fixture(
    params=[
        pytest.param(" and not slow", id="quick"),
        pytest.param("", id="all", marks=pytest.mark.slow),
    ]
)
def run_tests(request, python):
    def run(files, marks, **env):
        assert files
        options = ["-qx", "-m", f"({marks}){request.param}", "-p", "no:cacheprovider"]
        python("-m", "pytest", *files, *options, **env)

    return run


def test_marked_tests_pass_on_jax_with_tensorflow_installed(run_tests):
    files = [file for file in files_marked("backends", "jax") if not needs_no_tensorflow(file)]
    run_tests(files, "backends or jax", **JAX)


def test_marked_tests_pass_on_jax_alone(run_tests):
    files = [file for file in files_marked("backends", "jax") if needs_no_tensorflow(file)]
    run_tests(files, "backends or jax", WITHOUT_TENSORFLOW="1", **JAX)


def test_marked_tests_pass_on_torch(run_tests):
    run_tests(files_marked("backends"), "backends", KERAS_BACKEND="torch")
