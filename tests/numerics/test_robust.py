import numpy as np
import pytest

from dia_tools.numerics.robust import compute_clipped_moments, compute_quantile, fit_excess_scatter


def test_compute_quantile_ignores_nan(rng):
    values = np.where(rng.random((20, 31)) < 0.3, np.nan, rng.normal(size=(20, 31)))
    np.testing.assert_allclose(compute_quantile(values), np.nanmedian(values, axis=1))


@pytest.mark.parametrize("unit", [1e-20, 1, 1e10])
def test_compute_clipped_moments_rejects_outliers_at_any_scale(rng, unit):
    values = np.append(rng.normal(3, 2, 40_000), np.full(200, 1e3))
    mean, sigma, count = compute_clipped_moments((values * unit).astype(np.float32)[None])
    assert mean / unit == pytest.approx(3, abs=5 * 2 / np.sqrt(count[0]))
    assert sigma / unit == pytest.approx(2, abs=5 * 2 / np.sqrt(count[0]))


def test_fit_excess_scatter_with_outliers_recovers_scatter(rng):
    errors = rng.uniform(0.01, 0.1, 2000)
    values = rng.normal(0, np.hypot(errors, 0.05)) + (rng.random(2000) < 0.05) * rng.normal(
        0, 2, 2000
    )
    # The trial values are 19% apart.
    assert fit_excess_scatter(values, errors, 0.1, 2) == pytest.approx(0.05, rel=0.15)
