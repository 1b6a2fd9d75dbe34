"""Streamed photographs: python benchmarks/image_stream.py DATA speed|memory

The flower photographs are enlarged and saved as JPEG files in class folders. `speed` compares
images a CPU-second with `keras.utils.image_dataset_from_directory`, at 224 pixels and with the
cache off. `memory` reads 3,000 and 30,000 files, each in a process of its own. Use one thread.
"""

import concurrent.futures
import io
import multiprocessing
import resource
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import cpu_seconds, record
from PIL import Image, ImageOps

SIZE, BATCH, ROUNDS = (224, 224), 32, 9
# The (width, height) of the files, and how many of them to time.
SOURCES = {(224, 224): 320, (320, 240): 320, (500, 375): 320, (2048, 1536): 32}


def write_photographs(data, folder, count, shape):
    table = pd.read_parquet(Path(data, "images/flowers.parquet"))[: min(count, 1000)]
    contents = []
    for image in table["image"]:
        enlarged = ImageOps.fit(Image.open(io.BytesIO(image)), shape)
        enlarged.save(content := io.BytesIO(), "jpeg", quality=90)
        contents.append(content.getvalue())
    for number in range(count):
        row = number % len(table)
        (parent := Path(folder, table["label_name"].iloc[row])).mkdir(exist_ok=True)
        (parent / f"{number}.jpg").write_bytes(contents[row])


def one_pass(batches):
    return cpu_seconds(lambda: sum(1 for _ in batches))


def speed(folder, count):
    import keras

    import keras_boostres as kb

    kb.data.images.MAX_CACHE_BYTES = 0
    images = kb.data.read_images(folder, size=SIZE)["train"]
    datasets = {
        "keras": keras.utils.image_dataset_from_directory(
            folder, image_size=SIZE, batch_size=BATCH, verbose=False
        ),
        "resized": images.batches(BATCH, shuffle=True),
        "random_crops": images.batches(BATCH, shuffle=True, random_crop=0.35, flip=True),
    }
    # Each pass starts by optimising its graph. That is timed apart.
    rates = {name: [] for name in datasets}
    starts = {name: [] for name in datasets}
    for _ in range(ROUNDS + 1):
        for name, batches in datasets.items():
            starts[name].append(cpu_seconds(lambda batches=batches: iter(batches)))
            iterator = iter(batches)
            rates[name].append(count / one_pass(iterator))
    return {
        "images_a_cpu_second": {n: round(statistics.median(r[1:])) for n, r in rates.items()},
        "times_as_fast_as_keras": round(
            statistics.median(np.divide(rates["resized"], rates["keras"])[1:]), 2
        ),
        "seconds_to_start_a_pass": {n: round(statistics.median(s), 3) for n, s in starts.items()},
        "check_ms_an_image": round(
            1000 * cpu_seconds(lambda: kb.data.read_images(folder, size=SIZE)) / count, 2
        ),
    }


def memory(folder):
    import keras_boostres as kb

    images = kb.data.read_images(folder, size=SIZE)["train"]
    seconds = one_pass(images.batches(BATCH, shuffle=True, random_crop=0.35, flip=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"peak_mib": round(peak), "cpu_seconds": round(seconds, 1)}


def speed_rows(data):
    for shape, count in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_photographs(data, folder, count, shape)
            yield {"files": shape, **speed(folder, count)}


def memory_rows(data):
    for count in (3_000, 30_000):
        spawn = multiprocessing.get_context("spawn")
        with (
            tempfile.TemporaryDirectory() as folder,
            concurrent.futures.ProcessPoolExecutor(1, spawn) as pool,
        ):
            write_photographs(data, folder, count, SIZE)
            yield {"images": count, **pool.submit(memory, folder).result()}


if __name__ == "__main__":
    data, kind = sys.argv[1:]
    record(f"image_stream_{kind}", {"speed": speed_rows, "memory": memory_rows}[kind](data))
