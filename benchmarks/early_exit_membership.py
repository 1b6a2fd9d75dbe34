"""Whether an exit shows its rows: python benchmarks/early_exit_membership.py DATA CACHE [MODEL ...]

Someone who holds the file guesses that a row was in `data` if an exit's logits for it are close to
the model's. An area under the ROC curve of 0.5 is chance.
"""

import sys
from pathlib import Path

import early_exit_models
import keras
import numpy as np
from common import record
from sklearn.metrics import roc_auc_score

import keras_boostres as kb
from keras_boostres.exits.classes import logits_of
from keras_boostres.exits.fitting import logits_at
from keras_boostres.exits.layouts import READINGS, block_by_block
from keras_boostres.exits.rows import as_state
from keras_boostres.exits.scheduler import Scheduler

ROWS = 300


def measure(name, data, cache):
    model, (x, _), *_ = getattr(early_exit_models, name)(data, cache)

    def part(start, stop):
        return keras.tree.map_structure(lambda values: values[start * ROWS : stop * ROWS], x)

    fast = kb.early_exit(model, data=part(0, 1), validation_data=part(2, 3), verbose=0)
    meaning = fast.output_meaning
    cascade = block_by_block(fast.model, fast.record.blocks, meaning)
    scheduler = Scheduler.of(cascade, fast.variables, fast.record.paddings)
    results = scheduler.run_through(as_state(part(0, 2), fast.input), 32)
    targets = logits_of(results[-1][0], meaning)
    areas = [
        roc_auc_score(
            np.arange(2 * ROWS) < ROWS, -np.square(logits_at(exit, summary) - targets).sum(1)
        )
        for exit, (summary,) in zip(fast.exits, results[READINGS], strict=True)
    ]
    return {"model": name, "mean": np.mean(areas), "median": np.median(areas), "most": max(areas)}


if __name__ == "__main__":
    names = sys.argv[3:] or ["distilbert", "dinov2", "resnet18"]
    record("early_exit_membership", [measure(name, *map(Path, sys.argv[1:3])) for name in names])
