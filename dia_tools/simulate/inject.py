"""Fake transients in a real frame (Sánchez et al. 2019, section 3.2).

A copy of a star is the PSF model at the new position plus the star's residual from the model,
shifted by an integer offset. The residual is tapered where its S/N is low, so sky noise and
neighbors are not copied. Photon noise is then added up to the variance of a real source.
"""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, InputError, UsageError
from dia_tools.core.frame import Frame
from dia_tools.core.ids import compute_image_id
from dia_tools.core.image import Image
from dia_tools.core.table import Table
from dia_tools.numerics.photometry import render_psf_stamps
from dia_tools.numerics.stamps import cut_stamps, resize_stamps
from dia_tools.photometry.targets import locate_targets
from dia_tools.prepare.frame import prepare
from dia_tools.simulate.detector import Detector
from dia_tools.simulate.placement import KINDS, choose_positions
from dia_tools.simulate.template_stars import TemplateStars, extend_psf, find_template_stars

_NEIGHBOR_COUNT = 5  # nearest template stars, of which one is drawn
_FIXED_KINDS = "variable", "given"  # their positions must not move to a template's subpixel phase
_MAX_MAGNITUDE_OFFSET = 40  # catches the sentinel 99
_NEGLIGIBLE_VARIANCE = 0.01  # of the sky variance
_MIN_FWHM_PROBABILITY = 0.9  # below it, the PSF may be that of artifacts or galaxies


@dataclass(frozen=True)
class Injection:
    count: int = 15
    source: str = "stars"  # or psf
    where: tuple[str, ...] = ("random",)  # and galaxies, stars
    min_snr: float = 3.0
    max_snr: float = 100.0
    ref_noise: float = 1.0  # reference noise / frame noise, for snr_ideal
    seed: int = 0
    targets: Table | None = None  # x, y or ra, dec instead of `where`; perhaps mag or flux
    magnitudes: tuple[float, ...] = ()  # instead of the S/N range: one for all, or one each

    def __post_init__(self) -> None:
        if not 0 < self.min_snr <= self.max_snr <= 1e6:
            raise UsageError("the S/N range must satisfy 0 < minimum <= maximum <= 1e6")
        if not 0 <= self.ref_noise <= 1e3:
            raise UsageError(f"ref_noise is {self.ref_noise}; give 0 to 1000")
        if self.source not in ("stars", "psf") or not set(self.where) <= set(KINDS):
            raise UsageError(f"source is stars or psf, and where is among {', '.join(KINDS)}")


def inject(frame: Frame, injection: Injection) -> tuple[Frame, Table]:
    """Return `frame` with fake transients and a new image id, and their truth table."""
    image, name = prepare(frame), frame.meta.name
    if not len(image.sources) and image.supplied_psf is None:
        raise DataError(f"{name}: no star for a PSF model; give one with --psf")
    if image.fwhm_probability < _MIN_FWHM_PROBABILITY:
        raise DataError(
            f"{name}: stars cannot be distinguished from artifacts or galaxies (FWHM "
            f"{image.fwhm:.1f} px has probability {image.fwhm_probability:.2f}, minimum "
            f"{_MIN_FWHM_PROBABILITY}); give the PSF with --psf"
        )
    psf, detector = extend_psf(image.psf), Detector(frame, image)
    stars = find_template_stars(image, detector.gain) if injection.source == "stars" else None
    if stars is not None and not len(stars.x):
        raise DataError(f"{name}: no unmasked, isolated star to copy; try --source psf")

    # Sources at equal positions in two frames of one field would cancel in their difference.
    rng = np.random.default_rng([injection.seed, zlib.crc32(frame.meta.image_id[-8:].encode())])
    if injection.targets is None:
        x, y, kinds = choose_positions(rng, image, injection.count, injection.where)
    else:
        x, y = _locate_on_data(injection.targets, image).T
        kinds = np.full(len(x), "given", object)
    snr = injection.min_snr * (injection.max_snr / injection.min_snr) ** rng.random(len(x))
    error = detector.compute_flux_error(x, y) * np.hypot(1, injection.ref_noise)
    zero_point = frame.meta.evaluate_zero_point(x, y, image.shape)[0]
    if (given_flux := _compute_given_fluxes(injection, zero_point, name)) is not None:
        snr = given_flux / image.noise.median / error
    flux = snr * error
    saturated = np.zeros(len(x))
    for n in range(len(x)):
        if stars is not None:
            index = _choose_star(rng, stars, x[n], y[n], flux[n], kinds[n] in _FIXED_KINDS)
        if stars is not None and kinds[n] != "given":
            x[n] = stars.x[index] + np.rint(x[n] - stars.x[index])
            y[n] = stars.y[index] + np.rint(y[n] - stars.y[index])
        model = flux[n] * render_psf_stamps(psf, x[[n]], y[[n]], psf.radius)[0]
        residual = () if stars is None else _scale_residual(stars, index, model, flux[n], detector)
        saturated[n] = detector.add_source(rng, x[n], y[n], model, *residual)

    stem = frame.meta.image_id.rpartition("-")[0] or frame.meta.image_id or "frame"
    meta = replace(frame.meta, image_id=compute_image_id(f"{stem}-injected", detector.pixels))
    flux *= image.noise.median
    truth = {
        "image_id": np.full(len(x), meta.image_id, object),
        "x": x,
        "y": y,
        "flux": flux,
        "mag": zero_point - 2.5 * np.log10(flux),
        "snr_ideal": snr,
        "saturated": saturated,
        "kind": kinds,
    }
    frame = replace(frame, pixels=detector.pixels, sigma=detector.sigma, meta=meta)
    return frame, Table(truth, "truth")


