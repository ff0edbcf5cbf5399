"""The result of a subtraction."""

import math
from dataclasses import dataclass

from dia_tools.core.arrays import Array
from dia_tools.core.frame import Metadata
from dia_tools.core.kernel import KernelField, Psf
from dia_tools.core.mesh import Mesh

IMPORT_METHOD = "import"  # `Difference.method` of a subtraction by another program


@dataclass(frozen=True)
class Quality:
    """Statistics of a difference. Fluxes are in the new frame's units."""

    registration_scatter: float  # pixels per axis
    flux_ratio: float  # a star's flux in the new frame over its flux in the reference
    star_chi2: float  # median χ² per pixel on the fitted stars, against photon noise only
    stars: int  # number of fitted sources
    masked_fraction: float  # of all pixels, with any mask bit
    flux_limit: float  # total flux of a 5σ source at the median sky noise
    fwhm: float  # of the difference's PSF, pixels
    new_fwhm: float
    ref_fwhm: float
    new_sky: float
    ref_sky: float  # in the reference's units
    new_noise: float
    ref_noise: float  # in the reference's units
    gain: float  # of the new frame, electrons per unit; 0 if a noise plane replaced it
    noise_scale: float  # measured over predicted noise of the matched filter on empty sky
    position_error: float  # pixels per axis, from the stellar residuals
    flux_error: float  # fraction of a constant star's flux that fails to cancel
    spatial_order: int
    convolved: str  # ref, new or both


@dataclass(frozen=True)
class Difference:
    """New minus reference, on the new frame's grid and in its units.

    Planes read from a file are memory-mapped, read-only and big-endian.
    """

    pixels: Array  # decorrelated; a point source appears as its flux times `psf`
    variance: Array  # of each pixel, from sky and source photons
    mask: Array  # bits of `core.mask`, from either frame
    score: Array  # significance of a point source centered on each pixel, in σ
    flux_error: Array  # 1σ error of that source's total flux, so its flux is score × flux_error
    psf: Psf
    science: Array  # the new frame, including its sky
    reference: Array  # the aligned reference, in its own units, including its sky
    method: str
    meta: Metadata  # of the new frame
    ref_id: str
    quality: Quality
    kernel: KernelField | None  # kernel methods: applied to the frame `quality.convolved`
    new_psf: Psf  # of `science`
    ref_psf: Psf  # of `reference`
    ratio: Mesh  # local flux ratio over `quality.flux_ratio`

    @property
    def has_science(self) -> bool:
        """False if imported without the new frame; `science` and `quality.new_sky` are then NaN."""
        return not math.isnan(self.quality.new_sky)

    @property
    def has_reference(self) -> bool:
        """False if imported without it; `reference` and `quality.ref_sky` are then NaN."""
        return not math.isnan(self.quality.ref_sky)
