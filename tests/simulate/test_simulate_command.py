import shutil

import numpy as np
import pytest
from astropy.io import fits

from dia_tools.io.frames import read_frame
from dia_tools.io.tables import read_table
from dia_tools.simulate import Config, simulate_pair

SMALL = "dia-simulate --size 200 --transients 5"


def test_simulate_writes_reproducible_pixels_truth_and_wcs(shell, tmp_path):
    options = "--seed 3 --height 150 --rotation 30 --flip --distortion 3 --no-bleeds"
    shell(f"{SMALL} {options} -o a --write-stars a/stars.csv --threads 1")
    shell(f"{SMALL} {options} -o 'b c' --write-stars 'b c/stars.csv' --threads 2")
    shell("diff -r a 'b c'")
    if shutil.which("fitsverify"):
        shell("fitsverify -q a/ref.fits a/new.fits")
    settings = {"height": 150, "rotation": 30, "flip": True, "distortion": 3, "bleeds": False}
    simulation = simulate_pair(Config(size=200, transients=5, seed=3, **settings))
    ref, new = (read_frame(str(tmp_path / "a" / f"{role}.fits")) for role in ("ref", "new"))
    truth, stars = (read_table(tmp_path / "a" / name) for name in ("truth.csv", "stars.csv"))
    assert np.array_equal(new.pixels, simulation.new.pixels)
    assert fits.getheader(tmp_path / "a/new.fits")["BITPIX"] == 16
    assert set(truth["image_id"]) == {new.meta.image_id} != {ref.meta.image_id}
    assert truth["x"] == pytest.approx(simulation.truth["x"], abs=1e-3)
    assert new.meta.zero_point == pytest.approx(simulation.new.meta.zero_point)
    for frame, position in (
        (new, (stars["x"], stars["y"])),
        (ref, simulation.new_to_ref(stars["x"], stars["y"])),
    ):
        wcs_position = frame.meta.wcs.to_pixels(stars["ra"], stars["dec"])
        assert np.abs(np.subtract(wcs_position, position)).max() < 2e-3


def test_simulate_preset_series_without_wcs_writes_numbered_frames(shell, tmp_path):
    shell(f"{SMALL} -o s --preset eaba --exposure 30 --epochs 2 --references 2 --wcs absent")
    names = sorted(path.name for path in (tmp_path / "s").iterdir())
    assert names == ["new-01.fits", "new-02.fits", "ref-01.fits", "ref-02.fits", "truth.csv"]
    truth = read_table(tmp_path / "s/truth.csv")
    assert len(set(truth["image_id"])) == 2
    assert (truth["aperture"][0], truth["exposure_time"][0]) == (1.54, 30)
    assert read_frame(str(tmp_path / "s/new-02.fits")).meta.wcs is None


def test_simulate_pair_wrong_wcs_is_offset_by_wcs_error():
    simulation = simulate_pair(Config(size=64, transients=0, wcs="wrong", wcs_error=14))
    x = y = np.array([20.0])
    wcs_position = simulation.ref.meta.wcs.to_pixels(*simulation.new.meta.wcs.to_sky(x, y))
    assert np.hypot(*np.subtract(wcs_position, simulation.new_to_ref(x, y))) == pytest.approx(
        20, abs=0.01
    )


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--size 5", 2, "expected 64 to"),
        ("--gain nan", 2, "gain is nan"),
        ("--preset eaba --grid-index 3", 2, "mutually exclusive"),
        ("--grid-index 170", 3, "saturates"),
        ("--size 100 --shift-x 500", 3, "overlap is too small"),
    ],
)
def test_simulate_invalid_options_fail_with_one_line(shell, tmp_path, options, status, cause):
    message = shell(f"dia-simulate -o out {options}", status=status).stderr
    assert cause in message and message.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_simulate_without_galsim_names_the_extra(shell, tmp_path):
    (tmp_path / "galsim.py").write_text("raise ImportError")
    assert "dia-tools[simulate]" in shell("PYTHONPATH=$PWD dia-simulate -o out", status=1).stderr
