from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from benchmarks import lightcurves
from dia_tools.align import align
from dia_tools.core import mask as bits
from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.frame import ZeroPointMap
from dia_tools.core.mesh import Mesh
from dia_tools.core.table import Table
from dia_tools.io.bundles import write_difference
from dia_tools.io.tables import get_texts, read_table
from dia_tools.photometry.forced import measure_light_curves
from dia_tools.simulate import Config, simulate_epochs, simulate_references
from dia_tools.subtract import METHODS

CONFIG = Config(seed=5, size=288, transients=0, hostless=6, min_snr=60, max_snr=200)


def subtract(ref, new):
    return METHODS["hotpants"](align(ref, new))


def measure_curves(differences, targets):
    return measure_light_curves([lambda item=item: item for item in differences], targets)


def replace_meta(difference, **changes):
    return replace(difference, meta=replace(difference.meta, **changes))


def shift_wcs(difference, arcseconds):
    wcs = difference.meta.wcs
    return replace_meta(difference, wcs=replace(wcs, dec=wcs.dec + arcseconds / 3600))


def remove_calibration(frame):
    return replace(frame, meta=replace(frame.meta, wcs=None, zero_point=None))


@pytest.fixture(scope="module")
def nights():
    return list(simulate_epochs(CONFIG, 2))


@pytest.fixture(scope="module")
def first_difference(nights):
    return subtract(nights[0].ref, nights[0].new)


@pytest.fixture(scope="module")
def second_difference(nights):
    return subtract(nights[1].ref, nights[1].new)


def make_targets(truth, axes=("x", "y")):
    return truth.select(axes).with_columns({"id": np.arange(len(truth))})


@pytest.mark.parametrize("reference", [0, 1])
def test_epochs_match_without_wcs_or_zero_point(nights, first_difference, reference):
    ref = remove_calibration(list(simulate_references(CONFIG, reference + 1))[-1])
    new, truth = remove_calibration(nights[1].new), nights[1].truth
    # A different camera: transposed, and in other units.
    meta = replace(new.meta, gain=4.0, saturation=15000.0)
    second_difference = subtract(ref, replace(new, pixels=new.pixels.T / 4, meta=meta))
    curves = measure_curves(
        [remove_calibration(first_difference), second_difference], make_targets(nights[0].truth)
    )
    second = curves.take(slice(1, None, 2))
    assert np.hypot(second["x"] - truth["y"], second["y"] - truth["x"]).max() < 0.1
    expected = 10 ** (0.4 * (nights[0].new.meta.zero_point - truth["mag"]))
    error = np.hypot(second["flux_err"], 0.01 * expected)
    assert np.abs((second["flux"] - expected) / error).max() < 4
    assert np.isnan([curves[name] for name in ("mag", "mag_limit", "zp", "ra")]).all()


def test_one_calibrated_epoch_calibrates_its_filter(nights, first_difference, second_difference):
    other = replace(
        remove_calibration(second_difference),
        meta=replace(remove_calibration(second_difference).meta, filter="g"),
    )
    curves = measure_curves(
        [remove_calibration(first_difference), second_difference, other],
        make_targets(nights[0].truth),
    )
    assert curves["zp"][:2] == pytest.approx(nights[0].new.meta.zero_point, abs=0.01)
    assert np.isnan(curves["zp"][2])


def test_missing_and_masked_positions_are_flagged(nights, first_difference):
    mask = first_difference.mask.copy()
    mask[95:106, 95:106], mask[200, 200] = bits.NO_DATA, bits.BAD
    x = np.array([100.0, 200, -50, 1e12, 150])
    targets = make_targets(Table({"x": x, "y": x}))
    curves = measure_curves([replace(first_difference, mask=mask)] * 2, targets).take(
        slice(1, None, 2)
    )
    assert list(curves["flags"]) == [1, 2, 1, 1, 0]
    assert list(np.isfinite(curves["flux"])) == [False, True, False, False, True]
    assert np.isnan(curves["mag"][4])
    limit = curves["zp"][4] - 2.5 * np.log10(5 * curves["flux_err"][4])
    assert curves["mag_limit"][4] == pytest.approx(limit)


