import numpy as np
import pytest
import seasons

from dia_tools import api
from dia_tools.core.mesh import Mesh
from dia_tools.core.transform import Transform
from dia_tools.series.calibration import (
    Correction,
    fit_error_factors,
    fit_flux_offset,
    fit_flux_scales,
)
from dia_tools.series.flux_maps import FluxMaps
from dia_tools.series.reference import Reference
from dia_tools.series.summary import find_period


def test_fit_error_factors_recovers_scatter_despite_variables():
    rng = np.random.default_rng(0)
    classes = np.repeat([0, 3], [700, 300])
    expected = np.ones((20, 4))
    expected[:, 3], expected[7] = 1.5, 3
    flux = rng.normal(size=(20, 1000)) * expected[:, classes] + 2 * rng.normal(size=1000)
    flux[:, -30:] += 40 * rng.normal(size=(20, 30))
    factors, reference_factors = fit_error_factors([flux, *np.ones((2, 20, 1000))], classes)
    # The standard error of a scatter is 1 / √(2n): at most 4.3% here.
    assert factors[:, [0, 3]] == pytest.approx(expected[:, [0, 3]], rel=0.17)
    assert reference_factors[[0, 3]] == pytest.approx([2, 2], rel=0.17)


@pytest.mark.parametrize("offset", [0, -1500])
def test_fit_flux_offset_recovers_offset_despite_variables(offset):
    rng = np.random.default_rng(2)
    expected = 3e3 / rng.uniform(0.01, 1, 150)
    flux = 0.9 * expected + offset + rng.normal(0, 300, 150)
    flux[::15] *= 1.5
    flux[1] = np.nan
    errors = np.full(150, 300.0)
    # The standard error of the median of 150 fluxes is 31; the scale adds about as much.
    assert fit_flux_offset(flux, errors, expected) == pytest.approx(offset, abs=150)
    assert fit_flux_offset(flux[:8], errors[:8], expected[:8]) == 0


def test_fit_flux_scales_recovers_cloud_despite_variables_and_reference_errors():
    rng = np.random.default_rng(1)
    points, levels = rng.uniform(0, 200, (60, 2)), rng.normal(0, 0.02, (10, 1))
    ratios = levels + rng.normal(0, 0.002, (10, 60)) + rng.normal(0, 0.003, 60)
    ratios[:, :6] += rng.normal(0, 0.2, (10, 6))
    ratios[3] += 0.001 * (points[:, 0] - 100)
    errors = np.full(ratios.shape, 0.002)
    results = list(fit_flux_scales([ratios, errors, 0 * ratios], points, (200, 200)))
    assert [np.log(scale).mean() for scale, *_ in results] == pytest.approx(levels[:, 0], abs=0.003)
    cloud = Mesh(np.log(results[3][0]), (200, 200)).at(np.array([30, 170]), np.array([100, 100]))
    assert cloud - levels[3] == pytest.approx([-0.07, 0.07], abs=0.006)
    assert results[0][1].max() < 0.002


def test_correction_restores_variable_star_that_was_subtracted_as_cloud():
    reference = Reference.from_image(api.prepare_image(seasons.expose_reference()))
    shape, points = reference.image.shape, np.array([[80.0, 80.0]])
    # The star has brightened by 20%, and the subtraction has scaled the reference to cancel it.
    planes = (np.zeros(shape, dtype) for dtype in (np.int32, np.int16, np.uint8))
    maps = FluxMaps(*planes, Transform.identity(shape), 3.0, np.full((2, 2), 1.2))
    correction = Correction(np.ones((1, 1)), np.full((1, 1), 0.03), 1, *np.ones((2, 4)), 1, 0.1)
    photometry, _ = correction.measure_fluxes(maps, reference, points, np.array([1000.0]))
    assert (photometry.flux[0], photometry.error[0]) == pytest.approx((200, 0.03 * 1200), rel=0.01)


@pytest.mark.parametrize(("period", "jitter"), [(5.366, 0), (5.366, 0.1), (0.3217, 0.1)])
def test_find_period_nightly_sampling_avoids_aliases(period, jitter):
    rng = np.random.default_rng(2)
    times = 60000 + np.arange(33) + rng.uniform(-jitter, jitter, 33)
    flux = np.sin(2 * np.pi * times / period) + 0.2 * np.sin(4 * np.pi * times / period)
    result = find_period(times, flux + rng.normal(0, 0.05, 33), np.full(33, 0.05))
    assert result["best_period"] == pytest.approx(period, rel=0.01) and result["period_fap"] < 1e-6


def test_find_period_trend_gives_long_period_instead_of_daily_alias():
    times = np.arange(8.0)
    assert find_period(times, np.exp(-0.1 * times), np.full(8, 0.005))["best_period"] > 7
