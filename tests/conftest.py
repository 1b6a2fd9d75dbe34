import os
import socket
import subprocess
import sys
import tempfile

import families
import hypothesis
import keras
import pytest

hypothesis.settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def trees_alone(monkeypatch):
    """Give every estimator of one test, such as a command's, boosted trees and no other member."""
    monkeypatch.setattr(
        "keras_boostres.tabular.estimator.TableEstimator.auto_config", families.TREES_ALONE
    )


class Python(subprocess.Popen):
    def __init__(self, arguments, folder, env):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-u", "-X", "faulthandler", *map(str, arguments)]
        streams = {"stdout": self.log, "stderr": self.log}
        super().__init__(command, cwd=folder, env=os.environ | env, **streams)

    def output(self):
        self.log.seek(0)
        return self.log.read()

    def finish(self):
        assert self.wait(600) == 0, self.output()[-5000:]
        return self.output()


@pytest.fixture
def start_python(tmp_path):
    """Start Python in the test's folder. What still runs when the test ends is killed."""
    started = []

    def start(*arguments, **env):
        started.append(Python(arguments, tmp_path, env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.log.close()


@pytest.fixture
def python(start_python):
    """Run Python to a successful end, and return what it printed."""
    return lambda *arguments, **env: start_python(*arguments, **env).finish()


@pytest.fixture
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    return find


@pytest.fixture
def policy():
    """Set Keras's global dtype policy for one test."""
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")
