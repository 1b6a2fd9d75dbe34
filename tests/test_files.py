"""Nothing is lost: writes are whole, and two writers do not overwrite each other."""

import threading

import keras
import pytest
from families import FIXTURES, TABLE

import keras_boostres as kb
from keras_boostres._utils import files

FILL_THE_DISK = """
import resource, signal, sys
from boostres_cli.main import main
import keras_boostres
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
for sys.argv[1:] in (["update", "m.keras", "t.csv", "--target=y"], ["export", "m.keras", "served"]):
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
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    later = files.staged(tmp_path / "1", overwrite=False)
    later.__enter__().mkdir()
    kb.export(model, tmp_path)
    with pytest.raises(FileExistsError, match="never overwritten"):
        later.__exit__(None, None, None)
    assert (tmp_path / "1" / "saved_model.pb").exists()


def test_a_full_disk_gives_one_line_and_keeps_the_model(python, tmp_path):
    saved = (FIXTURES / "regressor.keras").read_bytes()
    (tmp_path / "m.keras").write_bytes(saved)
    TABLE.assign(y=1.0).to_csv(tmp_path / "t.csv", index=False)
    output = python("-c", FILL_THE_DISK)
    assert output.count("Error: ") == output.count("Cannot write") == 2, output
    assert "Traceback" not in output
    assert (tmp_path / "m.keras").read_bytes() == saved
