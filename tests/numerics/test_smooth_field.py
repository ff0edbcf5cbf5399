import numpy as np
import pytest

from dia_tools.numerics.smooth_field import fit_smooth_field

SHAPE = 400, 600


def draw_points(rng, count):
    return rng.uniform(0, SHAPE[::-1], (count, 2)).T


@pytest.mark.parametrize("scatter", [0.0, 0.03])
def test_fit_smooth_field_white_noise_returns_constant_with_calibrated_error(rng, scatter):
    normalized_errors = []
    for _ in range(40):
        errors = rng.uniform(0.005, 0.03, 50)
        values = rng.normal(0.2, np.hypot(errors, scatter))
        field = fit_smooth_field(*draw_points(rng, 50), values, errors, SHAPE)
        assert field.is_constant
        normalized_errors.append((field.level - 0.2) / field.level_error)
    # The RMS of n standard normal values has σ = 1 / √(2n).
    assert np.sqrt(np.mean(np.square(normalized_errors))) == pytest.approx(1, abs=3 / np.sqrt(80))


@pytest.mark.parametrize("outlier_count", [10, 30])
def test_fit_smooth_field_outliers_are_rejected(rng, outlier_count):
    errors, is_outlier = np.full(100, 0.01), np.arange(100) < outlier_count
    values = rng.normal(0.2, errors) + is_outlier * rng.uniform(0.2, 2, 100)
    field = fit_smooth_field(*draw_points(rng, 100), values, errors, SHAPE)
    assert field.is_constant
    assert field.level == pytest.approx(0.2, abs=4 * 0.01 / np.sqrt(100 - outlier_count))
    np.testing.assert_array_equal(field.inlier_probability < 0.5, is_outlier)


def test_fit_smooth_field_cloud_is_recovered_within_quoted_error(rng):
    def evaluate_cloud(x, y):
        return 0.2 + 0.15 * np.sin(x / 110) * np.cos(y / 130)

    (x, y), errors = draw_points(rng, 150), np.full(150, 0.01)
    values = rng.normal(evaluate_cloud(x, y), errors)
    values[:8] += 0.7
    field = fit_smooth_field(x, y, values, errors, SHAPE)
    x, y = draw_points(rng, 1000)
    residuals = field.level + field.offset.at(x, y) - evaluate_cloud(x, y)
    # About 30 effective parameters give an RMS of 0.01 √(30 / 150), with a relative σ of 1 / √60.
    assert np.sqrt(np.mean(residuals**2)) < 0.007
    normalized_rms = np.sqrt(np.mean((residuals / field.offset_error.at(x, y)) ** 2))
    assert normalized_rms == pytest.approx(1, abs=3 / np.sqrt(60))
    is_rejected = field.inlier_probability < 0.5
    # Rejection starts at 3.6σ, which 0.05 of the 142 inliers are expected to exceed.
    assert is_rejected[:8].all() and is_rejected[8:].sum() <= 1
