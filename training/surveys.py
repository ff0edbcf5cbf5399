"""Simulated differences of other programs, which subtract with an imperfect PSF model."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import scipy.fft

from dia_tools.core.frame import Frame, Metadata
from dia_tools.core.ids import compute_image_id
from dia_tools.core.table import Table
from dia_tools.external import ExternalDifference
from dia_tools.numerics.correlation import compute_smoothing_taps, smooth_separable
from dia_tools.numerics.stamps import shift_stamps
from dia_tools.simulate import artifacts
from dia_tools.simulate.population import draw_log_uniform
from training import defects
from training.survey_scenes import MARGIN, Renderer, Seeing, draw_complex, draw_sources

FRAME_SIZE = 232  # pixels; large enough for dia-import to measure an empirical PSF
# (probability, mean count) in a cutout. A reference is a stack, which rejects most defects.
_NEW_DEFECTS = {
    defects.add_cosmic_rays: (0.4, 1),
    defects.add_blobs: (0.1, 1),
    defects.add_cold_clusters: (0.06, 1),
    defects.add_bad_star_pixels: (0.05, 1),
    defects.add_streaks: (0.05, 1),
    defects.add_glints: (0.06, 1),
    defects.add_trails: (0.02, 1),
    defects.add_ghosts: (0.03, 1),
    defects.add_dips: (0.03, 1),
}
_REF_DEFECTS = {add: (probability / 4, 1) for add, (probability, _) in _NEW_DEFECTS.items()}
_REF_DEFECTS[defects.add_bad_star_pixels] = 0.1, 2


@dataclass(frozen=True)
class Survey:
    external: ExternalDifference
    truth: Table  # x, y, flux, snr_ideal, kind
    regions: Table  # of the artifacts and of the static sources


def simulate_survey(rng, is_cutout, is_cloudy=False):
    """Return a random alert cutout if `is_cutout`, else a frame of FRAME_SIZE pixels.

    `is_cloudy` forces a low transparency, and adds halos that the other program does not model.
    """
    fwhm = draw_log_uniform(rng, *((1.4, 3.6) if rng.random() < 0.7 else (3, 7)))
    ref_fwhm = max(fwhm * rng.lognormal(-0.05, 0.22), 1.4)
    size = int(rng.choice([32, 48, 64], p=[0.1, 0.1, 0.8])) if is_cutout else FRAME_SIZE
    renderer = Renderer(size + 2 * MARGIN)
    sky = draw_log_uniform(rng, 200, 20000)  # electrons
    depth = draw_log_uniform(rng, *((3, 100) if is_cutout and rng.random() < 0.7 else (0.7, 5)))
    # Through cloud, the stars that remain visible are saturated in the reference.
    transparency = draw_log_uniform(rng, 0.005, 0.3) if rng.random() < 0.12 or is_cloudy else 1.0
    depth = min(depth / transparency**2, 1e5)
    noise = float(np.sqrt(sky + sky / depth))
    flux_error = 2.2 * max(fwhm, ref_fwhm) * noise
    stars, galaxies, changes = draw_sources(rng, renderer.size, fwhm, flux_error)
    galaxy_spectrum = renderer.transform_galaxies(galaxies)
    # One scale for all errors of the other program's model; a few subtractions are poor.
    error = draw_log_uniform(rng, *((0.005, 0.06) if rng.random() < 0.8 else (0.05, 0.2)))
    full_well = np.sqrt(sky) * draw_log_uniform(rng, 800, 8000) * np.array([1, transparency])
    frames, model_psfs, regions = [], [], [artifacts.make_regions("none", [], [])]
    for sign, width, frame_depth, saturation, rates in (
        (1, fwhm, 1, sky + full_well[0], _NEW_DEFECTS),
        (-1, ref_fwhm, depth, sky + full_well[1], _REF_DEFECTS),
    ):
        seeing = Seeing.draw(rng, width, 1 if frame_depth < 3 else 0.4)
        transfer = renderer.transform_psf(seeing)
        model = renderer.sample_pixels(renderer.transform_psf(seeing.perturb(rng, error)))
        model_psfs.append(_add_model_noise(rng, model, width))
        spectrum = galaxy_spectrum + _transform_stars(rng, renderer, stars, error * width)
        spectrum += renderer.transform_points(changes["position"], (sign * changes["flux"]).clip(0))
        electrons = renderer.sample_pixels(spectrum * transfer) + np.float32(sky)
        psf = scipy.fft.fftshift(renderer.sample_pixels(transfer))[1:, 1:]
        canvas = defects.Canvas(electrons, psf, np.hypot(width, 0.7), noise)
        if is_cloudy:
            rates = rates | {defects.add_halos: (0.6 if sign > 0 else 0.3, 2)}
        if not is_cutout:
            rates = {add: (3 * chance, 1 + 20 * chance) for add, (chance, _) in rates.items()}
        regions += _expose_frame(rng, canvas, frame_depth, saturation, rates)
        frames.append(canvas.pixels - np.float32(sky))
    frames[1] = _resample_reference(rng, frames[1], error * fwhm)
    scale = np.float32(rng.lognormal(0, min(error / 5, 0.015)))
    difference = _subtract_frames(rng, frames[0], frames[1] * scale, *model_psfs, depth)
    is_saturated = np.maximum(*frames) > 0.95 * full_well[0]
    planes = np.stack([difference, frames[0] + sky, frames[1] + sky]).astype("f4")
    _mask_regions(rng, planes, is_saturated, fwhm)

    x, y = changes["position"].real - MARGIN, changes["position"].imag - MARGIN
    snr = np.abs(changes["flux"]) / flux_error
    truth = {"x": x, "y": y, "flux": changes["flux"], "snr_ideal": snr, "kind": changes["kind"]}
    for kind, sources in (("star", stars), ("galaxy", galaxies)):
        snr = sources["flux"] / flux_error
        position, radius = sources["position"][snr > 10], fwhm * (snr[snr > 10] / 10) ** 0.2
        regions.insert(0, artifacts.make_regions(kind, position.real, position.imag, radius))
    regions = Table.concatenate(regions)
    regions = regions.with_columns({axis: regions[axis] - MARGIN for axis in "xy"})
    planes = planes[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
    return Survey(_select_inputs(rng, planes, np.hypot(fwhm, 0.7)), Table(truth), regions)


def _transform_stars(rng, renderer, stars, position_error):
    """Return the spectrum of `stars` with color-dependent shifts and fluxes, and proper motions."""
    count = len(stars)
    shifts = draw_complex(rng, position_error / 6, count)
    shifts += draw_complex(rng, 0.25, count) * (rng.random(count) < 0.02)
    flux = stars["flux"] * rng.lognormal(0, draw_log_uniform(rng, 0.001, 0.008), count)
    return renderer.transform_points(stars["position"] + shifts, flux)


def _add_model_noise(rng, psf, fwhm):
    """Return `psf`, centered on pixel 0, with an empirical model's noise, which causes ringing."""
    steps = scipy.fft.fftfreq(len(psf), 1 / len(psf))
    window = np.exp(-(steps**2 + steps[:, None] ** 2) / (2 * (1.5 * fwhm) ** 2))
    noisy = (
        psf + psf.max() * draw_log_uniform(rng, 1e-4, 6e-3) * rng.normal(size=psf.shape) * window
    )
    return noisy / noisy.sum()


