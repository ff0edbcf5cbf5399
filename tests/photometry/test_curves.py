import numpy as np
import pytest
import seasons
from fields import expose_frame

from dia_tools import api
from dia_tools.core import mask as bits
from dia_tools.core.table import Table
from dia_tools.photometry.curves import assign_nights, bin_curves
from dia_tools.photometry.forced import measure_light_curves


@pytest.mark.parametrize("longitude", [0, 0.3, 0.5, 0.9])
def test_assign_nights_keeps_night_together_at_any_longitude(longitude):
    mjd = 60000 + longitude + np.array([-0.2, 0.2, 0.85, 1.1, 5, np.nan, np.nan])
    assert list(assign_nights(mjd)) == [0, 0, 1, 1, 2, 3, 4]


def test_bin_curves_keeps_reference_noise_and_excludes_saturated_rows():
    rows = {
        "id": [1, 1, 1, 1, 1, 2],
        "mjd": [1.1, 1.2, 1.3, 1.4, 1.5, 1.1],
        "flux": [90, 110, 900, np.nan, 10, np.nan],
        "flux_err": [5, 5, 5, np.nan, 5, np.nan],
        "flux_err_ref": [3] * 6,
        "flags": [0, bits.BAD, bits.SATURATED, bits.NO_DATA, 0, bits.NO_DATA],
        "zp": [25] * 6,
        "mag_limit": [25 - 2.5 * np.log10(25)] * 6,
    }
    table = Table({name: np.array(values, float) for name, values in rows.items()})
    table = table.with_columns({"filter": np.array(list("rrrrgr"), object)})
    binned = bin_curves(table, np.zeros(6, int), 5)
    assert list(binned["filter"]) == list("rgr") and list(binned["n_binned"]) == [2, 1, 0]
    error = np.hypot(4 / 2**0.5, 3)
    names = "mjd", "flux", "flux_err", "mag", "mag_limit", "flags"
    expected = 1.15, 100, error, 20, 25 - 2.5 * np.log10(5 * error), bits.BAD
    assert [binned[name][0] for name in names] == pytest.approx(expected)
    assert np.isnan(binned["mag"][1:]).all() and np.isnan(binned["flux"][2])


def test_bin_curves_blank_positions_scatter_by_their_errors_with_shallow_reference():
    scene = seasons.render_scene(np.zeros(len(seasons.SOURCES)), 3.2)
    ref = api.prepare_image(expose_frame(scene, 0, "ref", gain=1.0))
    frames = [expose_frame(scene, n, f"{n}", gain=1.0, mjd=60000.0) for n in range(1, 6)]
    differences = [api.subtract_images(ref, frame, "zackay") for frame in frames]
    x, y = np.mgrid[8:153:6, 8:153:6].reshape(2, -1).astype(float)
    targets = Table({"id": np.arange(len(x)), "x": x, "y": y})
    curves = measure_light_curves([lambda item=item: item for item in differences], targets)
    assert np.median(curves["flux_err_ref"] / curves["flux_err"]) == pytest.approx(
        0.5**0.5, abs=0.03
    )
    # Independent epochs would give a scatter of √3; the standard error is 3%.
    assert bin_curves(curves, assign_nights(curves["mjd"]), 5)["snr"].std() == pytest.approx(
        1, abs=0.1
    )
