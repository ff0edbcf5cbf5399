"""The result of PSF matching: two kernels that give both frames the same PSF."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.image import Image, Pair
from dia_tools.core.kernel import KernelField
from dia_tools.core.mesh import Mesh
from dia_tools.core.threads import parallel_map
from dia_tools.numerics.binning import bin_pixel_data, bin_points, upsample_kernels
from dia_tools.numerics.stamps import measure_core_fwhm
from dia_tools.subtract.settings import Settings
from dia_tools.subtract.stamps import MAX_KERNEL_RADIUS, measure_kernel_extent

_MIN_BINNED_FWHM = 2.6  # pixels; the broader PSF must stay well sampled


@dataclass(frozen=True)
class Matching:
    """Kernels such that `new` ⊗ N - `ref` ⊗ (`ratio` R) = 0 for static, sky-subtracted N and R."""

    new: KernelField
    ref: KernelField
    convolved: str  # ref, new or both
    stars: Array  # (n, 2) x and y of the fitted stars
    ratio: Mesh  # variation of the flux ratio over the frame; near 1
    ratio_error: Mesh  # fraction of a static source that fails to cancel, 1σ

    @property
    def flux_ratio(self) -> float:
        """New-frame units per reference unit, averaged over the frame."""
        return float(self.ref.terms[0].sum() / self.new.terms[0].sum())

    @property
    def radius(self) -> int:
        return max(self.new.radius, self.ref.radius)

    def swap_frames(self) -> Matching:
        ratio = Mesh(1 / self.ratio.values, self.ratio.shape)
        return replace(self, new=self.ref, ref=self.new, ratio=ratio)


def make_identity_kernel(shape: Shape) -> KernelField:
    """Return a 1 × 1 identity kernel for a frame of `shape`."""
    return KernelField(np.ones((1, 1, 1)), shape)


def match_at_optimal_scale(
    pair: Pair, settings: Settings, match: Callable[[Pair], Matching]
) -> Matching:
    """Return `match` of `pair`, fitted on binned pixels if the PSFs are too wide to fit quickly."""
    psfs = parallel_map(lambda image: image.psf.terms[0], (pair.new, pair.ref))
    binning = min(
        math.ceil(measure_kernel_extent(pair.new, pair.ref) / MAX_KERNEL_RADIUS),
        int(max(map(measure_core_fwhm, psfs)) / _MIN_BINNED_FWHM),
    )
    if binning <= 1 or settings.kernel_radius or settings.stamp_radius:
        return match(pair)
    new, ref = (_bin_image(image, binning) for image in (pair.new, pair.ref))
    binned = match(replace(pair, new=new, ref=ref, sources=bin_points(pair.sources, binning)))
    shape = pair.new.shape
    new_kernel, ref_kernel = (
        KernelField(upsample_kernels(k.terms, binning), shape) for k in (binned.new, binned.ref)
    )
    ratio, ratio_error = (Mesh(mesh.values, shape) for mesh in (binned.ratio, binned.ratio_error))
    stars = bin_points(binned.stars, 1 / binning)
    return Matching(new_kernel, ref_kernel, binned.convolved, stars, ratio, ratio_error)


def _bin_image(image: Image, binning: int) -> Image:
    x, y = bin_points(image.sources.points, binning).T
    return replace(
        image,
        **vars(bin_pixel_data(image, binning)),
        sources=replace(image.sources, x=x, y=y),
        fwhm=image.fwhm / binning,
        supplied_psf=None,
    )