def _expose_frame(rng, canvas, depth, saturation, defect_rates):
    """Add nonlinearity, noise for `depth` exposures and defects to `canvas`; return the regions."""
    pixels = canvas.pixels
    regions = [artifacts.apply_bleeding(pixels, saturation * rng.uniform(1, 1.1))]
    row, column = np.nonzero(pixels >= saturation)
    regions.append(artifacts.make_regions("saturation", column, row, 1))
    # The brighter-fatter effect moves charge from full pixels to their neighbors.
    pixels += cv2.Laplacian(pixels**2, -1) * np.float32(
        rng.uniform(0, 0.01) / max(saturation, pixels.max())
    )
    pixels += np.sqrt(pixels.clip(0) / np.float32(depth)) * rng.standard_normal(pixels.shape, "f4")
    if depth == 1 and rng.random() < 0.15:  # pickup noise
        phase = rng.uniform(0.5, 3) * np.arange(len(pixels))
        pixels += (canvas.noise * rng.uniform(0, 0.5) * np.sin(phase)).astype("f4")
    return regions + defects.add_random_defects(canvas, rng, defect_rates)


def _resample_reference(rng, pixels, position_error):
    """Return `pixels` with a registration error and the correlated noise of an interpolation."""
    shift = draw_complex(rng, position_error / 4, 1)
    pixels = shift_stamps(pixels[None], shift.real, shift.imag)[0]
    # Smoothing only the noise keeps the PSF of the sources.
    noise = rng.standard_normal(pixels.shape, "f4") * np.median(np.abs(np.diff(pixels)))
    taps = compute_smoothing_taps(0.5)
    return pixels + smooth_separable(noise, taps, taps) * np.float32(rng.uniform(0, 1.2))


