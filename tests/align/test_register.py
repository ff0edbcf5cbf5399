"""Resampling of the reference, the choice of WCS, and the reuse of prepared images."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from fields import SKY, draw_stars, expose_frame, make_plain_pair, render_gaussians

from dia_tools.align import align
from dia_tools.core import mask as bits
from dia_tools.core.errors import DiaWarning
from dia_tools.core.wcs import TanWcs
from dia_tools.prepare import prepare

REF_WCS = TanWcs(150.0, 30.0, (100.0, 100.0), (-2e-4, 0.0, 0.0, 2e-4))
NEW_WCS = replace(REF_WCS, center=(100 - 7.3, 100 + 4.6))


@pytest.mark.parametrize("scale", [0.3, 0.5, 1, 2])
def test_align_resampling_conserves_flux_and_propagates_mask_and_noise(scale):
    jitter = np.random.default_rng(1).uniform(-12, 12, (2, 25))
    x, y = 30 + 60 * np.mgrid[:5, :5].reshape(2, -1) + jitter
    flux, ref_shape = np.linspace(1e5, 3e5, 25), (int(310 / scale),) * 2
    ref = render_gaussians(ref_shape, (x + 3.3) / scale, (y + 1.7) / scale, flux, 5 / scale)
    new = render_gaussians((300, 300), x, y, flux, 5)
    mask = np.zeros(ref_shape, np.uint8)
    mask[: int(8 / scale), : int(40 / scale)] = bits.NO_DATA
    pair = align(replace(expose_frame(ref, 2), mask=mask), expose_frame(new, 3))
    signal = pair.ref.pixels - SKY / scale**2
    total_flux = sum(
        signal[row - 9 : row + 11, column - 9 : column + 11].sum()
        for column, row in zip(x.astype(int), y.astype(int), strict=True)
    )
    flux_error = np.sqrt(flux.sum() + 25 * 400 * SKY / scale**2)
    assert total_flux == pytest.approx(flux.sum(), abs=5 * flux_error)
    assert pair.ref.noise.median == pytest.approx(30 / scale, rel=0.06)
    assert np.all(pair.ref.mask[:5, :35] & bits.NO_DATA) and not pair.ref.mask[20:, 60:].any()


def test_align_frames_on_one_grid_are_not_resampled():
    ref, new = make_plain_pair()
    pair = align(ref, new)
    assert pair.registration.model == "identity"
    np.testing.assert_array_equal(pair.ref.pixels, ref.pixels)


def test_align_integer_shift_copies_pixels():
    ref, new = make_plain_pair()
    pair = align(replace(ref, pixels=ref.pixels[7:, 20:]), new)
    np.testing.assert_array_equal(pair.ref.pixels[7:, 20:], ref.pixels[7:, 20:])
    assert np.all(pair.ref.mask[:7] & bits.NO_DATA)


def align_with_header_wcs(**metadata):
    """Return the WCS of the aligned new frame with `metadata`, whose true WCS is `NEW_WCS`."""
    x, y, flux = draw_stars(1, 50, 200, 2e4)
    ref = expose_frame(render_gaussians((200, 200), x, y, flux, 3.0), 1, wcs=REF_WCS)
    new = expose_frame(render_gaussians((200, 200), x - 7.3, y + 4.6, flux, 3.5), 2, **metadata)
    return align(ref, new).new.meta.wcs


def assert_equals_new_wcs(wcs):
    corners = np.array([[0.0, 0, 199, 199], [0, 199, 0, 199]])
    # 50 stars with centroid errors near 0.02 pixels determine the shift to 0.005 pixels.
    np.testing.assert_allclose(NEW_WCS.to_pixels(*wcs.to_sky(*corners)), corners, atol=0.03)


def test_align_missing_wcs_adopts_reference_wcs():
    assert_equals_new_wcs(align_with_header_wcs())


@pytest.mark.parametrize("dec_offset", [0.001, 0.1], ids=["5 pixels", "6 arcminutes"])
def test_align_wrong_wcs_adopts_reference_wcs_with_warning(dec_offset):
    with pytest.warns(DiaWarning, match="its WCS is"):
        wcs = align_with_header_wcs(wcs=replace(NEW_WCS, dec=30 + dec_offset))
    assert_equals_new_wcs(wcs)


@pytest.mark.parametrize("dec_offset, is_verified", [(0, False), (0.001, True)])
def test_align_consistent_or_verified_wcs_is_retained(dec_offset, is_verified):
    wcs = replace(NEW_WCS, dec=30 + dec_offset)
    assert align_with_header_wcs(wcs=wcs, is_wcs_verified=is_verified) == wcs


def test_align_prepared_images_equal_frames_and_are_not_modified():
    ref, new = make_plain_pair(300, 30, (8.0, 9.0))
    new.pixels[:] += render_gaussians((300, 300), *draw_stars(8, 12, 300, 2e4, 1e5), 3.0)
    images = prepare(ref), prepare(new)
    originals, expected = copy.deepcopy(images), align(ref, new)
    assert prepare(images[0]) is images[0]
    pair = align(*images, overwrite=True)
    assert np.count_nonzero(pair.new.mask) > np.count_nonzero(originals[1].mask)
    np.testing.assert_array_equal(pair.new.pixels, expected.new.pixels)
    np.testing.assert_array_equal(pair.ref.pixels, expected.ref.pixels)
    for image, original in zip(images, originals, strict=True):
        np.testing.assert_array_equal(image.pixels, original.pixels)
        np.testing.assert_array_equal(image.mask, original.mask)
        np.testing.assert_equal(vars(image.sources), vars(original.sources))
