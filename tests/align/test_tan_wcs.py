from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS

from dia_tools.core.wcs import TanWcs, fit_wcs, make_fit_grid

SHAPE = 800, 1000
LINEAR_WCS = TanWcs(150.0, 30.0, (480.5, 410.0), (-2e-4, 5e-5, 6e-5, 2.1e-4))
SIP_WCS = replace(LINEAR_WCS, sip=((2, 0, 4e-6, -1e-6), (1, 1, 2e-6, 3e-6), (0, 3, 1e-9, -6e-9)))
POINTS = np.random.default_rng(0).uniform(0, SHAPE[::-1], (50, 2)).T


@pytest.mark.parametrize("wcs", [LINEAR_WCS, SIP_WCS], ids=["linear", "SIP"])
@pytest.mark.parametrize("ra, dec", [(150.0, 30.0), (0.01, -45.0), (200.0, 89.97)])
def test_tan_wcs_any_tangent_point_matches_astropy(wcs, ra, dec):
    wcs = replace(wcs, ra=ra, dec=dec)
    expected = WCS(fits.Header(wcs.to_cards())).all_pix2world(*POINTS, 0)
    np.testing.assert_allclose(wcs.to_sky(*POINTS), expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(wcs.to_pixels(*expected), POINTS, rtol=0, atol=1e-6)


def test_tan_wcs_to_pixels_far_hemisphere_returns_nan():
    assert np.isnan(LINEAR_WCS.to_pixels(np.array([330.0]), np.array([-30.0]))).all()


def test_fit_wcs_distorted_grid_reproduces_positions():
    fitted = fit_wcs(*SIP_WCS.to_sky(*make_fit_grid(SHAPE).T), SHAPE)
    np.testing.assert_allclose(fitted.to_pixels(*SIP_WCS.to_sky(*POINTS)), POINTS, atol=0.02)
