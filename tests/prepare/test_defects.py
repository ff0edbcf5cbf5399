"""Cosmic rays, hot pixels and bad lines."""

import numpy as np
import pytest
from fields import SKY, draw_stars, expose_frame, render_gaussians
from prepare.star_frames import (
    RING,
    SHAPE,
    SIZE,
    make_star_frame,
    render_composite_stars,
    render_stars,
)

from dia_tools.align import align
from dia_tools.core import mask as bits
from dia_tools.prepare import prepare


@pytest.mark.parametrize("fwhm", [1.6, 2.2, 4.0, 8.0])
def test_prepare_masks_cosmic_rays_but_not_stars(fwhm):
    frame = make_star_frame(fwhm, count=100)
    signal = frame.pixels - SKY
    rng, is_cosmic_ray = np.random.default_rng(3), np.zeros(SHAPE, bool)
    for row, column, length, slope in zip(
        *rng.integers(10, 380, (2, 60)), rng.integers(1, 9, 60), rng.integers(0, 2, 60), strict=True
    ):
        is_cosmic_ray[row + slope * np.arange(length), column + np.arange(length)] = True
    frame.pixels[is_cosmic_ray] += rng.uniform(1500, 9000, is_cosmic_ray.sum())
    mask = prepare(frame).mask
    assert np.mean(mask[is_cosmic_ray & (signal < 150)] == bits.COSMIC) > 0.98
    assert np.mean(mask[(signal > 300) & ~is_cosmic_ray] != 0) < 0.02  # adjacent to a cosmic ray


def test_prepare_hundred_hot_pixels_per_star_masks_them_and_measures_fwhm():
    signal, rng = render_stars(4.0, 20, (2e4, 2e5)), np.random.default_rng(3)
    frame, is_hot = expose_frame(signal, 2), np.zeros(SHAPE, bool)
    is_hot.flat[rng.choice(is_hot.size, 2000, replace=False)] = True
    frame.pixels[is_hot] += rng.uniform(500, 20000, 2000)
    image = prepare(frame)
    assert np.mean(image.mask[is_hot & (signal < 150)] == bits.COSMIC) > 0.99
    assert np.mean(image.mask[(signal > 300) & ~is_hot] != 0) < 0.02
    assert image.fwhm == pytest.approx(4.06, rel=0.02)


def test_prepare_crowded_field_masks_no_stars():
    frame = expose_frame(render_stars(3.5, 9000, (1e3, 3e5), seed=4), 5)
    assert np.mean(prepare(frame).mask != 0) < 2e-4


def test_prepare_defocused_stars_are_not_masked():
    signal = render_composite_stars(SHAPE, *draw_stars(1, 60, SIZE), 3, RING)
    assert np.count_nonzero(prepare(expose_frame(signal, 2)).mask) < 10


def test_prepare_masks_bad_columns_including_edge_column():
    frame = make_star_frame()
    frame.pixels[:, 77] += 90
    frame.pixels[200:, 0] -= 200
    image = prepare(frame)
    assert image.mask[:, 77].all() and image.mask[200:, 0].all()
    assert np.count_nonzero(image.mask) < 800


def test_align_crowded_trails_are_not_masked():
    x, y, flux = draw_stars(5, 500, SHAPE[0], 1e4, 4e5)
    trailed = render_composite_stars(SHAPE, x, y, flux, 2.2, np.linspace(-10, 10, 21) * 1j**0.3)
    pair = align(
        expose_frame(render_gaussians(SHAPE, x, y, flux, 2.4), 1), expose_frame(trailed, 2)
    )
    assert np.mean(pair.new.mask != 0) < 1e-3
