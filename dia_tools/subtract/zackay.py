"""Proper image subtraction (Zackay, Ofek & Gal-Yam 2016) by cross-filtering with the PSFs."""

from dataclasses import replace

import numpy as np

from dia_tools.core.difference import Difference
from dia_tools.core.image import Pair
from dia_tools.core.kernel import KernelField, Psf
from dia_tools.numerics.fourier import (
    convolve_stamps,
    get_fast_length,
    invert_spectra,
    transform_kernels,
)
from dia_tools.numerics.photometry import cut_signal_stamps
from dia_tools.numerics.stamps import make_taper
from dia_tools.subtract.bases import choose_gaussians, make_polynomial_gaussians
from dia_tools.subtract.difference import make_difference
from dia_tools.subtract.kernel_fit import MAX_ORDER, build_matching, fit_kernel
from dia_tools.subtract.matching import Matching, match_at_optimal_scale
from dia_tools.subtract.settings import Settings
from dia_tools.subtract.stamps import (
    choose_kernel_radius,
    choose_stars,
    cut_fit_stamps,
)

_SPECTRUM_FLOOR = 0.06  # fraction of the peak below which a measured PSF spectrum is noise


def zackay(pair: Pair, settings: Settings = Settings()) -> Difference:
    """Return D̂ = (Fr P̂r N̂ - Fn P̂n R̂) / √(σn² Fr² |P̂r|² + σr² Fn² |P̂n|²).

    This is eq. 13 of Sánchez et al. (2019). The flux ratio is fitted on stars. If cross-validation
    shows residuals from the measured PSFs, as in crowded fields, the same fit corrects the broader
    PSF.
    """
    matching = match_at_optimal_scale(
        pair, settings, lambda binned: _fit_matching(binned, settings)
    )
    return make_difference(pair, matching, "zackay")


def compute_proper_filters(
    broad: Psf, sharp: Psf, noise_ratio: float, radius: int
) -> tuple[KernelField, KernelField]:
    """Return the filters of eq. 13 for the broader and the sharper frame, of unit central sum.

    `noise_ratio` is sharp-frame noise / broad-frame noise on one flux scale. At frequencies where
    neither PSF has power, the broader frame is not filtered.
    """
    fft_size = get_fast_length(2 * (max(broad.radius, sharp.radius) + radius))
    broad_spectrum, sharp_spectrum = (
        transform_kernels(psf.terms / psf.terms[0].sum(), (fft_size, fft_size))
        for psf in (broad, sharp)
    )
    power = (np.abs(sharp_spectrum[0]) ** 2 + noise_ratio**2 * np.abs(broad_spectrum[0]) ** 2) / (
        1 + noise_ratio**2
    )
    whitening = (power + _SPECTRUM_FLOOR**2) ** -0.5
    broad_filter, sharp_filter = sharp_spectrum * whitening, broad_spectrum * whitening
    broad_filter[0] += (_SPECTRUM_FLOOR * whitening) ** 3
    filters = [
        invert_spectra(spectrum, radius) * make_taper(radius, 0.4)
        for spectrum in (broad_filter, sharp_filter)
    ]
    first, second = (KernelField(terms / terms[0].sum(), broad.shape) for terms in filters)
    return first, second


def _fit_matching(pair: Pair, settings: Settings) -> Matching:
    sharp, broad = sorted((pair.ref, pair.new), key=lambda image: image.fwhm)
    kernel_radius = settings.kernel_radius or choose_kernel_radius(broad, sharp)
    stars = choose_stars(broad, sharp, pair.sources, kernel_radius)
    stamps = cut_fit_stamps(broad, sharp, stars, kernel_radius, settings.stamp_radius)
    noise_ratio = np.median(stamps.scales) * sharp.noise.median / broad.noise.median
    broad_filter, sharp_filter = compute_proper_filters(
        broad.psf, sharp.psf, noise_ratio, kernel_radius
    )
    padded_stamps, _, _ = cut_signal_stamps(
        broad, stamps.x, stamps.y, stamps.radius + kernel_radius, broad.noise.median
    )
    target = convolve_stamps(
        padded_stamps, broad_filter.at(stamps.x, stamps.y).astype(np.float32), stamps.radius
    )
    basis = make_polynomial_gaussians(
        kernel_radius,
        choose_gaussians(kernel_radius, broad.fwhm, sharp.fwhm),
        sharp_filter.terms[0],
    )
    if broad.supplied_psf is None or sharp.supplied_psf is None:
        # An error in the width of a measured PSF would otherwise bias the flux ratio.
        basis = replace(basis, models=basis.models[1:])
    stamps = replace(stamps, target=target.astype(np.float32))
    fit = fit_kernel(stamps, basis, sharp_filter, settings.get_order_range(MAX_ORDER))
    matching = build_matching(stamps, fit, broad_filter, "both")
    return matching if broad is pair.new else matching.swap_frames()
