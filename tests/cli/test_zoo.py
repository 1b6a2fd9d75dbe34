import json
import statistics
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_help_and_list_do_not_load_tensorflow(python):
    for arguments, expected in [(["--help"], "zoo"), (["zoo", "list"], "cifar10_short")]:
        output = python("-X", "importtime", "-m", "boostres_cli", *arguments)
        assert expected in output
        assert " tensorflow\n" not in output


@pytest.mark.slow
def test_run_reports_seeds_and_exports(python, tmp_path):
    (tmp_path / "own.toml").write_text(
        "[model]\nname = 'resnet'\ndepth = 8\nbatch_norm_momentum = 0.5\n"
        "[training]\nepochs = 3\nbatch_size = 32\nlearning_rate = 0.05"
    )
    output = python("-m", "boostres_cli", "zoo", "run", "own.toml", "--seeds=2", "--export=served")
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/**/result.json")]
    scores = [result["accuracy"]["test"] for result in results]
    assert f"{statistics.mean(scores):.4f} ± {statistics.stdev(scores):.4f}" in output
    assert output.startswith("Devices: ")
    assert "says: 0 1 2 3 4" in python(EXAMPLES / "call_export.py", "served")
