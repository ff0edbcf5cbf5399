import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
from detect.synthetic import (
    NOISE,
    compute_flux_error,
    make_candidates,
    make_difference,
    render_star,
)

from dia_tools.core import mask as bits
from dia_tools.core.columns import measurements
from dia_tools.core.threads import THREADS
from dia_tools.detect import sextractor
from dia_tools.detect.measure import measure_candidates

SHAPE = (101, 101)
NAMES = [column.name for column in measurements.COLUMNS]


def measure_candidate(new, ref=0.0, x=50.0, y=50.0, **options):
    difference = make_difference(new, ref, **options)
    table = measure_candidates(difference, make_candidates(difference, x, y))
    return {name: values[0] for name, values in table.columns.items()}


def render_star_grid(fwhm, snr, count=6, widths=1.0):
    step = round(14 * fwhm)
    rng = np.random.default_rng(3)
    x, y = (np.indices((count, count)).reshape(2, -1) + 0.5) * step + rng.random((2, count**2))
    fluxes, widths, _ = np.broadcast_arrays(snr * compute_flux_error(fwhm), widths * fwhm, x)
    shape = (count * step, count * step)
    return (
        sum(
            render_star(shape, *parameters) for parameters in zip(x, y, fluxes, widths, strict=True)
        ),
        x,
        y,
    )


@pytest.mark.skipif(not shutil.which("source-extractor"), reason="needs source-extractor")
@pytest.mark.parametrize("fwhm", [2.5, 5.0])
def test_measure_candidates_agrees_with_source_extractor(tmp_path, fwhm):
    from astropy.io import fits

    widths = np.tile([1.0, 1.0, 1.5], 12)
    signal, x, y = render_star_grid(fwhm, np.geomspace(20, 300, 36) * widths, widths=widths)
    difference = make_difference(signal, fwhm=fwhm)
    measured = measure_candidates(difference, make_candidates(difference, x, y))

    kernel, isophote = sextractor.make_detection_filter(fwhm)
    sigma = NOISE * np.sqrt(2)
    names = [column.name for column in measurements.SEXTRACTOR if column.name != "object_flags"]
    names = [name for name in names if name not in ("class_star", "background")]
    fits.writeto(tmp_path / "d.fits", difference.pixels)
    np.savetxt(tmp_path / "f.conv", kernel, header="CONV NORM", comments="")
    (tmp_path / "p.param").write_text("\n".join(names).upper())
    options = (
        f"-FILTER_NAME f.conv -PARAMETERS_NAME p.param -CATALOG_TYPE ASCII -CATALOG_NAME c.txt "
        f"-THRESH_TYPE ABSOLUTE -DETECT_THRESH {isophote * sigma} -ANALYSIS_THRESH "
        f"{isophote * sigma} -DETECT_MINAREA {sextractor.MIN_AREA} -CLEAN N -BACK_TYPE MANUAL "
        f"-BACK_VALUE 0 -PHOT_APERTURES {sextractor.APERTURE * fwhm} -MAG_ZEROPOINT 25 "
        "-MASK_TYPE NONE -VERBOSE_TYPE QUIET"
    )
    subprocess.run(["source-extractor", "d.fits", *options.split()], cwd=tmp_path, check=True)
    catalog = np.genfromtxt(tmp_path / "c.txt", names=names)
    distances = np.hypot(catalog["x_image"] - 1 - x[:, None], catalog["y_image"] - 1 - y[:, None])
    expected = catalog[distances.argmin(axis=1)]

    # Identically defined columns agree to rounding error, except where deblending assigns pixels
    # randomly. The other columns use different approximations and have wider tolerances.
    tolerances = {"fwhm_image": 0.05, "snr_win": 0.05}
    for name in names:
        column = next(c for c in measurements.COLUMNS if c.name == name)
        deviation = np.abs(measured[name] + column.is_position - expected[name])
        if column.is_position or name.startswith(("mag_", "mu_")):
            assert np.percentile(deviation, 80) < 0.01, name
        else:
            scale = np.maximum(np.abs(expected[name]), 0.1)
            tolerance = tolerances.get(name, 0.04 if "err" in name else 0.01)
            assert np.percentile(deviation / scale, 80) < tolerance, name
    assert (
        measured["class_star"][widths == 1].min() > 0.9 > measured["class_star"][widths > 1].max()
    )


@pytest.mark.parametrize("fwhm", [2.0, 4.0, 8.0])
def test_measure_shape_point_sources_match_psf(fwhm):
    signal, x, y = render_star_grid(fwhm, 30)
    difference = make_difference(signal, fwhm=fwhm)
    table = measure_candidates(difference, make_candidates(difference, x, y))
    pulls = (table["local_flux"] - 30 * compute_flux_error(fwhm)) / table["local_flux_err"]
    for values, expected in ((pulls, 0), (table["psf_chi2"], 1), (table["psf_growth"], 0)):
        assert abs(values.mean() - expected) < 5 * values.std() / np.sqrt(len(values))
    assert list(table.columns)[6:] == NAMES


def test_measure_shape_wide_source_has_positive_growth():
    assert measure_candidate(render_star(SHAPE, 50, 50, 1e5, 3.3))["psf_growth"] == pytest.approx(
        0.1, abs=0.02
    )


def test_measure_candidates_hot_pixel_is_narrower_than_psf():
    signal = np.zeros(SHAPE)
    signal[50, 50] = 500
    hot, stellar = measure_candidate(signal), measure_candidate(render_star(SHAPE, 50, 50, 3000, 3))
    assert hot["psf_growth"] < -0.3
    assert hot["new_spike_flux"] > 4 * hot["new_flux"]
    assert stellar["new_spike_flux"] == pytest.approx(stellar["new_flux"], rel=0.35)