def test_sky_targets_give_true_magnitudes(nights, first_difference):
    truth = nights[0].truth
    antipode = Table({"ra": np.array([CONFIG.ra + 180]), "dec": np.array([-CONFIG.dec])})
    targets = make_targets(
        Table.concatenate([truth.select(["ra", "dec"]), antipode]), ("ra", "dec")
    )
    curves = measure_curves([first_difference], targets)
    assert curves["mag"][:-1] == pytest.approx(truth["mag"], abs=0.06)
    assert curves["flags"][-1] == bits.NO_DATA  # the antipode


@pytest.mark.parametrize("ref_ids", ["aaa", "aab"])
def test_magnitudes_are_independent_of_order(nights, first_difference, second_difference, ref_ids):
    epochs = [
        replace(replace_meta(d, zero_point=d.meta.zero_point + error, image_id=f"{n}"), ref_id=ref)
        for n, (d, error, ref) in enumerate(
            zip(
                (first_difference, second_difference, first_difference),
                (-0.04, 0.03, 0),
                ref_ids,
                strict=True,
            )
        )
    ]
    targets = make_targets(nights[0].truth, ("ra", "dec"))
    magnitudes = []
    for order in permutations(range(3)):
        curves = measure_curves([epochs[index] for index in order], targets)
        magnitudes.append(curves["mag"].reshape(-1, 3)[:, np.argsort(order)])
    assert np.nanmax(np.ptp(magnitudes, axis=0)) < 0.002
    assert np.median(magnitudes[0][:, 2] - nights[0].truth["mag"]) == pytest.approx(0, abs=0.02)


def test_zero_point_is_median_with_standard_error(nights, first_difference):
    targets = make_targets(nights[0].truth)
    epochs = [
        replace_meta(first_difference, zero_point=value)
        for value in (30.0, 24.97, 25.0, 25.03, 24.999)
    ]
    curves = measure_curves(epochs, targets)
    assert curves["zp"] == pytest.approx(25)
    assert curves["zp_err"] == pytest.approx(1.2533 * 1.4826 * 0.03 / 5**0.5, rel=0.01)
    curves = measure_curves([*epochs, replace_meta(epochs[1], zero_point_error=0.004)], targets)
    assert (curves["zp"][0], curves["zp_err"][0]) == pytest.approx((24.97, 0.004))


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("axes", [("ra", "dec"), ("x", "y")])
def test_one_wrong_wcs_is_overruled(nights, first_difference, index, axes):
    truth, epochs = nights[0].truth, [first_difference] * 3
    epochs[index] = shift_wcs(first_difference, 60)
    with pytest.warns(DiaWarning, match="1 of 3"):
        curves = measure_curves(epochs, make_targets(truth, axes))
    assert curves["mag"] == pytest.approx(np.repeat(truth["mag"], 3), abs=0.06)
    assert curves["dec"] == pytest.approx(np.repeat(truth["dec"], 3), abs=0.05 / 3600)


def test_contradictory_wcs_pair_requires_verified_wcs(nights, first_difference):
    truth, shifted = nights[0].truth, shift_wcs(first_difference, 60)
    with pytest.raises(DataError, match="2 of 2"):
        measure_curves([shifted, first_difference], make_targets(truth, ("ra", "dec")))
    with pytest.warns(DiaWarning, match="left empty"):
        assert np.isnan(
            measure_curves([shifted, first_difference], make_targets(truth))["ra"]
        ).all()
    for epochs in (
        [shifted, replace_meta(first_difference, is_wcs_verified=True)],
        [remove_calibration(first_difference), first_difference],
    ):
        curves = measure_curves(epochs, make_targets(truth, ("ra", "dec")))
        assert curves["mag"] == pytest.approx(np.repeat(truth["mag"], 2), abs=0.06)


