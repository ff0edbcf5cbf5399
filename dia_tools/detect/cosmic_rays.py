"""Identification of faint cosmic rays by a profile fit to all their pixels."""

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.threads import parallel_map, split_batches
from dia_tools.numerics.robust import compute_quantile
from dia_tools.numerics.stamps import (
    FWHM_PER_SIGMA,
    cut_stamps,
    make_offsets,
    resize_stamps,
)

_MIN_SIGNIFICANCE = 3.4  # σ; about 0.1% of real sources exceed it
_FRAME_TEST_SIGNIFICANCE = 2.2  # σ in the difference above which the input frame is also tested
_MAX_HOST_RATIO = 0.6  # peak of the static source over that of the change
_TRACK_BONUS = 1.2  # σ
_MAX_TRACK_FWHM = 1.9  # pixels, perpendicular to the track, after one resampling
# Maximum PSF width / real source width, in the difference and in an input frame.
_PSF_WIDTH_TOLERANCES = 1.25, 1.3
_ANGLES = np.linspace(0, np.pi, 8, endpoint=False)
_DIRECTIONS = np.stack(
    [np.cos(_ANGLES) ** 2, np.cos(_ANGLES) * np.sin(_ANGLES), np.sin(_ANGLES) ** 2]
)


def identify_cosmic_rays(difference: Difference, x: Array, y: Array, sign: Array) -> Array:
    """Return a mask of the peaks that are significantly narrower than the PSF in any direction."""

    def test_batch(rows: slice) -> Array:
        is_cosmic_ray = np.zeros(len(x[rows]), bool)
        for batch_sign in (1, -1):
            selection = sign[rows] == batch_sign
            is_cosmic_ray[selection] = _identify_with_sign(
                difference, x[rows][selection], y[rows][selection], batch_sign
            )
        return is_cosmic_ray

    return np.concatenate(parallel_map(test_batch, split_batches(len(x), 500)))


