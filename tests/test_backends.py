from pathlib import Path

import pytest


@pytest.mark.parametrize(("backend", "marks"), [("jax", "backends or jax"), ("torch", "backends")])
def test_marked_tests_pass_on(backend, marks, python):
    tests = Path(__file__).parent
    python(
        "-m", "pytest", tests, "-qx", "-m", marks, "-p", "no:cacheprovider", KERAS_BACKEND=backend
    )
