"""Nothing is lost: writes are whole, and two writers do not overwrite each other."""

import errno
import os
import threading
import uuid
from pathlib import PurePosixPath, PureWindowsPath

import keras
import pytest
import tensorflow as tf
from families import FIXTURES, TABLE

import keras_boostres as kb
from keras_boostres._io import archives, files, paths

FILL_THE_DISK = """
import resource, signal, sys
from boostres_cli.main import main
import keras_boostres
sys.dont_write_bytecode = True  # The limit would cut off the caches of later imports.
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
for sys.argv[1:] in (
    ["update", "m.keras", "t.csv", "--target=y"],
    ["train", "t.csv", "--target=y", "--task=regression", "--max-steps=1", "--out=m.keras"],
    ["export", "m.keras", "served"],
):
    try:
        main()
    except SystemExit as stop:
        print(stop.code)
"""


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    with files.staged(link) as scratch:
        scratch.write_text("new")
    assert (real.read_text(), real.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        0o600,
        True,
    )


def test_a_write_removes_the_scratch_folders_of_killed_runs_and_no_others(tmp_path):
    with files.staged(tmp_path / "first") as scratch:
        scratch.touch()
    scratch.mkdir(parents=True)  # as a killed process leaves it, with no lock
    elsewhere, old = (tmp_path / f".staging-{digit * 32}" for digit in "01")
    elsewhere.mkdir()
    old.mkdir()
    os.utime(old, (0, 0))
    with files.staged(tmp_path / "first") as first, files.staged(tmp_path / "second") as second:
        first.touch()
        second.touch()
    assert {path.name for path in tmp_path.iterdir()} == {elsewhere.name, "first", "second"}


def test_a_new_folder_is_staged_with_ordinary_rights_and_a_failure_leaves_no_parent(tmp_path):
    (tmp_path / "ordinary").mkdir()
    with pytest.raises(KeyError) as failure, files.staged(tmp_path / "a" / "b" / "1") as scratch:
        raise KeyError(scratch.parent.stat().st_mode)
    assert failure.value.args == ((tmp_path / "ordinary").stat().st_mode,)
    assert [path.name for path in tmp_path.iterdir()] == ["ordinary"]


@pytest.mark.parametrize(
    ("path", "parent"),
    [
        ("file:///a/m.keras", "file:///a"),
        ("hdfs:///a/m.keras", "hdfs:///a"),
        ("hdfs:///m.keras", "hdfs:///"),
        ("gs://bucket/a/", "gs://bucket"),
        (PurePosixPath("file:///a/m.keras"), "file:///a"),
        (PurePosixPath("gs://bucket/a/m.keras"), "gs://bucket/a"),
        (PureWindowsPath("gs://bucket/a/m.keras"), "gs://bucket/a"),
    ],
)
def test_a_url_has_its_parent(path, parent):
    assert paths.parent(path) == parent
    assert paths.join(parent, "b") == f"{parent.removesuffix('/')}/b"


@pytest.mark.parametrize("is_folder", [True, False])
def test_an_upload_that_fails_halfway_leaves_nothing(is_folder, tmp_path, monkeypatch):
    def copy_and_fail(source, target, copy=tf.io.gfile.copy):
        copy(source, target)
        raise OSError("the connection is lost")

    def upload(store):
        with files.staged(f"{store}/1", overwrite=False) as scratch:
            file = scratch / "variables" / "data" if is_folder else scratch
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("weights")

    for store in (f"ram://{uuid.uuid4().hex}", tmp_path.as_uri()):
        monkeypatch.setattr(tf.io.gfile, "copy", copy_and_fail)
        with pytest.raises(OSError, match="connection"):
            upload(store)
        monkeypatch.undo()
        assert paths.children(store) == []
        upload(store)
        assert paths.children(store) == ["1"]


def test_an_argument_of_a_later_keras_is_dropped_and_weights_and_assets_load(tmp_path, monkeypatch):
    lookup = keras.layers.IntegerLookup(output_mode="multi_hot")
    lookup.adapt([7, 7, 9])
    head = keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, head])
    config = head.get_config() | {"later": False}
    monkeypatch.setattr(head, "get_config", lambda: config)
    model.save(tmp_path / "m.keras")
    monkeypatch.setitem(archives._UNKNOWN, "later", False)
    rows = tf.constant([[7], [9]], "int64")
    assert kb.load(tmp_path / "m.keras")(rows).numpy().tolist() == model(rows).numpy().tolist()


def test_the_chiefs_index_may_be_text(monkeypatch):
    for index, is_chief in [("0", True), ("1", False)]:
        monkeypatch.setenv("TF_CONFIG", f'{{"task": {{"type": "worker", "index": "{index}"}}}}')
        assert kb.distribute.is_chief() == is_chief


def test_changes_queue_and_a_strangers_change_is_noticed(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add_twenty():
        for _ in range(20):
            with files.exclusive(counter), files.staged(counter) as scratch:
                scratch.write_text(str(int(counter.read_text()) + 1))

    threads = [threading.Thread(target=add_twenty) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert counter.read_text() == "60"
    with files.exclusive(counter) as check_unchanged:
        counter.write_text("61")
        with pytest.raises(OSError, match="Another program changed"):
            check_unchanged()


def test_of_two_exports_to_one_version_the_later_fails(tmp_path):
    later = files.staged(tmp_path / "1", overwrite=False)
    later.__enter__().mkdir()
    with files.staged(tmp_path / "1", overwrite=False) as earlier:
        earlier.mkdir()
        (earlier / "saved_model.pb").touch()
    with pytest.raises(FileExistsError, match="never overwritten"):
        later.__exit__(None, None, None)
    assert (tmp_path / "1" / "saved_model.pb").exists()


def test_a_full_disk_names_the_file_and_keeps_it(tmp_path):
    (file := tmp_path / "model").write_text("old")
    with pytest.raises(OSError, match=r"Cannot write .*model: No space left"), files.staged(file):
        raise OSError(errno.ENOSPC, "the disk is full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.slow
def test_a_full_disk_gives_one_line_and_keeps_the_model(python, tmp_path):
    saved = (FIXTURES / "regressor.keras").read_bytes()
    (tmp_path / "m.keras").write_bytes(saved)
    TABLE.assign(y=1.0).to_csv(tmp_path / "t.csv", index=False)
    output = python("-c", FILL_THE_DISK)
    assert output.count("Error: ") == output.count("File too large") == 3, output
    assert "Traceback" not in output
    assert (tmp_path / "m.keras").read_bytes() == saved
