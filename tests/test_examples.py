"""Runs the examples, the notebook and the `python` blocks of the manual.

`call_export.py` and `search.py` run in the tests of the command line and of tuning.
"""

import json
import re
import runpy
from pathlib import Path

import keras
import pytest
from sklearn.base import BaseEstimator

ROOT = Path(__file__).parents[1]


@pytest.fixture
def numbers_printed_by(capsys, monkeypatch, tmp_path):
    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(ROOT / "examples" / name))
        printed = re.findall(r"^([A-Z][\w ]+): (\d\.\d+)", capsys.readouterr().out, re.MULTILINE)
        return {label: float(number) for label, number in printed}

    return run


def test_keep_learning(numbers_printed_by):
    scores = numbers_printed_by("keep_learning.py")
    assert scores["Updated"] > scores["Frozen"]


def test_grownet_on_images(numbers_printed_by):
    scores = numbers_printed_by("grownet_on_images.py")
    assert scores["Accuracy at stage 4"] > max(scores["Accuracy at stage 1"], 0.85)


def test_early_exit(numbers_printed_by):
    scores = numbers_printed_by("early_exit.py")
    assert scores["Early exit accuracy"] > max(scores["Model accuracy"] - 0.03, 0.85)


@pytest.mark.slow  # docs/distribution.md runs nearly the same code
def test_distributed(numbers_printed_by):
    assert numbers_printed_by("distributed.py")["Test accuracy"] > 0.7


@pytest.mark.parametrize(
    "page",
    [
        p
        for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if "```python" in p.read_text()
    ],
    ids=lambda page: page.name,
)
def test_snippets_run_and_make_a_model(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, names)
    assert any(isinstance(value, keras.Model | BaseEstimator) for value in names.values())


@pytest.mark.slow
@pytest.mark.oldest
def test_notebook(monkeypatch, tmp_path):
    """Its first cell installs the package, which `.ci/install-oldest` does for real."""
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "examples" / "quickstart.ipynb").read_text())["cells"]
    install, *sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert (ROOT / "examples" / install.split()[-1] / "pyproject.toml").exists()
    names = {}
    for source in sources:
        exec(source, names)
    assert names["accuracy"] > 0.8
    assert names["axes"].lines[0].get_ydata()[-1] == pytest.approx(names["accuracy"])
