import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"


def test_a_family_passes_only_if_its_loss_and_predictions_match(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")  # or the script would set it for later tests
    script = runpy.run_path(str(SCRIPT))
    device, cpu = (
        script["run_family"]("dndf", 64, tmp_path / "dndf.keras", is_reference)
        for is_reference in (False, True)
    )

    def passes(**changes):
        changed = dataclasses.replace(device, **changes)
        return script["report"](["dndf"], {"dndf": changed}, {"dndf": cpu})

    one_row_off = device.predictions + 0.03 * (np.arange(64) == 7)[:, None]
    assert passes()
    assert not passes(loss=1.1 * device.loss)
    assert not passes(loss=np.nan)
    assert not passes(predictions=one_row_off)
    assert not script["report"](["dndf"], {}, {"dndf": cpu})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_every_family_runs_through_without_an_accelerator(backend, python):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TPU_NAME": ""}
    printed = python(SCRIPT, "--batches", 1, KERAS_BACKEND=backend, **hidden)
    assert "NO ACCELERATOR WAS FOUND" in printed
