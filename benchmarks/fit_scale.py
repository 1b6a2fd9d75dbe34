"""What threads and time limits do to a large fit: python benchmarks/fit_scale.py DATA THREADS

Covtype, its commonest class against the rest. Each case runs in a new process, and is added to
results/fit_scale.jsonl unless it is there.
"""

import concurrent.futures
import multiprocessing
import os
import resource
import sys

import numpy as np
from common import add_missing, seconds
from tables import read_table

CAPS = [{"time_limit": 10}, {"time_limit": 30}]


def fit(rows, options):
    import keras_boostres as kb

    x, y = read_table(sys.argv[1], "covtype")
    order, y = np.random.default_rng(0).permutation(len(y)), y == np.bincount(y).argmax()
    train, test = order[:rows], order[-20_000:]
    estimator = kb.BoostResClassifier(**options)
    took = seconds(lambda: estimator.fit(x.iloc[train], y[train]))
    return {
        "seconds": round(took, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
        "error": round(1 - estimator.score(x.iloc[test], y[test]), 4),
        "members": [member.name for member in estimator.model_.members],
    }


def measure(rows, threads, options):
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ[name] = str(threads)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fit, rows, options).result()


if __name__ == "__main__":
    threads = int(sys.argv[2])
    cases = [(50_000, cap) for cap in CAPS if threads == 1] + [(50_000, {})]
    cases = [{"rows": rows, "threads": threads, "options": options} for rows, options in cases]
    print(*add_missing("fit_scale", cases, measure), sep="\n")
