"""GrowNet beside its authors' procedure: python benchmarks/grownet_speed.py DATA"""

import sys
from pathlib import Path

import keras
import pandas as pd
import torch
from authors_grownet import AuthorsGrowNet
from common import record, seconds
from sklearn.metrics import roc_auc_score

import keras_boostres as kb

table = pd.read_parquet(Path(sys.argv[1]) / "tabular/covtype.parquet").sample(
    frac=1, random_state=0
)
x, y = (
    table.iloc[:, :-1].to_numpy("float32"),
    (table["target"].astype(int) == 2).to_numpy("float32"),
)
train, test = slice(200_000), slice(-100_000, None)


def ours(batch_size, epochs=None, **options):
    keras.utils.set_random_seed(0)
    model = kb.zoo.grownet(54, **options)
    model.compile()
    took = seconds(lambda: model.fit(x[train], y[train], batch_size, epochs, verbose=0))
    auc = roc_auc_score(y[test], model.predict(x[test], 4096, verbose=0)[:, 1])
    return {
        "model": "ours",
        "batch_size": batch_size,
        "epochs": epochs,
        **options,
        "seconds": took,
        "auc": auc,
    }


def authors():
    torch.manual_seed(0)
    model = AuthorsGrowNet(stages=40, hidden=32, batch_size=2048)
    took = seconds(lambda: model.fit(x[train], y[train]))
    return {
        "model": "authors",
        "seconds": took,
        "auc": roc_auc_score(y[test], model.scores(x[test])),
    }


record(
    "grownet_speed",
    [ours(2048, num_stages=40), authors(), ours(1024, 16, num_stages=4, hidden_units=128)],
)