def _locate_on_data(targets: Table, image: Image) -> Array:
    """Return the pixel positions of `targets`; raise InputError if one has no data."""
    points = locate_targets(targets, image.meta)
    x, y = np.nan_to_num(points, nan=-1).clip(-1, max(image.shape)).T
    if len(rows := np.flatnonzero(cut_stamps(image.mask, x, y, 0, bits.NO_DATA) & bits.NO_DATA)):
        raise InputError(f"{image.meta.name}: has no data at position {rows[0] + 1} of {len(x)}")
    return points


def _compute_given_fluxes(injection: Injection, zero_point: Array, name: str) -> Array | None:
    """Return the fluxes that `injection` specifies, in the frame's units, or None."""
    targets, magnitudes = injection.targets or Table(), np.array(injection.magnitudes)
    if not len(magnitudes):
        if "flux" in targets and ("mag" not in targets or np.isnan(zero_point).all()):
            if (flux := targets.get_required("flux")).min() <= 0:
                raise InputError(f"{targets.name}: flux is {flux.min():g}; it must be positive")
            return flux
        if "mag" not in targets:
            return None
        magnitudes = targets.get_required("mag")
    if len(magnitudes) not in (1, len(zero_point)):
        raise UsageError(
            f"--mag is given {len(magnitudes)} times for {len(zero_point)} sources; give it once, "
            "or once for each"
        )
    if np.isnan(zero_point).any():
        raise InputError(f"{name}: magnitudes need a zero point; run dia-calibrate, or give flux")
    if not (np.abs(zero_point - magnitudes) < _MAX_MAGNITUDE_OFFSET).all():
        raise UsageError(
            f"a magnitude is over {_MAX_MAGNITUDE_OFFSET} from the zero point of {name}"
        )
    return 10 ** (0.4 * (zero_point - magnitudes))


def _choose_star(
    rng: np.random.Generator, stars: TemplateStars, x: float, y: float, flux: float, on_star: bool
) -> int:
    """Return the index of a template star, brighter than `flux` if possible.

    A copy retains the subpixel phase of its template, so with `on_star` the closest phase is
    selected. Otherwise a nearby star is, because the PSF varies over the frame.
    """
    indices = np.flatnonzero(stars.flux >= min(flux, np.sort(stars.flux)[-_NEIGHBOR_COUNT:][0]))
    offsets = np.stack([stars.x[indices] - x, stars.y[indices] - y])
    if on_star:
        return int(indices[np.argmin(np.hypot(*(offsets - np.rint(offsets))))])
    return int(rng.choice(indices[np.argsort(np.hypot(*offsets), kind="stable")[:_NEIGHBOR_COUNT]]))


def _scale_residual(
    stars: TemplateStars, index: int, model: Array, flux: float, detector: Detector
) -> tuple[Array, Array]:
    """Return the residual of star `index` at `flux` and its variance, at most the photon noise."""
    residual = flux * resize_stamps(stars.residual[index], len(model) // 2)
    variance = flux**2 * resize_stamps(stars.variance[index], len(model) // 2)
    max_variance = np.maximum(model + residual, 0) / detector.gain + _NEGLIGIBLE_VARIANCE
    fraction = np.minimum(max_variance / np.maximum(variance, 1e-30), 1)
    return np.sqrt(fraction) * residual, fraction * variance
