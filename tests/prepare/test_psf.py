from dataclasses import replace

import numpy as np
import pytest
from fields import draw_stars, expose_frame, render_gaussians
from prepare.star_frames import RING, SHAPE, SIZE, make_star_frame, render_composite_stars

from dia_tools.core.errors import InputError
from dia_tools.numerics.stamps import make_radii, measure_fwhm
from dia_tools.prepare import prepare
from dia_tools.simulate import Config, simulate_pair

# name: FWHM of each Gaussian component, and the offsets of the components
PSF_SHAPES = {
    "ring": (3.0, 1.5 * RING),
    "double": (3.0, np.array([-1, 1]) * (4 + 2j)),
    "trail of 20 px": (3.0, np.linspace(-10, 10, 21) * (0.8 + 0.6j)),
    "FWHM 1.8 px": (1.8, [0j]),
    "FWHM 20 px": (20.0, [0j]),
}


def render_expected_psf(radius, fwhm, offsets=(0j,)):
    center, shape = np.array([radius]), (2 * radius + 1,) * 2
    return render_composite_stars(shape, center, center, np.ones(1), fwhm, offsets)


def compute_flux_response(expected, model):
    """Return the flux that a least-squares fit of `model` measures on a star of unit flux."""
    return np.sum(expected * model) / np.sum(model**2)


@pytest.mark.parametrize("name", PSF_SHAPES)
def test_image_psf_any_shape_matches_rendered_star(name):
    fwhm, offsets = PSF_SHAPES[name]
    # Wide stars must be fewer and brighter to be isolated and to have a high S/N.
    count, min_flux = (12, 2.5e5) if fwhm > 10 else (30, 5e4)
    x, y, flux = draw_stars(1, count, SIZE, min_flux, 10 * min_flux)
    image = prepare(expose_frame(render_composite_stars(SHAPE, x, y, flux, fwhm, offsets), 2))
    model, expected = image.psf.terms[0], render_expected_psf(image.psf.radius, fwhm, offsets)
    assert not image.mask.any()
    # The prior on the flux fraction in the wings has σ = 0.015.
    assert compute_flux_response(expected, model) == pytest.approx(1, abs=0.03)
    # A relative error ε of the model lowers the S/N of a matched filter by ε² / 2, here 0.5%.
    assert np.linalg.norm(model - expected) < 0.1 * np.linalg.norm(expected)


def test_image_psf_fwhm_gradient_matches_local_stars():
    x, y, flux = draw_stars(6, 150, SIZE, 3e4)
    psf = prepare(expose_frame(render_gaussians(SHAPE, x, y, flux, 3 + x / SIZE), 7)).psf
    for column in (40, 200, 360):
        expected, model = render_expected_psf(psf.radius, 3 + column / SIZE), psf.at(column, 200)
        assert measure_fwhm(model) == pytest.approx(measure_fwhm(expected), rel=0.03)
        assert compute_flux_response(expected, model) == pytest.approx(1, abs=0.02)


def test_image_psf_sum_excludes_flux_outside_stamp():
    stamp = prepare(simulate_pair(Config(seed=3, size=512, transients=0)).new).psf.terms[0]
    assert 0.97 < stamp.sum() < 0.995
    assert 0.92 < stamp[make_radii(len(stamp) // 2) < 2 * measure_fwhm(stamp)].sum() < 0.96


def test_prepare_supplied_psf_with_sky_is_normalized():
    expected = render_expected_psf(15, 4)
    psf = prepare(replace(make_star_frame(), psf=1e5 * expected + 300)).psf
    assert psf.terms[0].max() == pytest.approx(expected.max(), rel=1e-3)


def test_prepare_supplied_psf_wider_than_stars_raises_input_error():
    with pytest.raises(InputError, match="its stars"):
        prepare(replace(make_star_frame(), psf=render_expected_psf(15, 8)))
