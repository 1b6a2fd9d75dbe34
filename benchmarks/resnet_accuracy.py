"""Siu's three ResNets on CIFAR-10 and SVHN: python benchmarks/resnet_accuracy.py DATA

The runs are those of `boostres zoo run`, and resume as they do. Stored results are not measured
again. The default precision is fast on a GPU, and on a CPU that has bfloat16. The recipes
that go on from an earlier run train in float32, as the shipped weights did.
"""

import argparse
from pathlib import Path

import pandas as pd
from common import add_missing

import keras_boostres as kb

# Each recipe that goes on from an earlier run, with that run's recipe and model.
CONTINUED = {
    "cifar10_plain": ("cifar10", "resnet20"),
    "cifar10_shrinkage": ("cifar10", "resnet20_shrinkage"),
    "cifar10_shared": ("cifar10_shrinkage", "resnet20_shrinkage"),
}
SOURCES = dict.fromkeys(["cifar10", *CONTINUED], "images/cifar10")
SOURCES["svhn_short"] = "images/svhn.parquet"
MODELS = ["resnet20", "resnet20_shrinkage", "resnet20_shared"]
PAPER = {"cifar10": [0.9153, 0.9187, 0.8857], "svhn_short": [0.9463, 0.9485, 0.9463]}
PAPER |= dict.fromkeys(CONTINUED, PAPER["cifar10"])


def precision_of(recipe):
    return "float32" if recipe in CONTINUED else arguments.precision


def measure(recipe, model, precision, seed):
    options = {"name": model}
    if recipe in CONTINUED:
        earlier, earlier_model = CONTINUED[recipe]
        start = arguments.out / earlier / earlier_model / f"seed-{seed}" / "model.keras"
        if not start.exists():
            measure(earlier, earlier_model, precision_of(earlier), seed)
        options["weights"] = str(start)
    settings = kb.experiments.read_recipe(
        recipe,
        model=options,
        data={"source": str(arguments.data / SOURCES[recipe])},
        training={"precision": precision},
    )
    folder = arguments.out / recipe / model / f"seed-{seed}"
    return kb.experiments.run_recipe(settings, folder, seed=seed, verbose=2)["accuracy"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--recipes", nargs="+", choices=SOURCES, default=SOURCES)
parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
parser.add_argument("--seeds", nargs="+", type=int, default=[0])
parser.add_argument("--precision", default="mixed_bfloat16")
parser.add_argument("--out", type=Path, default=Path("runs"))
arguments = parser.parse_args()
cases = [
    {"recipe": recipe, "model": model, "precision": precision_of(recipe), "seed": seed}
    for seed in arguments.seeds
    for recipe in arguments.recipes
    for model in arguments.models
    if recipe not in CONTINUED or model == kb.experiments.read_recipe(recipe).model["name"]
]
rows = pd.DataFrame(add_missing("resnet_accuracy", cases, measure))
table = rows.groupby(["recipe", "precision", "model"])["test"].agg(["mean", "std", "count"])
table["paper"] = [PAPER[recipe][MODELS.index(model)] for recipe, _, model in table.index]
print(table.round(4).to_string())
