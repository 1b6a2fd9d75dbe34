"""Runs the examples, the notebook and the `python` blocks of the manual.

If the block after a `python` block is fenced as `text`, it must be what that code prints. Spacing
is free, and `...` stands for anything. Processors round differently, so a number with a decimal
point may be off by 2%, or by one in its last digit. An output that depends on timing is `txt`.

`call_export.py` and `search.py` run in the tests of the command line and of tuning.
"""

import itertools
import json
import re
import runpy
from pathlib import Path

import keras
import pytest
from sklearn.base import BaseEstimator

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DECIMAL = r"-?\d+\.\d*(?!\.)"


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


def agrees(shown, printed):
    """Return whether a page shows what was printed, by the rules at the top of this file."""
    parts = re.split(rf"({DECIMAL}|\.\.\.)", shown)
    pattern = ""
    for text, free in itertools.zip_longest(parts[::2], parts[1::2], fillvalue=""):
        pattern += r"\s*".join(["", *map(re.escape, text.split()), ""])
        pattern += {"": "", "...": ".*?"}.get(free, f"({DECIMAL})")
    match = re.fullmatch(pattern, printed, re.DOTALL)
    return bool(match) and all(
        float(found) == pytest.approx(float(number), 0.02, 1.01 / 10 ** count_decimals(number))
        for number, found in zip(re.findall(DECIMAL, shown), match.groups(), strict=True)
    )


def count_decimals(number):
    return len(number.partition(".")[2])


@pytest.mark.parametrize(
    ("printed", "is_shown"),
    [
        ("3 rows:   [0.26 -100.9]\nin 7 s, done\n", True),
        ("4 rows: [0.25 -100.0] in 7 s, done", False),
        ("3 rows: [0.27 -100.0] in 7 s, done", False),
        ("3 rows: [0.25 100.0] in 7 s, done", False),
        ("3 rows: [0.25 -100.0] in 7 s, failed", False),
        ("3 rows: [0.25 -100.0] in 7 s, done twice", False),
    ],
)
def test_only_spacing_rounding_and_what_is_left_out_may_differ(printed, is_shown):
    assert agrees("3 rows: [0.25 -100.0] in ... s, done", printed) == is_shown


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_snippets_run_and_print_what_the_page_shows(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    names = {}
    for (language, code), (next_language, shown) in itertools.pairwise([*blocks, ("", "")]):
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
            if next_language == "text":
                assert agrees(shown, printed), f"Shown:\n{shown}\nPrinted:\n{printed}"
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
