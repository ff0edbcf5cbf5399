from dataclasses import replace

import numpy as np
import pytest
from fields import expose_frame, render_gaussians
from prepare.star_frames import SHAPE, render_stars

from dia_tools.core import mask as bits
from dia_tools.prepare import prepare
from dia_tools.prepare.frame import revise_image
from dia_tools.simulate import Config, simulate_pair

MATCHED, UNMATCHED = 0.02, 10.0  # evidence for a source with and without a counterpart


def prepare_two_populations(count, fwhm, other_fwhm):
    """Return an image of 64 isolated sources, the first `count` of `fwhm`, and their x, y."""
    rng = np.random.default_rng(0)
    grid = 25 + 50 * np.mgrid[:8, :8].reshape(2, -1).T
    points = rng.permutation(grid) + rng.uniform(-8, 8, (64, 2))
    widths = np.where(np.arange(64) < count, fwhm, other_fwhm)
    signal = render_gaussians(SHAPE, *points.T, rng.uniform(3e4, 1e5, 64), widths)
    return prepare(expose_frame(signal, 1)), points


def is_near_any(image, points):
    """Return a mask of the sources of `image` within 2 pixels of one of `points`."""
    return np.linalg.norm(image.sources.points[:, None] - points, axis=2).min(axis=1) < 2


def test_prepare_few_blurred_cosmic_rays_do_not_affect_fwhm():
    signal = render_stars(3.2) + render_stars(2.0, 4, (2e4, 2e5), seed=8)
    assert prepare(expose_frame(signal, 2)).fwhm == pytest.approx(3.27, rel=0.03)


def test_prepare_galaxies_outnumbering_stars_classifies_every_source():
    galaxy_widths = np.random.default_rng(2).uniform(5, 10, 64)
    image, points = prepare_two_populations(12, 3.5, galaxy_widths)
    assert image.fwhm == pytest.approx(3.57, rel=0.02)
    assert len(image.sources) == 64
    np.testing.assert_array_equal(
        image.sources.star_probability > 0.5, is_near_any(image, points[:12])
    )


def test_revise_image_blurred_artifacts_outnumbering_stars_are_masked():
    image, points = prepare_two_populations(12, 6.0, 2.2)
    revised = revise_image(image, np.where(is_near_any(image, points[:12]), MATCHED, UNMATCHED))
    assert revised.fwhm == pytest.approx(6.04, rel=0.02)
    columns, rows = np.rint(points).astype(int).T
    assert revised.mask[rows, columns].tolist() == [0] * 12 + [bits.COSMIC] * 52
    assert np.sum(revised.sources.star_probability > 0.5) == 12


def test_revise_image_round_galaxies_of_one_size_do_not_replace_matched_stars():
    image, points = prepare_two_populations(12, 3.5, 6.0)
    revised = revise_image(image, np.full(len(image.sources), MATCHED))
    assert revised.fwhm == pytest.approx(3.57, rel=0.02)
    assert not revised.mask.any()
    assert len(revised.sources) == 64
    np.testing.assert_array_equal(
        revised.sources.star_probability > 0.5, is_near_any(revised, points[:12])
    )


def test_revise_image_prefers_few_matched_stars_to_many_identical_galaxies():
    image, _ = prepare_two_populations(12, 3.0, 6.0)
    revised = revise_image(image, np.full(len(image.sources), 0.02))
    assert revised.fwhm == pytest.approx(3, rel=0.1)


def test_prepare_knots_of_satellite_trail_do_not_replace_narrow_stars():
    config = Config(seed=904, size=640, satellites=1, transients=0, hostless=60, variables=40)
    simulation = simulate_pair(replace(config, min_snr=10))
    assert prepare(simulation.ref).fwhm == pytest.approx(2.8, rel=0.1)
