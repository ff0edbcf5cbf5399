import numpy as np
import pytest
from fields import render_gaussians

from dia_tools.core import mask as bits
from dia_tools.core.image import PixelData
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.binning import bin_pixel_data, bin_points, upsample_kernels

SHAPE = 62, 47  # not multiples of the binning


def make_pixel_data(pixels):
    sky, noise = (Mesh(np.full((1, 1), value), SHAPE) for value in (100.0, 6.0))
    mask, sigma = np.zeros(SHAPE, np.uint8), np.full(SHAPE, 6, np.float32)
    return PixelData(
        pixels=pixels.astype(np.float32), mask=mask, sky=sky, noise=noise, gain=2.0, sigma=sigma
    )


@pytest.mark.parametrize("binning", [2, 3, 4])
def test_bin_pixel_data_returns_block_means_and_their_noise(rng, binning):
    data = make_pixel_data(rng.normal(100, 6, SHAPE))
    binned = bin_pixel_data(data, binning)
    height, width = SHAPE[0] // binning, SHAPE[1] // binning
    blocks = data.pixels[: height * binning, : width * binning].reshape(height, binning, width, -1)
    np.testing.assert_allclose(binned.pixels, blocks.mean(axis=(1, 3)), rtol=1e-6)
    assert (binned.sky.median, binned.noise.median) == pytest.approx((100, 6 / binning))
    np.testing.assert_allclose(binned.sigma, 6 / binning, rtol=1e-6)
    assert binned.gain == 2 * binning**2


@pytest.mark.parametrize("combines_masks, expected", [(True, [[2, 3], [5, 5]]), (False, [[5, 5]])])
def test_bin_pixel_data_flags_blocks_according_to_combines_masks(combines_masks, expected):
    data = make_pixel_data(np.zeros(SHAPE))
    data.mask[8, 11] = data.mask[15, 15] = bits.BAD  # the last and the first pixel of a block
    assert np.argwhere(bin_pixel_data(data, 3, combines_masks).mask).tolist() == expected


def test_bin_points_returns_centroid_of_binned_star():
    point = np.array([21.3, 30.8])
    binned = bin_pixel_data(make_pixel_data(render_gaussians(SHAPE, *point[:, None], [1], 8)), 3)
    centroid = np.tensordot(np.indices(binned.shape)[::-1], binned.pixels) / binned.pixels.sum()
    np.testing.assert_allclose(bin_points(point, 3), centroid, atol=1e-4)
    np.testing.assert_allclose(bin_points(centroid, 1 / 3), point, atol=3e-4)


@pytest.mark.parametrize("binning", [2, 3])
def test_upsample_kernels_offset_gaussian_matches_analytic_kernel(binning):
    def sample_gaussian(radius, scale):
        y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1] / scale
        values = np.exp(-((x - 0.6) ** 2 + (y + 0.3) ** 2) / (2 * 1.5**2))
        return values / values.sum()

    upsampled = upsample_kernels(sample_gaussian(8, 1), binning)
    expected = sample_gaussian(len(upsampled) // 2, binning)
    assert upsampled.sum() == pytest.approx(1)
    # The passband of the Lanczos kernel is flat to 1%.
    np.testing.assert_allclose(upsampled, expected, atol=0.01 * expected.max())
