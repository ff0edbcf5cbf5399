"""The Bramich and Alard–Lupton methods, which convolve one frame to match the other."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.image import Image, Pair
from dia_tools.numerics.fourier import get_fast_length, transform_kernels
from dia_tools.numerics.photometry import cut_signal_stamps
from dia_tools.numerics.robust import compute_median
from dia_tools.numerics.stamps import measure_core_fwhm
from dia_tools.subtract.bases import (
    SPECTRUM_NOISE,
    Basis,
    compute_psf_ratio,
    make_delta_basis,
    make_gaussian_basis,
)
from dia_tools.subtract.difference import make_difference
from dia_tools.subtract.kernel_fit import MAX_ORDER, build_matching, fit_kernel
from dia_tools.subtract.matching import Matching, make_identity_kernel, match_at_optimal_scale
from dia_tools.subtract.settings import Settings
from dia_tools.subtract.stamps import (
    MAX_FWHM_RATIO,
    choose_kernel_radius,
    choose_stars,
    cut_fit_stamps,
)

type BasisMaker = Callable[[int, float, float], Basis]  # (radius, target FWHM, source FWHM)

_SMOOTHING_BY_RATIO = (0.85, 0.97, 1.02, 1.08), (1.0, 0.2, 0.2, 0.1)  # by source / target FWHM
_DEPTH_STAR_COUNT = 24  # that compare the depths of the two frames
_IRREGULAR_RATIO = 0.72  # core FWHM / FWHM below which a PSF is a ring, a trail or a double


def alard_lupton(pair: Pair, settings: Settings = Settings()) -> Difference:
    """Return D = ψ ⊗ (N - κ ⊗ R), κ Gaussians times polynomials (Sánchez et al. 2019, eq. 4)."""
    return _subtract_with_basis(pair, settings, make_gaussian_basis, "hotpants")


def bramich(pair: Pair, settings: Settings = Settings()) -> Difference:
    """Return D = ψ ⊗ (N - κ ⊗ R), each pixel of κ free (Sánchez et al. 2019, eq. 5)."""
    return _subtract_with_basis(pair, settings, make_delta_basis, "bramich")


def match_by_kernel(pair: Pair, settings: Settings, make_basis: BasisMaker) -> Matching:
    """Fit the kernel that matches one frame to the other, by default the sharper one."""
    kernel_radius = settings.kernel_radius or choose_kernel_radius(pair.new, pair.ref)
    stars = choose_stars(pair.new, pair.ref, pair.sources, kernel_radius)
    roles: dict[str, tuple[Image, Image]] = {
        "ref": (pair.new, pair.ref),
        "new": (pair.ref, pair.new),
    }
    direction = settings.convolve or min(
        (
            name
            for name, (target, source) in roles.items()
            if source.fwhm < MAX_FWHM_RATIO * target.fwhm
        ),
        key=lambda name: _predict_source_noise(*roles[name], stars),
    )
    stamps = cut_fit_stamps(*roles[direction], stars, kernel_radius, settings.stamp_radius)
    basis = make_basis(kernel_radius, stamps.target_fwhm, stamps.source_fwhm)
    fwhm_ratio = stamps.source_fwhm / stamps.target_fwhm
    smoothing = 1.0
    if settings.sharp_kernel:  # the window would amplify the noise of a deconvolution further
        smoothing = float(np.interp(fwhm_ratio, *_SMOOTHING_BY_RATIO))
        stamps = replace(stamps, window=np.ones_like(stamps.window))
    target, source = roles[direction]
    if any(
        measure_core_fwhm(image.psf.terms[0]) < _IRREGULAR_RATIO * image.fwhm
        for image in (target, source)
    ):
        basis = basis.prepend(
            compute_psf_ratio(target.psf.terms[0], source.psf.terms[0], kernel_radius)
        )
    fit = fit_kernel(stamps, basis, None, settings.get_order_range(MAX_ORDER), smoothing)
    matching = build_matching(stamps, fit, make_identity_kernel(stamps.shape), direction)
    return matching if direction == "ref" else matching.swap_frames()


def _subtract_with_basis(
    pair: Pair, settings: Settings, make_basis: BasisMaker, method: str
) -> Difference:
    match = partial(match_by_kernel, settings=settings, make_basis=make_basis)
    return make_difference(pair, match_at_optimal_scale(pair, settings, match), method)


def _predict_source_noise(target: Image, source: Image, stars: Array) -> float:
    """Return the noise variance of `source` after matching over that of `target`.

    That noise biases the fit, most where the kernel amplifies frequencies that the stars contain.
    """
    radius = max(target.psf.radius, source.psf.radius)
    target_power, source_power = (
        np.abs(transform_kernels(image.psf.terms[0], (get_fast_length(2 * radius + 1),) * 2)) ** 2
        for image in (target, source)
    )
    weights = np.sqrt(target_power * source_power)
    amplification = np.average(target_power / (source_power + SPECTRUM_NOISE**2), weights=weights)
    (x, y), aperture = stars[:_DEPTH_STAR_COUNT].T, int(max(target.fwhm, source.fwhm))
    target_flux, source_flux = (
        cut_signal_stamps(image, x, y, aperture, image.noise.median)[0].sum(axis=(1, 2)).clip(1)
        for image in (target, source)
    )
    return float(amplification * compute_median(target_flux / source_flux) ** 2)