def _subtract_frames(rng, new, ref, new_psf, ref_psf, depth):
    """Return a ZOGY difference, or one in which a kernel matches one frame to the other."""
    new, ref, new_psf, ref_psf = map(scipy.fft.rfft2, (new, ref, new_psf, ref_psf))
    new_power, ref_power = np.abs(new_psf) ** 2, np.abs(ref_psf) ** 2
    method = rng.choice(["zogy", "convolve_sharper", "convolve_reference"], p=[0.5, 0.4, 0.1])
    floor = draw_log_uniform(rng, 1e-3, 3e-2) ** 2  # regularizes frequencies without signal
    if method == "zogy":
        weight = draw_log_uniform(rng, 0.5, 3) / depth
        norm = np.sqrt((ref_power + weight * new_power + floor) / (1 + weight + floor))
        # The phase of the reference's PSF is removed, so that the result is not shifted.
        spectrum = (ref_psf * new - new_psf * ref) * np.exp(-1j * np.angle(ref_psf)) / norm
    elif method == "convolve_reference" or ref_power.sum() > new_power.sum():
        spectrum = new - ref * new_psf * ref_psf.conj() * (1 + floor) / (ref_power + floor)
    else:
        spectrum = new * ref_psf * new_psf.conj() * (1 + floor) / (new_power + floor) - ref
    return scipy.fft.irfft2(spectrum, (len(new),) * 2)


def _mask_regions(rng, planes, is_saturated, fwhm):
    """Set to NaN, at random, the surroundings of saturated pixels and a detector edge."""
    is_masked = np.zeros(is_saturated.shape, bool)
    if rng.random() < 0.8:
        footprint = np.ones((2 * int(fwhm * rng.uniform(0, 3)) + 1,) * 2, np.uint8)
        is_masked = cv2.dilate(is_saturated.view(np.uint8), footprint) > 0
    if rng.random() < 0.1:
        is_masked[:, : rng.integers(MARGIN, len(is_masked) // 2 - 4)] = True
    planes[: rng.choice([1, 3]), is_masked] = np.nan


def _select_inputs(rng, planes, fwhm):
    """Return the difference, new and reference `planes`, some omitted, with an inexact `fwhm`."""
    meta = Metadata(image_id=compute_image_id("survey", planes[1]))
    difference, new, ref = (Frame(plane, meta) for plane in planes)
    # An alert's FWHM is measured on the candidate, and can be far from the seeing.
    estimates = fwhm * rng.lognormal(0, 0.06), fwhm * rng.lognormal(0.1, 0.4), None
    external = ExternalDifference(difference, new, ref, rng.choice(estimates, p=[0.35, 0.5, 0.15]))
    omitted = rng.choice(["", "new", "ref", "new ref"], p=[0.82, 0.03, 0.04, 0.11]).split()
    return replace(external, **dict.fromkeys(omitted), fwhm=estimates[0]) if omitted else external
