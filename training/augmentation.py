"""Data augmentation: artifacts added after alignment, when the masks are already fixed.

The pipeline masks or models most simulated artifacts, which leaves too few to train on.
"""

from dataclasses import replace

import cv2
import numpy as np

from dia_tools.core.table import Table
from dia_tools.numerics.stamps import FWHM_PER_SIGMA
from dia_tools.simulate import artifacts
from dia_tools.simulate.population import draw_log_uniform
from training import defects

_DEFECT_RATES = {  # (probability, mean count) in each frame
    defects.add_cosmic_rays: (0.5, 9),
    defects.add_blobs: (0.3, 7),
    defects.add_cold_clusters: (0.15, 4),
    defects.add_streaks: (0.1, 2),
    defects.add_glints: (0.03, 1),
}


def augment_pair(pair, truth, rng):
    """Return `pair` with added artifacts, and their regions (x, y, radius, kind)."""
    images, regions = {}, [artifacts.make_regions("none", [], [])]
    distances = np.hypot(pair.sources[:, :1] - truth["x"], pair.sources[:, 1:] - truth["y"])
    static_sources = pair.sources[distances.min(axis=1) > 4 * max(pair.new.fwhm, pair.ref.fwhm)]
    for name in ("new", "ref"):
        image = getattr(pair, name)
        pixels = image.pixels.copy()
        canvas = defects.Canvas(pixels, image.psf.terms[0], image.fwhm, image.noise.median)
        regions += defects.add_random_defects(canvas, rng, _DEFECT_RATES)
        if rng.random() < 0.5:
            regions += _distort_stars(pixels, image, static_sources, rng)
        images[name] = replace(image, pixels=pixels)
    return replace(pair, **images), Table.concatenate(regions)


def underestimate_errors(difference, rng):
    """Return `difference` with errors randomly scaled down or reduced to photon noise.

    Real noise has heavier tails, and real stars larger residuals, than the error model predicts.
    """
    error = difference.flux_error
    if rng.random() < 0.35:
        width = difference.quality.fwhm / FWHM_PER_SIGMA / np.sqrt(2)
        photon_error = np.sqrt(cv2.GaussianBlur(difference.variance, (0, 0), width))
        is_unmasked = difference.mask == 0
        photon_error *= np.percentile(error[is_unmasked] / photon_error[is_unmasked], 30)
        error = np.where(is_unmasked, np.minimum(error, photon_error), error)
    error = error / np.float32(rng.uniform(1, 1.2) if rng.random() < 0.6 else 1)
    score = difference.score * difference.flux_error / error
    return replace(difference, score=score, flux_error=error)


def _distort_stars(pixels, image, sources, rng):
    """Shift, dilate or shear up to ten bright `sources` at constant flux.

    This models chromatic refraction, proper motion and the brighter-fatter effect.
    """
    bright = sources[: max(len(sources) // 3, 4)][:80]
    regions = []
    for x, y in rng.permutation(bright)[: int(np.clip(len(sources) // 8, 1, 10))]:
        kind = rng.choice(["misregistered", "wrong_psf"])
        box, dx, dy = artifacts.make_cutout_grid(pixels, x, y, 4 * image.fwhm + 3)
        offset, direction = dx + 1j * dy, np.exp(2j * np.pi * rng.random())
        if kind == "misregistered":
            displacement = image.fwhm * draw_log_uniform(rng, 0.03, 0.25) * direction
        else:
            displacement = (
                rng.normal(0, 0.07) * offset + rng.normal(0, 0.07) * direction * offset.conj()
            )
        displacement = displacement * np.exp(-((np.abs(offset) / (2.5 * image.fwhm)) ** 4))
        rows, columns = np.indices(offset.shape)
        map_x, map_y = (
            (columns + displacement.real).astype("f4"),
            (rows + displacement.imag).astype("f4"),
        )
        (xy, xx), (yy, yx) = np.gradient(map_x), np.gradient(map_y)
        sky = image.sky.over(box)
        warped = cv2.remap(
            pixels[box] - sky, map_x, map_y, cv2.INTER_LANCZOS4, None, cv2.BORDER_REFLECT
        )
        pixels[box] = sky + warped * (xx * yy - xy * yx)
        regions.append(artifacts.make_regions(kind, [x], [y], 2 * image.fwhm))
    return regions
