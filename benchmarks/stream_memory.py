"""Peak memory as a stream grows tenfold: python benchmarks/stream_memory.py DATA grownet|file

Each length runs in a process of its own. `grownet` grows three stages on a tf.data stream of
covtype. `file` is `fit_file`, with a small ResNet-DT, on a Parquet file of copies of covtype.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
from common import add_missing, seconds


def grownet(source, copies):
    import tensorflow as tf

    import keras_boostres as kb

    table = pyarrow.parquet.read_table(source).to_pandas().sample(200_000, random_state=0)
    arrays = table.iloc[:, :-1].to_numpy("float32"), (table["target"].astype(int) == 2).to_numpy()
    stream = tf.data.Dataset.from_tensors(arrays).rebatch(2048).repeat(copies)
    model = kb.zoo.grownet(54, num_stages=3)
    model.compile()
    return seconds(lambda: model.fit(stream, verbose=0))


def file(source, copies):
    import keras_boostres as kb

    with tempfile.TemporaryDirectory() as folder:
        path, reader = Path(folder) / "long.parquet", pyarrow.parquet.ParquetFile(source)
        with pyarrow.parquet.ParquetWriter(path, reader.schema_arrow) as writer:
            for _ in range(copies):
                for batch in reader.iter_batches():
                    writer.write_batch(batch)
        options = {"num_trees": 2, "depth": 3, "width": 16}
        estimator = kb.BoostResClassifier("resnet_dt", model_options=options, max_steps=200)
        return seconds(lambda: kb.tabular.fit_file(estimator, path, "target"))


def run(kind, copies):
    source = Path(sys.argv[1]) / "tabular/covtype.parquet"
    took = {"grownet": grownet, "file": file}[kind](source, copies)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": round(took, 1), "peak_gib": round(peak, 3)}


def measure(**case):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, **case).result()


if __name__ == "__main__":
    cases = [{"kind": sys.argv[2], "copies": copies} for copies in (1, 10)]
    print(*add_missing("stream_memory", cases, measure), sep="\n")
