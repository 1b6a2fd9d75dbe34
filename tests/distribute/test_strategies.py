import json
import time

import pytest
import tensorflow as tf
from distribute import replicas

import keras_boostres as kb

MAIN = ["resnet_shared", "resnet_dt", "grownet"]
OTHERS = ["resnet_dt", "online_boosting", "adanet_dt", "boost_resnet"]


@pytest.fixture
def mirrored():
    strategy = kb.distribute.get_strategy("mirrored")
    assert strategy.num_replicas_in_sync == 2
    return strategy


@pytest.mark.parametrize(
    "name",
    ["resnet_shared", "grownet", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)],
)
def test_two_logical_cpus_match_one(name, mirrored):
    replicas.compare(name, mirrored.scope())


@pytest.mark.slow
def test_the_default_estimator_fits_on_two_logical_cpus(mirrored):
    replicas.fit_estimator(mirrored.scope(), max_steps=2)


@pytest.mark.slow
def test_data_parallel_on_jax_matches_one_device(python):
    python(replicas.__file__, *MAIN, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="2")


@pytest.fixture
def two_workers(start_python, free_port):
    def start(*arguments):
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
        return [start_python(*arguments, TF_CONFIG=json.dumps(config)) for config in configs]

    return start


@pytest.mark.parametrize(
    "names",
    [["resnet_dt", "small_estimator"], pytest.param([*MAIN, "auto"], marks=pytest.mark.slow)],
    ids=["one", "main"],
)
def test_two_workers_match_one(names, two_workers):
    for worker in two_workers(replicas.__file__, *names):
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
