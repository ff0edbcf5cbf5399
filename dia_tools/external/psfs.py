"""Selection of the PSFs of an external difference and of its frames."""

import warnings
from dataclasses import dataclass

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.frame import Frame
from dia_tools.core.kernel import Psf
from dia_tools.external.frames import MIN_FRAME_AREA, MeasuredFrame
from dia_tools.external.moffat import (
    CHANGE_FRACTIONS,
    STATIC_FRACTIONS,
    SourceShapes,
    estimate_psf,
    measure_shapes,
)
from dia_tools.numerics.robust import compute_mad_sigma
from dia_tools.numerics.stamps import measure_fwhm
from dia_tools.prepare.psf import normalize_supplied_psf

_MAX_STATIC_PEAKS = 20
_MAX_CHANGES = 2  # per sign in a cutout; further peaks are mostly residuals, which are too narrow


@dataclass(frozen=True)
class Psfs:
    difference: Psf
    new: Psf
    ref: Psf
    star_count: int  # of the sources that determined `difference`


def select_psfs(
    frame: Frame,
    pixels: Array,
    noise: float,
    new: MeasuredFrame | None,
    ref: MeasuredFrame | None,
    convolved: str,
    fwhm_prior: float | None,
) -> Psfs:
    """Return the PSFs for the difference `frame`, whose background-free `pixels` have σ = `noise`.

    The difference has the PSF of the frame that was not `convolved`. A supplied PSF takes
    precedence over an empirical one, and that over a Moffat profile.
    """
    shape = pixels.shape[0], pixels.shape[1]

    def fit_moffat(samples: list[SourceShapes], prior: float | None) -> tuple[Psf, int]:
        model = estimate_psf(samples, prior)
        return Psf(model.render()[None], shape), round(model.star_count)

    def measure_static(measured: MeasuredFrame) -> SourceShapes:
        # Subtracting the difference removes the new frame's transients, artifacts and noise.
        static = measured.signal - pixels if measured is new else measured.signal
        sigma = compute_mad_sigma(static[:: max(shape[0] // 256, 1)]) or measured.noise
        return measure_shapes(static, sigma, STATIC_FRACTIONS, _MAX_STATIC_PEAKS)

    matched, other = (ref, new) if convolved == "new" else (new, ref)
    if frame.psf is not None:
        psf, star_count = Psf(normalize_supplied_psf(frame.psf, frame.meta.name)[None], shape), 0
    elif matched and matched.psf:
        psf, star_count = matched.psf, matched.star_count
    else:
        is_cutout = pixels.size < MIN_FRAME_AREA
        count = _MAX_CHANGES if is_cutout else _MAX_STATIC_PEAKS * (fwhm_prior is None)
        samples = [measure_shapes(s * pixels, noise, CHANGE_FRACTIONS, count) for s in (1, -1)]
        if matched:
            samples.append(measure_static(matched))
        psf, star_count = fit_moffat(samples, fwhm_prior)
        if fwhm_prior is None and not star_count:
            raise DataError(f"{frame.meta.name}: no star gives the PSF; use --fwhm or --psf")
        if fwhm_prior is None and not matched:
            message = "the PSF is measured on few or unreliable sources; give both frames or --psf"
            warnings.warn(f"{frame.meta.name}: {message}", DiaWarning, 2)
    other_psf = psf
    if other:
        other_psf = other.psf or fit_moffat([measure_static(other)], measure_fwhm(psf.terms[0]))[0]
    new_psf, ref_psf = (other_psf, psf) if convolved == "new" else (psf, other_psf)
    return Psfs(psf, new_psf, ref_psf, star_count)
