import json
import statistics
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.stats import beta

import keras_boostres as kb

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_help_and_list_do_not_load_tensorflow(python):
    for arguments, expected in [(["--help"], "zoo"), (["zoo", "list"], "cifar10_short")]:
        output = python("-X", "importtime", "-m", "boostres_cli", *arguments)
        assert expected in output
        assert " tensorflow\n" not in output


def test_set_changes_single_settings_and_the_score_has_an_interval(boostres, monkeypatch):
    def linear(input_shape, num_classes, **unused_options):
        head = keras.layers.Dense(num_classes, "softmax")
        return keras.Sequential([keras.Input(input_shape), keras.layers.Flatten(), head])

    monkeypatch.setitem(kb.zoo.registry._builders, "linear", linear)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 6, 6, 3))):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype("uint8")).save(f"photos/{number % 2}/{number}.png")
    settings = [
        "model.name=linear",
        "model.max_norm=none",
        "data.size=4",
        "data.flip=false",
        "data.validation_fraction=0.5",
        "training.optimizer=adam",
        "training.learning_rate=3e-4",
    ]
    printed = boostres(" --set ".join(["zoo run digits --data photos --epochs 1", *settings]))
    result = json.loads(Path("runs/digits/linear/seed-0/result.json").read_text())
    data, training = result["recipe"]["data"], result["recipe"]["training"]
    assert (data["size"], data["flip"], data["shift"]) == ([4, 4], False, 1)
    assert result["recipe"]["model"]["max_norm"] is None
    assert (training["optimizer"], training["learning_rate"]) == ("adam", 3e-4)
    right = round(result["accuracy"]["validation"] * 20)
    low, high = beta.ppf([0.025, 0.975], [right, right + 1], [21 - right, 20 - right])
    assert f"(95% interval: {low:.3f} to {high:.3f})" in printed
    assert printed.endswith("model: runs/digits/linear/seed-0/model.keras\n")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("size=128", "takes TABLE.KEY=VALUE"),
        ("data.size", "takes TABLE.KEY=VALUE"),
        ("data.sise=128", "Did you mean 'size'"),
        ("data.size=128x96", "one side, or [height, width]"),
        ("data.source=2024", "'2024' is not a file"),
        ("training.learning_rate=fast", "must be a number"),
        ("model.etta=0.5", "Did you mean 'eta'"),
    ],
)
def test_a_wrong_setting_names_its_cause(setting, message, boostres):
    assert message in boostres(f"zoo run digits --set {setting}")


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
