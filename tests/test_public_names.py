"""`make docs` checks that each public name is on the site. These tests check what it says there."""

import inspect
import re

import pytest

import keras_boostres as kb


def public_names(module, prefix="kb"):
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_names(member, f"{prefix}.{name}")
        elif module is kb or getattr(kb, name, None) is not member:
            yield pytest.param(member, id=f"{prefix}.{name}")


@pytest.mark.parametrize("member", list(public_names(kb)))
def test_its_docstring_has_an_example_and_explains_any_arguments(member):
    docstring = inspect.getdoc(member)
    assert re.search(r"^Examples?:$", docstring, re.MULTILINE)
    if set(inspect.signature(member).parameters) - {"kwargs"}:
        assert re.search(r"^Args:$", docstring, re.MULTILINE)
