import json
import time
from pathlib import Path

import pytest
import tensorflow as tf

import keras_boostres as kb

REPLICAS = Path(__file__).with_name("replicas.py")
MAIN = ["resnet_shared", "resnet_dt", "grownet"]


@pytest.mark.parametrize(
    "names",
    [MAIN, pytest.param(["online_boosting", "adanet_dt", "boost_resnet"], marks=pytest.mark.slow)],
    ids=["main", "others"],
)
def test_two_logical_cpus_match_one(names, python):
    python(REPLICAS, "mirrored", *names)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("1 resnet_shared grownet_stem classifier", id="one core"),
        pytest.param("1", id="all on one core", marks=pytest.mark.slow),
        pytest.param("2 grownet_stem", id="two cores"),
        pytest.param("2 resumed", id="resumed", marks=pytest.mark.slow),
        pytest.param("2", id="all on two cores", marks=pytest.mark.slow),
    ],
)
def test_everything_trains_saves_and_exports_under_a_tpus_rules(arguments, python):
    python(REPLICAS.with_name("strict.py"), *arguments.split())


@pytest.mark.slow
def test_data_parallel_on_jax_matches_one_device(python):
    python(REPLICAS, "data_parallel", *MAIN, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="2")


@pytest.fixture
def two_workers(start_python, free_port):
    def start(*arguments):
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
        return [start_python(*arguments, TF_CONFIG=json.dumps(config)) for config in configs]

    return start


@pytest.mark.parametrize(
    "names", [["resnet_dt"], pytest.param(MAIN, marks=pytest.mark.slow)], ids=["one", "main"]
)
def test_two_workers_match_one(names, two_workers):
    for worker in two_workers(REPLICAS, "auto", *names):
        worker.finish()


@pytest.mark.slow
def test_killed_run_resumes_and_only_the_chief_writes(two_workers, tmp_path):
    (tmp_path / "own.toml").write_text("[model]\nname='resnet'\ndepth=8\n[training]\nepochs=3")
    command = ["-m", "boostres_cli", "zoo", "run", "own.toml", "--export=served"]
    workers = two_workers(*command)
    while not list(tmp_path.glob("runs/**/seed-0/checkpoint.npz")):
        assert workers[0].poll() is None, workers[0].output()
        time.sleep(0.05)
    for worker in reversed(workers):
        worker.kill()
    outputs = [worker.finish() for worker in two_workers(*command)]
    assert all("Epoch 1/3" not in output and "Epoch 3/3" in output for output in outputs)
    (result,) = tmp_path.glob("runs/**/result.json")
    assert len(json.loads(result.read_text())["history"]) == 3
    assert [path.name for path in (tmp_path / "served").iterdir()] == ["1"]


def test_a_tpu_is_looked_for_only_when_one_is_named(monkeypatch):
    asked = []
    monkeypatch.delenv("TPU_NAME", raising=False)
    monkeypatch.setattr(tf.distribute.cluster_resolver.TPUClusterResolver, "connect", asked.append)
    stand_in = type("TPUStrategy", (), {"__init__": lambda self, resolver: None})
    monkeypatch.setattr(tf.distribute, "TPUStrategy", stand_in)
    assert kb.distribute.get_strategy().num_replicas_in_sync == 1
    monkeypatch.setenv("TPU_NAME", "mine")
    assert isinstance(kb.distribute.get_strategy(), stand_in)
    assert asked == ["mine"]
