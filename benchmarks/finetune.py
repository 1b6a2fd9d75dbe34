"""The finetune recipe on flowers, scored through its export: python benchmarks/finetune.py DATA OUT

The command sees only the training photographs, as class folders in OUT/train. The test photographs
reach the export as JPEG bytes. Use one thread. A run that resumes from OUT times only what is left.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from common import record

BATCH = 50


def train(table, out):
    for row, photograph in table.iterrows():
        (folder := out / "train" / photograph["label_name"]).mkdir(parents=True, exist_ok=True)
        (folder / f"{row}.jpg").write_bytes(photograph["image"])
    options = ["--data", out / "train", "--out", out / "runs", "--export", out / "served"]
    command = [sys.executable, "-m", "boostres_cli", "zoo", "run", "finetune", *options]
    subprocess.run(command, check=True)
    times = os.times()
    return {"command_cpu_minutes": round((times.children_user + times.children_system) / 60, 1)}


def score(table, out):
    import tensorflow as tf

    latest = max((out / "served").glob("[0-9]*"), key=lambda version: int(version.name))
    served, start, labels = tf.saved_model.load(latest), time.process_time(), []
    for files in tf.data.Dataset.from_tensor_slices(table["image"].tolist()).batch(BATCH):
        labels += served.signatures["serving_encoded"](images=files)["label"].numpy().tolist()
    is_right = table["label_name"] == [label.decode() for label in labels]
    return {
        "test_accuracy": is_right.mean(),
        "by_class": is_right.groupby(table["label_name"]).mean().round(3).to_dict(),
        "scoring_cpu_minutes": round((time.process_time() - start) / 60, 1),
    }


if __name__ == "__main__":
    flowers = pd.read_parquet(Path(sys.argv[1], "images/flowers.parquet"))
    splits, out = dict(list(flowers.groupby("split"))), Path(sys.argv[2])
    record("finetune", [train(splits["train"], out) | score(splits["test"], out)])
