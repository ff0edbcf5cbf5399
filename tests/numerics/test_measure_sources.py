import numpy as np
import pytest
from fields import render_gaussians

from dia_tools.core.image import PixelData
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.sources import measure_sources


def test_measure_sources_gaussian_recovers_position_fwhm_and_flux():
    image = render_gaussians((41, 41), [20.3], [19.6], [1e4], 4.0).astype(np.float32)
    sky, noise = (Mesh(np.full((1, 1), value), (41, 41)) for value in (0.0, 1.0))
    image = PixelData(pixels=image, mask=np.zeros((41, 41), np.uint8), sky=sky, noise=noise, gain=1)
    source = measure_sources(image, np.array([20.0]), np.array([20.0]), 4.5)
    assert (source.x[0], source.y[0]) == pytest.approx((20.3, 19.6), abs=2e-3)
    assert source.fwhm[0] == pytest.approx(np.hypot(4, 2.35482 / np.sqrt(12)), rel=5e-3)
    assert source.flux[0] == pytest.approx(1e4, rel=5e-3)
