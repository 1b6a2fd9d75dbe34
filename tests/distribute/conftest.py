import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Give each test a folder and collective keys of its own.

    Every `MirroredStrategy` numbers its collective ops from the same base, so a second one in the
    process would collide with the first.
    """
    monkeypatch.chdir(tmp_path)
    tf.distribute.MirroredStrategy._collective_key_base += 100_000