def test_measure_context_misregistration_recovers_shift():
    row = measure_candidate(
        render_star(SHAPE, 48.9, 50, 1e5, 3), render_star(SHAPE, 48.7, 50, 1e5, 3), x=50.6
    )
    assert row["scene_shift"] == pytest.approx(0.2, abs=0.1)
    assert abs(row["scene_flux"]) < 0.2 * row["flux"]
    assert row["dipole_snr"] == pytest.approx(row["snr"], rel=0.2)
    assert row["ref_source_distance"] == pytest.approx(1.9, abs=0.5)


def test_measure_shape_moving_object_fits_dipole():
    row = measure_candidate(
        render_star(SHAPE, 50, 50, 3000, 3), render_star(SHAPE, 56, 50, 3000, 3)
    )
    assert row["dipole_length"] == pytest.approx(6, abs=1)
    assert row["dipole_flux"] == pytest.approx(3000, abs=5 * row["local_flux_err"])
    assert row["dipole_chi2"] < 1.5


def test_measure_surroundings_trail_has_high_ridge_score():
    trail = sum(render_star(SHAPE, position, position, 300, 3) for position in range(101))
    row = measure_candidate(trail)
    assert row["ridge_score"] == pytest.approx(row["snr"], rel=0.25)
    assert measure_candidate(render_star(SHAPE, 50, 50, 3000, 3))["ridge_score"] < 2


def test_measure_surroundings_returns_distances_and_neighbor_counts():
    mask = np.zeros(SHAPE, np.uint8)
    mask[58, 16] = bits.SATURATED
    x, y = np.array([10.0, 30, 90]), np.array([50.0, 50, 50])
    signal = sum(render_star(SHAPE, *position, 1000, 3) for position in zip(x, y, strict=True))
    difference = make_difference(signal, mask=mask)
    table = measure_candidates(difference, make_candidates(difference, x, y))
    assert table["saturation_distance"] == pytest.approx([10, np.hypot(14, 8), 30])
    assert table["edge_distance"] == pytest.approx([11, 30, 11])
    assert table["neighbours"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("unit", [1e-18, 1e10])
def test_measure_candidates_pixel_unit_scales_only_fluxes(unit):
    signal = render_star(SHAPE, 50.3, 49.8, 3000, 3)
    unscaled, scaled = measure_candidate(signal), measure_candidate(signal, unit=unit)
    for column in measurements.COLUMNS:
        if not column.unit.startswith("mag"):
            factor = unit if column.unit.endswith("'s") else 1
            expected = pytest.approx(unscaled[column.name], rel=1e-3, abs=1e-4, nan_ok=True)
            assert scaled[column.name] / factor == expected, column.name


def test_measure_candidates_corners_and_missing_data_give_finite_values():
    mask = np.zeros(SHAPE, np.uint8)
    mask[:, 60:] = bits.NO_DATA
    difference = make_difference(np.zeros(SHAPE), mask=mask)
    for x, y in (([0, 100, 59, 80], [0, 100, 50, 50]), ([80], [50])):
        table = measure_candidates(difference, make_candidates(difference, x, y))
        assert all(np.isfinite(table[column.name]).all() for column in measurements.SURVEY)
    assert (
        list(measure_candidates(difference, make_candidates(difference, [], [])).columns)[6:]
        == NAMES
    )


def test_measure_candidates_crowded_frame_uses_bounded_memory():
    rng = np.random.default_rng(0)
    difference = make_difference(1e3 * rng.random((600, 600)) ** 8 + 50, fwhm=2.0)
    candidates = make_candidates(difference, *rng.uniform(0, 599, (2, 2500)))

    def measure_with_threads(thread_count):
        with THREADS.set(thread_count):
            return measure_candidates(difference, candidates)

    serial = measure_with_threads(1)
    tracemalloc.start()
    parallel = measure_with_threads(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
    assert np.isfinite(serial["flux_iso"]).all()
    for name in NAMES:
        np.testing.assert_array_equal(serial[name], parallel[name])


@pytest.mark.parametrize("fwhm", [3.0, 6.0])
def test_measure_surroundings_source_on_trail_exceeds_flank_flux(fwhm):
    trail = sum(render_star(SHAPE, position, position, 900 * fwhm, fwhm) for position in range(101))
    trail_only, with_source = (
        measure_candidate(trail + render_star(SHAPE, 50, 50, flux, fwhm), fwhm=fwhm)
        for flux in (0, 5000)
    )
    error = 4 * np.sqrt(1.5) * compute_flux_error(fwhm)  # center minus the mean of two flanks
    interpolation_error = trail_only["flux"] / (16 * (fwhm / 2.355) ** 2)  # upper bound
    assert -error < trail_only["flux"] - trail_only["far_flank_flux"] < error + interpolation_error
    assert with_source["flux"] - with_source["far_flank_flux"] == pytest.approx(5000, rel=0.2)
    assert abs(with_source["far_valley_flux"]) < 0.02 * with_source["flux"]


@pytest.mark.parametrize("sign", [1, -1])
def test_measure_context_cosmic_ray_near_star_has_negative_growth(sign):
    neighbor = render_star(SHAPE, 53, 50, 6000, 3)

    def measure_growth(fwhm):
        frames = (neighbor + render_star(SHAPE, 50, 50, 3000, fwhm), neighbor)[::sign]
        return measure_candidate(*frames)["own_growth"]

    assert measure_growth(2.0) < -0.2 < -0.1 < measure_growth(3.0) < 0.1
