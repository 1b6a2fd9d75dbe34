"""GrowNet beside its authors' procedure: python benchmarks/grownet_speed.py DATA"""

import sys
from pathlib import Path

import keras
import pandas as pd
import torch
from authors_grownet import AuthorsGrowNet
from common import cpu_seconds, record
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


def ours(name, optimizer, batch_size, epochs=None, **options):
    keras.utils.set_random_seed(0)
    model = kb.zoo.grownet(54, **options)
    model.compile(optimizer)
    took = cpu_seconds(lambda: model.fit(x[train], y[train], batch_size, epochs, verbose=0))
    return row(name, took, model.predict(x[test], 4096, verbose=0)[:, 1])


def ours_at_best():
    muon = kb.models.StackedMuon(0.035, adam_beta_1=0.7, adam_lr_ratio=0.4, momentum=0.8)
    return ours("ours, best settings", muon, 1024, epochs=10, num_stages=4, hidden_units=128)


def authors():
    torch.manual_seed(0)
    model = AuthorsGrowNet(stages=40, hidden=32, batch_size=2048)
    took = cpu_seconds(lambda: model.fit(x[train], y[train]))
    return row("authors", took, model.scores(x[test]))


def row(name, took, scores):
    return {
        "model": name,
        "cpu_seconds": round(took, 1),
        "auc": round(roc_auc_score(y[test], scores), 4),
    }


record("grownet_speed", [ours("ours", None, 2048, num_stages=40), authors(), ours_at_best()])