def _identify_with_sign(difference: Difference, x: Array, y: Array, sign: int) -> Array:
    """Return the cosmic-ray mask for peaks of one `sign`.

    All peaks are tested in the difference, which is free of static stars. Those on empty sky are
    also tested in the unconvolved input frame.
    """
    quality = difference.quality
    (frame, frame_psf, fwhm, noise), (other, _, _, other_noise) = (
        (difference.science, difference.new_psf, quality.new_fwhm, quality.new_noise),
        (difference.reference, difference.ref_psf, quality.ref_fwhm, quality.ref_noise),
    )[::sign]
    radius = int(1.5 * quality.fwhm) + 2
    psf = resize_stamps(difference.psf.at(x, y), radius)
    pixel_sigma = cut_stamps(difference.flux_error, x, y, 0) * np.sqrt(
        np.sum(psf**2, (1, 2), keepdims=True)
    )
    stamps = cut_stamps(difference.pixels, x, y, radius) / (sign * pixel_sigma)
    added_fwhm_squared = max(quality.fwhm**2 - fwhm**2, 0)
    # The spatial PSF model may be inaccurate, so the central PSF must give the same result.
    models = psf, resize_stamps(difference.psf.terms[:1], radius)
    significance, thin_significance = np.minimum(
        *(
            _measure_narrowness(
                stamps, psf_model, x, y, quality.fwhm, added_fwhm_squared, _PSF_WIDTH_TOLERANCES[0]
            )
            for psf_model in models
        )
    )
    # After strong convolution, cosmic rays are indistinguishable from stars.
    is_cosmic_ray = (thin_significance > _MIN_SIGNIFICANCE) & (
        added_fwhm_squared < 0.6 * quality.fwhm**2
    )

    # A peak on a brighter star is a change of that star, whose own noise can distort its shape.
    host = cut_stamps(other, x, y, radius, np.nan).reshape(len(x), (2 * radius + 1) ** 2)
    host_peak = (host[:, host.shape[1] // 2] - compute_quantile(host)) * (
        quality.flux_ratio if sign > 0 else 1
    )
    is_cosmic_ray &= (
        host_peak < np.abs(cut_stamps(difference.pixels, x, y, 0)).ravel() * _MAX_HOST_RATIO
    )

    radius = int(1.5 * fwhm) + 2
    scale = max(quality.noise_scale, 1)
    scatter = np.std(cut_stamps(other, x, y, radius + 2, np.nan) / other_noise, (1, 2), float)
    is_convolved = quality.convolved != ("ref" if sign > 0 else "new")
    needs_frame_test = (
        is_convolved & (scatter < 1.15 * scale) & (significance > _FRAME_TEST_SIGNIFICANCE)
    )
    x, y = x[needs_frame_test], y[needs_frame_test]
    stamps = cut_stamps(frame, x, y, radius).astype(float) / (noise * scale)
    model = resize_stamps(frame_psf.terms[:1], radius)
    is_cosmic_ray[needs_frame_test] |= (
        _measure_narrowness(stamps, model, x, y, fwhm, 0, _PSF_WIDTH_TOLERANCES[1])[1]
        > _MIN_SIGNIFICANCE
    )
    return is_cosmic_ray


def _measure_narrowness(
    stamps: Array,
    psf: Array,
    x: Array,
    y: Array,
    fwhm: float,
    added_fwhm_squared: float,
    tolerance: float,
) -> Array:
    """Return two significances, in σ, of `stamps` being narrower than `psf`.

    The first is the maximum over all directions; the second, over those in which the source is also
    narrower by the factor `tolerance` and within _MAX_TRACK_FWHM. A source of FWHM w has narrowing
    / height = (fwhm² - w²) / (fwhm² + w²). `stamps` have unit noise, and `added_fwhm_squared` is
    the w² added by PSF matching.
    """

    def compute_ratio(width_squared: float) -> float:
        return (fwhm**2 - width_squared) / (fwhm**2 + width_squared)

    narrowing, error, height = _fit_narrowing(stamps, x - np.rint(x), y - np.rint(y), fwhm)
    psf_narrowing, _, psf_height = _fit_narrowing(psf, np.zeros(1), np.zeros(1), fwhm)
    narrowing -= psf_narrowing / psf_height * height
    significance = narrowing / error
    # Elongation in the perpendicular direction excludes a point source: lower the threshold.
    is_track = np.roll(significance, len(_ANGLES) // 2, axis=1) < -3
    min_ratio = max(
        compute_ratio(added_fwhm_squared + (fwhm**2 - added_fwhm_squared) / tolerance**2), 0.15
    ) * np.where(is_track, 0.6, 1)
    is_thin = (height > 0) & (narrowing > min_ratio * height)
    # With few stars the PSF width may be overestimated, so also limit the width in pixels.
    is_thin &= (
        narrowing + 2 * error > compute_ratio(added_fwhm_squared + _MAX_TRACK_FWHM**2) * height
    )
    significance += _TRACK_BONUS * is_track
    return np.max([significance, is_thin * significance], axis=2)


def _fit_narrowing(stamps: Array, x: Array, y: Array, fwhm: float) -> tuple[Array, Array, Array]:
    """Fit a Gaussian at offset (`x`, `y`) and its derivatives.

    Return the second-derivative amplitude per direction, its error, and the Gaussian's height.
    """
    size = stamps.shape[-1]
    dx, dy = (
        (offset - center[:, None, None]) * FWHM_PER_SIGMA / fwhm
        for offset, center in zip(make_offsets(size // 2), (x, y), strict=True)
    )
    gaussian = np.exp(-(dx**2) / 2) * np.exp(-(dy**2) / 2)
    shapes = [gaussian * shape for shape in (0.5 - dx**2, -dx * dy, 0.5 - dy**2, 1, dx, dy)]
    design = np.stack([*shapes, np.ones_like(gaussian)], axis=1).reshape(
        len(x), len(shapes) + 1, size**2
    )
    covariance = np.linalg.inv(design @ design.transpose(0, 2, 1) + 1e-9 * np.eye(len(shapes) + 1))
    fitted = (covariance @ (design @ stamps.reshape(len(stamps), size**2, 1)))[..., 0]
    variance = np.einsum("ia,nij,ja->na", _DIRECTIONS, covariance[:, :3, :3], _DIRECTIONS)
    return fitted[:, :3] @ _DIRECTIONS, np.sqrt(variance), fitted[:, 3:4]
