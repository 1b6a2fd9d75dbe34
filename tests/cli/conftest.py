import sys
import warnings

import pytest

from boostres_cli.main import main


@pytest.fixture
def boostres(tmp_path, monkeypatch, capsys):
    """Run a command; return its standard output, or its error line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["boostres", *command.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr().out
        return stop.value.code or printed

    return run
