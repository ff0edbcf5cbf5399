"""Separation of the sky from detector artifacts by the counterparts in the other frame."""

import numpy as np
import pytest
from fields import draw_stars, expose_frame, make_plain_pair, render_gaussians

from benchmarks.pairs import measure_registration_error
from dia_tools.align import align
from dia_tools.core import mask as bits
from dia_tools.core.errors import DataError
from dia_tools.simulate import Config, simulate_pair

SHAPE, CENTER = (400, 400), np.array([[200.0, 200.0]])


def make_fixed_defect_pair(seeds, defect_fwhm, dither=(13.4, -6.2)):
    """Return (ref, new) with 40 stars drawn from `seeds`, and 80 brighter defects that are fixed
    on the detector. The stars of ref are shifted by `dither`."""
    defects = render_gaussians(SHAPE, *draw_stars(9, 80, 400, 1e5), defect_fwhm)
    frames = []
    for index, (dx, dy) in enumerate([dither, (0, 0)]):
        x, y, flux = draw_stars(seeds[index], 40, 400, 1e4, 1e5)
        stars = render_gaussians(SHAPE, x + dx, y + dy, flux, 3.8)
        frames.append(expose_frame(stars + defects, index))
    return frames


@pytest.mark.parametrize(
    "defect_fwhm, dither",
    [(0.3, (13.4, -6.2)), (1.7, (13.4, -6.2)), (3.8, (13.4, -6.2)), (1.7, (1.5, 1))],
)
def test_align_fixed_defects_outnumbering_stars_recovers_dither(defect_fwhm, dither):
    transform = align(*make_fixed_defect_pair((1, 1), defect_fwhm, dither)).transform
    np.testing.assert_allclose(transform(CENTER), CENTER + dither, atol=0.05)


def test_align_hundred_hot_pixels_per_star_recovers_dither():
    rng, (x, y, flux) = np.random.default_rng(0), draw_stars(1, 20, 400, 2e4)
    hot_pixels = np.zeros(SHAPE)
    hot_pixels.flat[rng.choice(hot_pixels.size, 2000, replace=False)] = rng.uniform(500, 2e4, 2000)
    ref = expose_frame(render_gaussians(SHAPE, x + 13.4, y - 6.2, flux, 3.2) + hot_pixels, 1)
    new = expose_frame(render_gaussians(SHAPE, x, y, flux, 3.8) + hot_pixels, 2)
    np.testing.assert_allclose(align(ref, new).transform(CENTER), [[213.4, 193.8]], atol=0.05)


@pytest.mark.parametrize("defect_fwhm", [1.7, 3.8])
def test_align_unrelated_fields_sharing_fixed_defects_raises_data_error(defect_fwhm):
    with pytest.raises(DataError, match="same field"):
        align(*make_fixed_defect_pair((1, 2), defect_fwhm))


def test_align_unrelated_fields_sharing_defects_of_two_sizes_raises_data_error():
    frames = make_fixed_defect_pair((1, 2), 2.5)
    for frame in frames:
        frame.pixels[:] += render_gaussians(SHAPE, *draw_stars(10, 10, 400, 2e4, 5e4), 3.8)
    with pytest.raises(DataError, match="same field"):
        align(*frames)


@pytest.mark.parametrize("seed", range(2))
def test_align_crowded_field_on_one_grid_does_not_mask_stars_as_fixed_defects(seed):
    seeing = {"plate_scale": 1.0, "ref_seeing": 2.0, "new_seeing": 2.6, "new_ellipticity": 0.3}
    stars = {"stars": 9000, "brightest_star": 14, "faintest_star": 19, "star_slope": 0.26}
    simulation = simulate_pair(Config(seed=seed, size=320, **seeing, **stars).remove_misalignment())
    pair = align(simulation.ref, simulation.new)
    assert measure_registration_error(simulation, pair.transform) < 0.1
    assert np.mean(pair.new.mask & (bits.BAD | bits.COSMIC) > 0) < 0.01


@pytest.mark.parametrize("count, fwhm", [(12, 3.0), (60, 2.0)])
def test_align_ignores_blurred_cosmic_rays_in_fwhm(count, fwhm):
    ref, new = make_plain_pair(400, 40, (8.0, 9.0))
    new.pixels[:] += render_gaussians(SHAPE, *draw_stars(8, count, 400, 2e4, 1e5), fwhm)
    pair = align(ref, new)
    assert (pair.ref.fwhm, pair.new.fwhm) == pytest.approx((8, 9), rel=0.05)


def test_align_varying_psf_ignores_blurred_cosmic_rays_in_fwhm():
    x, y, flux = draw_stars(0, 50, 400, 2e4)
    ref, new = (render_gaussians(SHAPE, x, y, flux, fwhm) for fwhm in (8.0, 7 * 2 ** (x / 400)))
    new += render_gaussians(SHAPE, *draw_stars(8, 20, 400, 2e4, 1e5), 2.6)
    assert 7 < align(expose_frame(ref, 1), expose_frame(new, 2)).new.fwhm < 14


@pytest.mark.parametrize("seed", range(3))
def test_align_one_supernova_among_galaxies_determines_fwhm(seed):
    x, y, flux = draw_stars(seed, 40, 400, 2e4)
    sizes = np.random.default_rng(seed).uniform(3.5, 11, 40)
    ref, new = (render_gaussians(SHAPE, x, y, flux, np.hypot(fwhm, sizes)) for fwhm in (3.0, 3.6))
    new += render_gaussians(SHAPE, [30.2], [370.6], [2e4], 3.6)
    pair = align(expose_frame(ref, 1), expose_frame(new, 2))
    assert pair.new.fwhm == pytest.approx(3.66, rel=0.06)
