"""Comparison with HOTPANTS 5.1.11, as recorded by `benchmarks.hotpants_agreement --write`."""

import json
from contextlib import chdir
from itertools import cycle, product
from pathlib import Path
from types import SimpleNamespace

import pytest
from pytest import approx

from benchmarks import hotpants_agreement
from benchmarks.hotpants_agreement import BIN, PAIRS, measure_outputs
from dia_tools.cli.hotpants import main

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
# Each pair in both directions, cycling through the normalizations.
CASES = [(*case, unit) for case, unit in zip(product(PAIRS, "ti"), cycle("tiu"), strict=False)]
SHARPER_FRAME = dict.fromkeys(("base", "crowded", "undersampled", "varying"), "t") | {"sharp": "i"}
TRUE_FLUX_RATIO = 0.9  # new / reference in the simulated pairs


def run_in_process(command, cwd, **_):
    """Replace `subprocess.run`, so that both directions of a pair share its preparation."""
    with chdir(cwd), main.make_context("dia-hotpants", command[1:]) as context:
        context.invoke(main.callback, **context.params)
    return SimpleNamespace(returncode=0)


@pytest.mark.parametrize(("name", "direction", "unit"), CASES)
def test_outputs_agree_with_hotpants(data, monkeypatch, name, direction, unit):
    monkeypatch.setattr(hotpants_agreement, "subprocess", SimpleNamespace(run=run_in_process))
    mode = f"-c {direction} -n {unit}"
    actual, _ = measure_outputs(BIN / "dia-hotpants", data / "pairs" / name, mode)
    expected = EXPECTED[f"{name} {mode}"]
    assert actual["convolved"] == expected["convolved"]
    assert actual["artifacts"] <= expected["artifacts"]
    assert actual["noise"] == approx(actual["scatter"], rel=0.05)
    if SHARPER_FRAME.get(name) == direction:
        assert actual["ksum"] == approx(expected["ksum"], rel=0.01)
        assert actual["flux"] == approx(expected["flux"], rel=0.01)
        assert actual["noise"] == approx(expected["noise"], rel=0.05)
    elif name in SHARPER_FRAME:
        # Deconvolution. The kernel retains more power at high frequencies than that of HOTPANTS,
        # which raises the noise but leaves fewer artifacts and a kernel sum near the true value.
        assert 1.05 < actual["noise"] / expected["noise"] < 1.6
        assert actual["artifacts"] < expected["artifacts"]
        true_sum = TRUE_FLUX_RATIO if direction == "t" else 1 / TRUE_FLUX_RATIO
        assert actual["ksum"] == approx(true_sum, rel=0.011)
        assert actual["flux"] == approx(expected["flux"], rel=0.02)
    else:
        # Equal seeing. The kernel is nearly a delta function and amplifies the noise slightly more
        # than that of HOTPANTS. Each flux is a median of 22 sources, with a standard error of 1%.
        assert 1 < actual["noise"] / expected["noise"] < 1.1
        assert actual["ksum"] == approx(expected["ksum"], rel=0.01)
        assert actual["flux_error"] == approx(0.01, abs=0.005)
        assert actual["flux"] == approx(expected["flux"], rel=0.025)
