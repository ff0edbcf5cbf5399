"""The stars of a frame that injection copies, each as the PSF model plus a residual."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dia_tools.core.arrays import Array
from dia_tools.core.image import Image, compute_variance
from dia_tools.core.kernel import KernelField, Psf
from dia_tools.numerics.photometry import cut_signal_stamps, render_psf_stamps
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.stamps import (
    cut_stamps,
    make_offsets,
    make_radii,
    make_taper,
    resize_stamps,
)

_MAX_STARS = 300
_MIN_SNR = 15
_MODEL_ERROR = 0.05  # fractional deviation of a star's pixel from the PSF model
_RESIDUAL_FRACTION = 0.2  # a pixel has weight 1/2 where this fraction of its signal equals σ
_WING_SLOPE = 11 / 3  # Kolmogorov turbulence


@dataclass(frozen=True)
class TemplateStars:
    """Unmasked, isolated stars. Fluxes are in units of the median sky noise."""

    x: Array
    y: Array
    flux: Array
    residual: Array  # stamps of (star - model) / flux, tapered where the S/N is low
    variance: Array  # of `residual`


def extend_psf(psf: Psf) -> Psf:
    """Return `psf` with its missing flux in power-law wings, tapered at three times its radius."""
    radius = 3 * psf.radius
    is_outside = 1 - resize_stamps(np.ones(psf.terms.shape[1:]), radius)
    wings = is_outside * np.maximum(make_radii(radius), 1) ** -_WING_SLOPE
    wings *= make_taper(radius) * (1 - 3 ** (2 - _WING_SLOPE)) / wings.sum()
    terms = resize_stamps(psf.terms, radius)
    terms[0] += np.maximum(1 - psf.terms[0].sum(), 0) * wings
    return KernelField(terms, psf.shape)


def find_template_stars(image: Image, gain: float) -> TemplateStars:
    """Return the stars that the PSF fits. `gain` is in electrons per median sky noise."""
    radius, unit = int(2 * image.fwhm) + 2, image.noise.median
    stars = image.sources[(image.sources.snr > _MIN_SNR) & (image.sources.star_probability > 0.5)]
    is_masked = cut_stamps(image.mask, stars.x, stars.y, radius, 1).any(axis=(1, 2))
    x, y = stars.points[~is_masked][:_MAX_STARS].T
    column, row = np.rint(x), np.rint(y)
    signal = cut_signal_stamps(image, x, y, radius, unit)[0]
    for is_last in (False, False, True):
        model = render_psf_stamps(image.psf, x, y, radius)
        flux, dx, dy, residual = _fit_stars(signal, model)
        if not is_last:
            # The model stamp must stay centered on the same pixel as the signal stamp.
            x, y = (
                column + (x + dx - column).clip(-0.499, 0.499),
                row + (y + dy - row).clip(-0.499, 0.499),
            )
    expected = np.maximum(flux[:, None, None] * model, 0)
    variance = compute_variance(expected, image.noise.at(x, y)[:, None, None] / unit, gain)
    # Interpolation rings near an undersampled core, so the error scales with the local maximum.
    windows = sliding_window_view(np.pad(expected, ((0, 0), (1, 1), (1, 1))), (3, 3), axis=(1, 2))
    envelope = windows.max(axis=(3, 4))
    chi2 = residual**2 / (variance + (_MODEL_ERROR * envelope) ** 2)
    # A blend raises the mean χ² of the core; a neighbor or a cosmic ray raises the maximum.
    core_chi2 = chi2[:, make_radii(radius) < image.fwhm + 1].mean(axis=1)
    median_chi2 = min(max(compute_median(core_chi2), 1), 3)
    is_good = (core_chi2 < 1.6 * median_chi2) & (chi2.max(axis=(1, 2)) < 16 * median_chi2)
    is_good &= (flux > 0) & (np.maximum(np.abs(x - column), np.abs(y - row)) < 0.498)
    power = (_RESIDUAL_FRACTION * envelope) ** 2
    window = make_taper(radius, 0.5) * power / (power + variance) / np.abs(flux)[:, None, None]
    columns = x, y, flux, window * residual, window**2 * variance
    return TemplateStars(*(values[is_good] for values in columns))


def _fit_stars(signal: Array, model: Array) -> tuple[Array, Array, Array, Array]:
    """Return the flux, x and y shift and residual of each stamp, fitted with a planar sky."""
    dy, dx = np.gradient(model, axis=(1, 2))
    offsets = make_offsets(model.shape[-1] // 2)
    columns = np.stack(np.broadcast_arrays(model, -dx, -dy, 1.0, *offsets), -1, dtype=float)
    design = columns.reshape(len(model), model.shape[-1] ** 2, 6)
    solution = np.einsum("nkp,np->nk", np.linalg.pinv(design), signal.reshape(design.shape[:2]))
    flux = solution[:, 0]
    shift = (solution[:, 1:3] / np.maximum(flux, 1)[:, None]).clip(-0.5, 0.5)
    return flux, *shift.T, signal - np.einsum("nijk,nk->nij", columns, solution)