def test_command_writes_columns_and_reports_errors(nights, first_difference, shell, tmp_path):
    with (tmp_path / "diff.fits").open("wb") as stream:
        write_difference(stream, remove_calibration(first_difference), "test")
    x, y, flux = (nights[0].truth[name][0] for name in ("x", "y", "flux"))
    shell(f"dia-phot --at {x + 1},{y + 1} --at -5,3 <diff.fits >at.csv")
    table = read_table(tmp_path / "at.csv")
    leading = "image_id,id,x,y,ra,dec,mjd,filter,flux,flux_err,snr,mag,mag_err,mag_limit,zp,flags"
    assert list(table.columns)[:16] == leading.split(",")
    assert table["flux"][0] == pytest.approx(flux, rel=0.06) and table["flags"][1] == 1
    shell(f"dia-phot diff.fits diff.fits --at {x + 1},{y + 1} --bin -o binned.csv")
    assert list(read_table(tmp_path / "binned.csv")["n_binned"]) == [2]
    named = b"Name;X;Y\nSN 1;9;9\nb;20;20\nb;30;30\n"
    shell("dia-phot diff.fits --catalog - -o named.csv", stdin=named)
    assert list(get_texts(read_table(tmp_path / "named.csv"), "id")) == ["SN 1", "b/2", "b/3"]

    assert "no WCS" in shell("dia-phot diff.fits --radec 10:00:00,-30:00:00", status=1).stderr
    assert "X,Y" in shell("dia-phot diff.fits --at 3,nan", status=2).stderr
    assert "one of" in shell("dia-phot diff.fits", status=2).stderr
    foreign = shell("dia-phot diff.fits --catalog -", stdin=b"image_id,x,y\nb-1,9,9\n", status=1)
    assert "--coordinates pixels" in foreign.stderr


@pytest.mark.usefixtures("fork_benchmark_commands")
def test_recall_is_half_at_magnitude_limit(tmp_path):
    lightcurves.simulate_field(
        tmp_path, 1, f"{lightcurves.FAINT_OPTIONS} --size 700 --hostless 250"
    )
    assert abs(lightcurves.measure_zero_point_error(tmp_path)) <= 0.01
    limit_offset, bias = lightcurves.measure_magnitude_errors(tmp_path)
    assert abs(limit_offset) <= 0.15 and abs(bias) <= 0.01


@pytest.mark.usefixtures("fork_benchmark_commands")
def test_decam_transient_flux_is_constant(data, tmp_path):
    flux, rows = lightcurves.measure_decam_curve(data, tmp_path)
    assert len(flux) == 5 and np.abs(flux / flux.mean() - 1).max() <= 0.2
    assert len(set(rows["object_id"])) == 1 and list(rows["n_epochs"]) == [5] * 5


@pytest.mark.usefixtures("fork_benchmark_commands")
def test_microlens_curve_has_two_peaks(data, tmp_path):
    _, curve, ratios = lightcurves.measure_microlens_curves(data, tmp_path, [20, 50, 96, 170])
    first_peak, minimum, second_peak, baseline = curve["flux"]
    assert second_peak > 2 * first_peak > 4 * minimum > 0 and abs(baseline) < 0.05 * second_peak
    assert 0.5 < np.median(ratios) <= 1.5 and np.median(ratios[: len(ratios) // 4]) <= 1.5


def test_measure_light_curves_applies_zero_point_gradient_shared_with_reference(
    nights, first_difference
):
    offset = np.tile(np.linspace(-0.2, 0.2, 16), (16, 1))
    tilted = replace_meta(
        first_difference, zero_point_map=ZeroPointMap(offset, np.full((16, 16), 0.01))
    )
    targets = make_targets(nights[0].truth)
    uncorrected, corrected = (
        measure_curves([item], targets)["mag"] for item in (first_difference, tilted)
    )
    expected = Mesh(offset, first_difference.psf.shape).at(targets["x"], targets["y"])
    assert np.ptp(expected) > 0.1
    assert corrected - uncorrected == pytest.approx(expected, abs=1e-4)
