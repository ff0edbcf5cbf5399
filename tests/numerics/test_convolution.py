import numpy as np
from scipy import ndimage, signal

from dia_tools.core.kernel import KernelField
from dia_tools.numerics.fourier import compute_irfft, convolve_stamps
from dia_tools.numerics.resample import Sampler
from dia_tools.numerics.tiles import map_tiles
from dia_tools.subtract.tiling import Convolver, Tiling


def test_sampler_spline_matches_scipy(rng):
    image = rng.normal(size=(80, 90)).astype(np.float32)
    y, x = rng.uniform(15, 60, (2, 20, 30)).astype(np.float32)
    sampler = Sampler(x, y, image.shape, 1)
    expected = ndimage.map_coordinates(image, [y, x], order=3)
    np.testing.assert_allclose(sampler.sample_spline(image[sampler.box]), expected, atol=1e-3)


def test_convolve_stamps_matches_scipy(rng):
    stamp, kernel = rng.normal(size=(21, 21)), rng.normal(size=(7, 7))
    expected = signal.convolve2d(stamp, kernel, "same")
    np.testing.assert_allclose(convolve_stamps(stamp, kernel, 10), expected, atol=1e-10)


def test_convolver_tiled_result_matches_direct_sum(rng):
    shape = (420, 800)
    image, field = (
        rng.normal(size=shape).astype(np.float32),
        KernelField(rng.normal(size=(6, 7, 7)), shape),
    )
    tiling, result = Tiling.build(shape, 3), np.empty(shape)
    convolver = Convolver(field, tiling)

    def convolve_tile(tile):
        spectrum = convolver.compute_spectrum(tile, tiling.pad_tile(tile, image[tile.box], 0))
        result[tile.core] = compute_irfft(spectrum, tiling.size[1])[tiling.get_core(tile)]

    assert len(map_tiles(convolve_tile, shape, tiling.margin, tiling.step)) == 6
    weights = np.moveaxis(field.evaluate_monomials(*np.mgrid[:420, :800][::-1]), -1, 0)
    expected = sum(
        signal.fftconvolve(image * w, k, "same") for w, k in zip(weights, field.terms, strict=True)
    )
    np.testing.assert_allclose(result, expected, atol=1e-3)
